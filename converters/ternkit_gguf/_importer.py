"""Maps a file's tensors to a model's parameters, and accounts for every one of them."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from ternkit.plugin import (
    LazyWeights,
    Precision,
    Profile,
    Scales,
    Source,
    Tensor,
    TernkitError,
    about,
    find_ternary,
    notes,
    require,
    row_blocks,
)
from ternkit_gguf._codecs import BITNET_TYPES, FLOATS, I2_S
from ternkit_gguf._container import open_container, trimmed
from ternkit_gguf._keys import Keys, architecture_of, keys_under
from ternkit_gguf._layout import EMBEDDING, Layout
from ternkit_gguf._location import locate
from ternkit_gguf._rope import ROPE_TENSORS
from ternkit_gguf._spec import INT8_INPUTS, SpecReader, parts_of
from ternkit_gguf._tensors import Tensors
from ternkit_gguf._text import TextReader

_PROJECTION = re.compile(
    r"blk\.\d+\.(attn_(q|k|v|output|qkv|gate|qkv_gate)|ssm_out|ffn_(gate|up|down)(_exps)?)\.weight"
)
_BLOCK = re.compile(r"blk\.(\d{1,9})\.")
_SMALLEST_SCALE = np.float32(1e-5)  # BitNet's floor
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
        drafting = self._drafting_tensors()
        self._names = dict.fromkeys(name for name in entries if name not in drafting)
        self.projections = [name for name in self._names if _PROJECTION.fullmatch(name)]
        if EMBEDDING not in entries or not self.projections:
            raise TernkitError(f"it holds no model: tensor {EMBEDDING} or the layers are missing")
        self.precision = self._usual_precision()

        rounds = self.architecture.sub_norms or any(entry.type in BITNET_TYPES for entry in entries.values())
        rope = {name: self.tensors.vector(name).tolist() for name in ROPE_TENSORS if name in entries}
        vocabulary = entries[EMBEDDING].shape[0]
        reader = SpecReader(self.metadata, entries, rope, vocabulary, rounds and self.precision is Precision.T1_58)
        self.spec = reader.spec()
        self.remarks = reader.remarks
        self._layout = Layout(parts_of(self.spec), self.architecture, self._names)
        self.parameters = self._layout.parameters
        self._check_names()
        if drafting:
            self.remarks.append("Its drafting block (nextn) is skipped, since ternkit does not use it.")
        if any(map(self._may_hold_latents, self.projections)):
            self.remarks.append("Its projections are floats, and are rounded to trits as BitNet's were in training.")

    def _drafting_tensors(self) -> set[str]:
        """The tensors of the last blocks, if those only guess the token after the next."""
        keys = keys_under(self.metadata, f"{self.architecture.name}.", Keys)
        drafts = range(keys.block_count - keys.nextn_predict_layers, keys.block_count)
        return {name for name in self.tensors.entries if (block := _BLOCK.match(name)) and int(block[1]) in drafts}

    def _may_hold_latents(self, stored: str) -> bool:
        """Whether it is a BitNet embedding model's projection in floats. Its converter leaves those unrounded."""
        entries = self.tensors.entries
        has_norm = stored.removesuffix(".weight") + "_norm_in.weight" in entries
        return has_norm and entries[stored].type in FLOATS and INT8_INPUTS not in self.metadata

    def _usual_precision(self) -> Precision:
        """The precision of most projections. Floats may be trits times scales, so a sample decides, not the types."""

        def precision_of(name: str) -> Precision:
            if self.tensors.entries[name].type == I2_S or self._may_hold_latents(name):  # these are only read whole
                return Precision.T1_58
            return _as_ternary(self.tensors.read(name, _PROBED_ROWS)).precision

        step = len(self.projections) // _PROBED_PROJECTIONS | 1  # odd
        sample = Counter(map(precision_of, self.projections[::step]))
        usual = sample.most_common(1)[0][0]
        return usual if usual is Precision.T1_58 or not any(found.is_float for found in sample) else Precision.F32

    def _check_names(self) -> None:
        wanted = self._layout.members
        optional = {*ROPE_TENSORS, *map(_multiplier_name, self.projections)}
        missing = [name for name in wanted if name not in self._names]
        unused = [name for name in self._names if name not in wanted and name not in optional]
        for names, complaint in ((missing, "is missing"), (unused, "would be left unused")):
            if names:
                others = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
                raise TernkitError(f"tensor {names[0]}{others} {complaint}")
        for name in wanted:
            found = self.tensors.entries[name].shape
            shape = trimmed(self._layout.shape(name))
            require(found == shape, f"tensor {name} has shape {found}, but the metadata implies {shape}")

    def tensor(self, name: str) -> Tensor:
        parameter = self.parameters[name]
        stored = self._layout.stored_names[name]
        if parameter.is_matrix:
            tensor = self.tensors.read(stored)
        elif parameter.role == "dense":
            tensor = self.tensors.read(stored)
            tensor = Tensor.from_floats(tensor.floats()) if tensor.scales else tensor
        else:
            tensor = Tensor.from_floats(self.tensors.vector(stored))
        with about(f"tensor {stored}"):
            tensor = self._layout.from_file(name, tensor)
        return self._finished(tensor, stored) if parameter.is_matrix else tensor

    def _finished(self, tensor: Tensor, stored: str) -> Tensor:
        """A matrix as trits if it stands for them, and times the file's multiplier if it has one."""
        if self.precision is Precision.T1_58:
            tensor = _as_ternary(tensor)
        if tensor.precision.is_float and self._may_hold_latents(stored):
            tensor = _from_latents(tensor)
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


def _from_latents(latents: Tensor) -> Tensor:
    """Rounds floats to trits in the f32 steps of BitNet's own quantiser. The one scale is their mean magnitude."""
    blocks = list(row_blocks(*latents.shape))
    total = sum(np.abs(latents.floats(rows)).sum(dtype=np.float64) for rows in blocks)
    inverse = 1 / np.maximum(np.float32(total / latents.data.size), _SMALLEST_SCALE)
    trits = np.concatenate([np.rint(latents.floats(rows) * inverse).clip(-1, 1).astype(np.int8) for rows in blocks])
    return Tensor.from_codes(Precision.T1_58, trits, Scales(np.full((1, 1), 1 / inverse), latents.shape[1]))


def _multiplied(tensor: Tensor, factor: np.float32) -> Tensor:
    with np.errstate(over="ignore"):
        values = (tensor.scales.factors() if tensor.scales else tensor.floats()) * factor
    require(np.isfinite(values).all(), "it makes the weights overflow")
    if tensor.scales:
        return replace(tensor, scales=replace(tensor.scales, values=values))
    return Tensor.from_floats(values)
