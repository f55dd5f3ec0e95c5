"""A spec as JSON."""

import json

import msgspec

from mutations import changed
from ternkit._base.validation import from_json
from ternkit._conformance.models import MODELS
from ternkit._networks.architecture import parameters_of
from ternkit._plugins.registry import spec_from


def seeds(folder):
    return [msgspec.json.encode(spec) for spec, _, _ in MODELS.values()]


def check(data, folder):
    parameters_of(spec_from(from_json(data, dict)))


def mutate(data, rng):
    try:
        return json.dumps(changed(json.loads(data), rng)).encode()
    except ValueError:
        return data
