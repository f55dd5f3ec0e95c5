"""Small random transformers with delta-net layers, windows or experts, as files that take text."""

from dataclasses import replace

import msgspec
import numpy as np

from ternkit._conformance.models import MODELS
from ternkit._files.writer import write_file
from ternkit._plugins.importing import open_source
from ternkit._weights import Conversion, random_matrix, random_weights
from ternkit.plugin import Precision, Profile, Source, parameters_of

NAMES = ["hybrid", "windowed", "experts"]  # the hybrid is rotated, and its embedding is its head


def write_model(path, name, tokenizer_from, precision=Precision.T1_58, **fields):
    """Writes the conformance suite's model `name`, with another model's tokenizer. `fields` change its spec."""
    other = open_source(tokenizer_from)
    spec = msgspec.structs.replace(MODELS[name][0], **{"vocabulary": other.spec.vocabulary} | fields)
    random = np.random.default_rng(0)
    weights = random_weights(random, parameters_of(spec), precision, 32)
    if spec.rotation:
        weights["embedding"] = random_matrix(random, weights["embedding"].shape, precision, 32)
    write_file(path, Source(spec, weights, Profile(precision), other.text, converted=True))
    return path


def rewrite(path, destination, **fields):
    """Copies a model's file, with these fields of its spec changed."""
    source = Conversion(open_source(path)).after()
    write_file(destination, replace(source, spec=msgspec.structs.replace(source.spec, **fields)))
    return destination
