"""A model of BitNet 2B4T's shape with random weights, for the scripts about GPUs."""

from pathlib import Path

import numpy as np
from msgspec.structs import replace

from ternkit._files.writer import write_file
from ternkit._networks.architecture import Spec, parameters_of
from ternkit._networks.decoder import DecoderSpec
from ternkit._tensors.precision import Precision, Profile
from ternkit._tensors.tensor import LazyWeights, Tensor
from ternkit._weights.conversion import Conversion
from ternkit._weights.source import Source
from ternkit._weights.synthetic import random_matrix, random_weights

BITNET_2B = DecoderSpec(
    128256, 4096, 2560, 6912, 30, 20, 5, 128, activation="relu2", sub_norms=True, head="tied", int8_inputs=True
)
ONE_BLOCK = replace(BITNET_2B, layers=1, vocabulary=16384)  # the least that still has a shortlist


def write_stand_in(path: Path, spec: Spec, precision: Precision = Precision.T1_58, group: int = 0) -> Path:
    parameters = {parameter.name: parameter for parameter in parameters_of(spec)}

    def make(name: str) -> Tensor:
        random = np.random.default_rng(list(name.encode()))
        parameter = parameters[name]
        if parameter.role == "table":
            return random_matrix(random, parameter.shape, Precision.BF16)
        return random_weights(random, [parameter], precision, group)[name]

    write_file(path, Conversion(Source(spec, LazyWeights(parameters, make), Profile(precision))).after())
    return path
