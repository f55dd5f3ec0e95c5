"""A spec as JSON."""

import json

import msgspec

from mutations import changed
from ternkit._networks import parameters_of
from ternkit._networks.specs import MlpSpec, from_json


def seeds(folder):
    return [msgspec.json.encode(MlpSpec(widths=(4, 3, 2)))]


def check(data, folder):
    parameters_of(from_json(data, MlpSpec))


def mutate(data, dice):
    try:
        return json.dumps(changed(json.loads(data), dice)).encode()
    except ValueError:
        return data
