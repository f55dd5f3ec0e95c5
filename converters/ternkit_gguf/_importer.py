"""Maps a file's tensors to a decoder's parameters, and accounts for every one of them."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from ternkit.plugin import (
    LazyWeights,
    Precision,
    Profile,
    Source,
    Tensor,
    TernkitError,
    about,
    find_ternary,
    notes,
    parameters_of,
    require,
)
from ternkit_gguf._architectures import reordered, stored_name
from ternkit_gguf._codecs import I2_S
from ternkit_gguf._container import open_container
from ternkit_gguf._location import locate
from ternkit_gguf._spec import ROPE_TENSORS, SpecReader, architecture_of
from ternkit_gguf._tensors import Tensors
from ternkit_gguf._text import TextReader

_EMBEDDING = stored_name("embedding")
_PROJECTION = re.compile(r"blk\.\d+\.(attn_(q|k|v|output)|ffn_(gate|up|down))\.weight")
_PROBED_PROJECTIONS = 15
_PROBED_ROWS = 64


def read_model(location: str) -> Source:
    with about(location):
        model = ModelFile(locate(location))
        reader = TextReader(model.metadata, model.architecture, model.spec.vocabulary)
        text = reader.text()
    for remark in model.remarks + reader.remarks:
        notes.info(remark)
    types = Counter(model.tensors.type_name(name) for name in model.projections)
    origin = {
        "format": "gguf",
        "architecture": model.architecture.name,
        "weights": ", ".join(name for name, _ in types.most_common()),
    }
    # A file of i4 or i8 blocks is already what its maker chose. Floats become i8, as any float checkpoint's do.
    converted = model.precision in (Precision.I4, Precision.I8)
    profile = Profile(Precision.I8 if model.precision.is_float else model.precision)
    return Source(model.spec, LazyWeights(model.parameters, model.tensor), profile, text, origin, converted)


class ModelFile:
    def __init__(self, path: Path) -> None:
        container = open_container(path)
        self.metadata = container.metadata
        entries = container.entries
        self.architecture = architecture_of(self.metadata)
        self.tensors = Tensors(entries)
        self.projections = [name for name in entries if _PROJECTION.fullmatch(name)]
        if _EMBEDDING not in entries or not self.projections:
            raise TernkitError(f"it holds no model: tensor {_EMBEDDING} or the layers are missing")
        self.precision = self._usual_precision()

        # bitnet.cpp rounds inputs per token for every I2_S tensor.
        rounds = self.architecture.sub_norms or any(entry.type == I2_S for entry in entries.values())
        rope = {name: self.tensors.vector(name).tolist() for name in ROPE_TENSORS if name in entries}
        vocabulary = entries[_EMBEDDING].shape[0]
        reader = SpecReader(self.metadata, entries, rope, vocabulary, rounds and self.precision is Precision.T1_58)
        self.spec = reader.spec()
        self.remarks = reader.remarks
        self.parameters = {parameter.name: parameter for parameter in parameters_of(self.spec)}
        self._check_names()

    def _usual_precision(self) -> Precision:
        """The precision of most projections. Floats may be trits times scales, so a sample decides, not the types."""

        def precision_of(name: str) -> Precision:
            if self.tensors.entries[name].type == I2_S:  # which can only be read whole
                return Precision.T1_58
            return _as_ternary(self.tensors.read(name, _PROBED_ROWS)).precision

        step = len(self.projections) // _PROBED_PROJECTIONS | 1  # odd
        sample = Counter(map(precision_of, self.projections[::step]))
        usual = sample.most_common(1)[0][0]
        return usual if usual is Precision.T1_58 or not any(found.is_float for found in sample) else Precision.F32

    def _check_names(self) -> None:
        entries = self.tensors.entries
        shapes = {
            stored_name(name): parameter.shape if parameter.is_matrix else parameter.shape[::-1]
            for name, parameter in self.parameters.items()
        }
        optional = {*ROPE_TENSORS, *map(_multiplier_name, self.projections)}
        missing = [name for name in shapes if name not in entries]
        unused = [name for name in entries if name not in shapes and name not in optional]
        for names, complaint in ((missing, "is missing"), (unused, "would be left unused")):
            if names:
                others = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
                raise TernkitError(f"tensor {names[0]}{others} {complaint}")
        for name, shape in shapes.items():
            found = entries[name].shape
            require(found == shape, f"tensor {name} has shape {found}, but the metadata implies {shape}")

    def tensor(self, name: str) -> Tensor:
        stored = stored_name(name)
        is_matrix = self.parameters[name].is_matrix
        tensor = self._matrix(stored) if is_matrix else Tensor.from_floats(self.tensors.vector(stored))
        return reordered(tensor, name, self.architecture, self.spec.head_dim, to_file=False)

    def _matrix(self, stored: str) -> Tensor:
        tensor = self.tensors.read(stored)
        if self.precision is Precision.T1_58:
            tensor = _as_ternary(tensor)
        multiplier = _multiplier_name(stored)
        if multiplier not in self.tensors.entries:
            return tensor
        factors = self.tensors.vector(multiplier)
        with about(f"tensor {multiplier}"):
            require(len(factors) == 1, f"it has {len(factors)} values, not one")
            return _multiplied(tensor, np.float32(factors[0]))


def _multiplier_name(weight: str) -> str:
    return weight.removesuffix("weight") + "scale"


def _as_ternary(tensor: Tensor) -> Tensor:
    ternary = find_ternary(tensor.data) if tensor.precision.is_float else None
    return ternary or tensor


def _multiplied(tensor: Tensor, factor: np.float32) -> Tensor:
    with np.errstate(over="ignore"):
        values = (tensor.scales.factors() if tensor.scales else tensor.floats()) * factor
    require(np.isfinite(values).all(), "it makes the weights overflow")
    if tensor.scales:
        return replace(tensor, scales=replace(tensor.scales, values=values))
    return Tensor.from_floats(values)
