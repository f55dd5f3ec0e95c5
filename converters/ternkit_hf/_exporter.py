"""Writes a folder that transformers loads without any code of ours: float weights, or BitNet's packed ones."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ternkit.plugin import (
    DecoderSpec,
    Parameter,
    Precision,
    ShardWriter,
    Source,
    Tensor,
    TernkitError,
    Text,
    TransformerSpec,
    about,
    notes,
    parameters_of,
    require,
    row_blocks,
)
from ternkit_hf import _ternary
from ternkit_hf._config import projections
from ternkit_hf._families.embedding import mean_pooling
from ternkit_hf._folder import CONFIG, GENERATION, POOLING, TEMPLATE, TOKENIZER, TOKENIZER_CONFIG, WEIGHTS, Fields
from ternkit_hf._layout import Names, Place, as_parts
from ternkit_hf._matching import REMEDY, config_for
from ternkit_hf._quantization import INT8_INPUTS, Quantization
from ternkit_hf._rotation import folded
from ternkit_hf._stacking import concatenated
from ternkit_hf._text import parse_tokenizer

_HEADER_ROOM = 384  # bytes for each tensor, with its scale
_FOLDED = "transformers has no rotation, so it is folded into the weights, which become f32 and are no longer ternary."


def write_checkpoint(source: Source, folder: Path, packed: bool) -> dict[str, Tensor]:
    own = source.spec
    if not (type(own) is DecoderSpec or type(own) is TransformerSpec):
        kind = f"a model of architecture {own.architecture}" if own.network().takes_tokens else "a classifier"
        raise TernkitError(f"ternkit cannot write {kind} for transformers; {REMEDY}")
    family, config = config_for(own)
    spec = as_parts(own)
    if spec.rotation or not family.bitnet_layers:
        kind = "a rotated model" if spec.rotation else family.name
        require(not spec.int8_inputs, f"transformers cannot round the inputs of {kind} to int8; {REMEDY}")
        require(not packed, f"hf-packed cannot hold {kind}; use --to hf")
    names = Names(family, "" if spec.head == "none" else family.prefix)
    parameters = parameters_of(spec)
    folder.mkdir()
    with (folder / WEIGHTS).open("wb") as stream:
        tensors = Counter(stored for parameter in parameters for stored in names.place(spec, parameter.name).tensors)
        out = ShardWriter(stream, room=_HEADER_ROOM * len(tensors))
        weights = _WeightWriter(spec, names, tensors, out, packed)
        for parameter in parameters:
            tensor = source.weights[parameter.name]
            with about(f"tensor {parameter.name}"):
                weights.add(parameter, tensor)
        out.finish({"format": "pt"})
    # transformers loads every tensor in the config's type.
    dtype = "float32" if len(out.float_types) > 1 else out.float_types.pop()
    text = _write_text_parts(folder, source.text, spec)
    _write_json(folder / CONFIG, config | weights.config() | text | {"dtype": dtype, "torch_dtype": dtype})
    if spec.pooling == "mean":
        (folder / POOLING).parent.mkdir()
        _write_json(folder / POOLING, mean_pooling(spec.width))
    if spec.rotation:
        notes.info(_FOLDED)
    return weights.changed


def _write_json(path: Path, content: Fields) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _write_text_parts(folder: Path, text: Text, spec: TransformerSpec) -> Fields:
    """Writes the tokenizer, chat template and generation config. Returns the keys that config.json repeats."""
    stops = list(text.stop_ids)
    ids = {"bos_token_id": None, "eos_token_id": stops[0] if len(stops) == 1 else (stops or None), "pad_token_id": None}
    if text.tokenizer.lstrip().startswith(b"{"):
        tokenizer = parse_tokenizer(text.tokenizer)
        for name in ("bos_token", "pad_token"):
            token = tokenizer.token_to_id(text.special_tokens.get(name, ""))
            ids[f"{name}_id"] = token if token is not None and token < spec.vocabulary else None
        (folder / TOKENIZER).write_bytes(text.tokenizer)
        # This class takes tokenizer.json as it is. Those of single models rebuild parts of it.
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        _write_json(folder / TOKENIZER_CONFIG, {**settings, "model_max_length": spec.context, **text.special_tokens})
    elif text.tokenizer:
        notes.info("transformers cannot read neuralnet.cpp's tokenizers, so the folder has none.")
    if text.chat_template is not None:
        (folder / TEMPLATE).write_bytes(text.chat_template.encode())
    if spec.head != "none":
        _write_json(folder / GENERATION, ids)
    return ids


class _WeightWriter:
    """Writes the parameters. It takes them in order, so a layer's weight comes before its bias."""

    def __init__(
        self, spec: TransformerSpec, names: Names, tensors: Counter[str], out: ShardWriter, packed: bool
    ) -> None:
        """`tensors` counts the parameters in each tensor."""
        self._spec = spec
        self._names = names
        self._tensors = tensors
        self._out = out
        self._packed = packed
        inputs = spec.int8_inputs
        self._int8_layers = set(projections(spec)) - set(inputs.float_layers) if inputs else set()
        self._input_norm_epsilon = inputs.norm_epsilon if inputs else None
        rounds_tied_head = spec.head == "tied" and "head" in self._int8_layers
        require(not rounds_tied_head, f"transformers cannot round the inputs of a tied head; {REMEDY}")
        self._scales: dict[str, np.ndarray] = {}  # by layer, for those that transformers makes BitNet layers
        self._divides: bool | None = None
        # By tensor, the rows and the values of its parameters so far.
        self._gathered = defaultdict[str, list[tuple[np.ndarray, np.ndarray]]](list)
        self.changed: dict[str, Tensor] = {}  # the vectors that transformers will not get back exactly

    def add(self, parameter: Parameter, tensor: Tensor) -> None:
        name = parameter.name
        place = self._names.place(self._spec, name)
        stored = place.tensors[0]
        layer, _, part = name.rpartition(".")
        rounds = part == "weight" and layer in self._int8_layers
        ternary = parameter.role == "linear" and tensor.precision is Precision.T1_58
        if self._packed and (rounds if self._spec.int8_inputs else ternary):
            self._add_packed(layer, stored, tensor)
        elif place.rows is not None or place.is_transposed:
            self._gather(parameter, tensor, place)
        elif parameter.is_matrix or parameter.role == "dense":
            rows = tensor.shape[0] // len(place.tensors)
            dtype = self._type_of(name, tensor)
            for index, piece in enumerate(place.tensors):
                self._out.add_rows(
                    piece, dtype, (rows, tensor.shape[1]), self._blocks(name, tensor, index * rows, rows)
                )
            if rounds and self._input_norm_epsilon:  # only BitNet's layers have these norms; they take floats too
                self._add_scale(layer, np.ones(1, dtype))
        elif part == "bias" and layer in self._scales and not self._divides and self._scales[layer].item() != 1:
            scale = self._scales[layer]  # the layer will multiply the bias by it
            require(scale.item(), "its layer's scale is 0, and transformers would multiply it by that; use --to hf")
            self._add_vector(name, tensor, np.divide, np.multiply, scale)
        elif place.is_offset:
            self._add_vector(name, tensor, np.subtract, np.add, np.ones(1, Precision.BF16.dtype))
        else:
            self._out.add(stored, tensor.data.ravel())

    def _is_rotated(self, name: str) -> bool:
        rotation = self._spec.rotation
        return bool(rotation and not name.endswith(".bias") and name.removesuffix(".weight") in rotation.layers)

    def _type_of(self, name: str, tensor: Tensor) -> np.dtype[Any]:
        return Precision.F32.dtype if self._is_rotated(name) else _exact_type(tensor)

    def _blocks(self, name: str, tensor: Tensor, first: int, count: int) -> Iterator[np.ndarray]:
        """The floats of `count` rows from the `first` on, in the plain basis, a few rows at a time."""
        rotation = self._spec.rotation if self._is_rotated(name) else None
        signs = rotation.signs_for(tensor.shape[1]) if rotation else None
        for block in row_blocks(count, tensor.shape[1]):
            rows = slice(first + block.start, first + block.stop)
            if rotation and signs is not None:
                yield folded(tensor.floats(rows), signs, rotation.block)
            else:
                yield tensor.floats(rows).astype(_exact_type(tensor)) if tensor.scales else tensor.data[rows]

    def _gather(self, parameter: Parameter, tensor: Tensor, place: Place) -> None:
        """Keeps a parameter until all that share its tensor have come, and then writes that."""
        stored = place.tensors[0]
        height = tensor.shape[0]
        own = np.concatenate(list(self._blocks(parameter.name, tensor, 0, height)))
        self._gathered[stored].append((np.arange(height) if place.rows is None else place.rows, own))
        if len(self._gathered[stored]) < self._tensors[stored]:
            return
        rows, parts = zip(*self._gathered.pop(stored), strict=True)
        values = concatenated(parts)[np.argsort(np.concatenate(rows))]
        if parameter.role == "bias":
            values = values.ravel()
        elif place.is_transposed:
            values = values.T[:, None] if parameter.role == "dense" else values.T  # a convolution: (channels, 1, taps)
        self._out.add(stored, values)

    def _add_packed(self, layer: str, stored: str, tensor: Tensor) -> None:
        packed, scale, divides = _ternary.to_packed(tensor)
        require(self._divides in (None, divides), "some scales multiply and others divide; use --to hf")
        self._divides = divides
        self._out.add(stored, packed)
        self._add_scale(layer, scale)

    def _add_scale(self, layer: str, scale: np.ndarray) -> None:
        self._scales[layer] = scale
        self._out.add(f"{self._names(layer)}.weight_scale", scale)

    def _add_vector(self, name: str, tensor: Tensor, undo: np.ufunc, redo: np.ufunc, operand: np.ndarray) -> None:
        """Writes `undo(vector, operand)`, which transformers will `redo`; in `operand`'s type if that is exact."""
        wanted = tensor.floats().ravel()
        number = operand.astype(np.float32)
        values = undo(wanted, number)
        narrow = values.astype(operand.dtype)
        values = narrow if np.array_equal(redo(narrow.astype(np.float32), number), wanted) else values
        self._out.add(self._names(name), values)
        computed = redo(values.astype(np.float32), number)
        if not np.array_equal(computed, wanted):
            self.changed[name] = Tensor.from_floats(computed)

    def config(self) -> Fields:
        spec = self._spec
        require(self._scales or not self._packed, "hf-packed holds ternary weights, and it has none; use --to hf")
        special = self._scales or self._int8_layers
        others = [self._names(layer) for layer in projections(spec) if layer not in special]
        if self._scales:
            if not spec.int8_inputs:
                notes.info("transformers rounds the inputs of packed layers to int8, which the source does not.")
            kind = Quantization("bitnet", "bitlinear" if self._divides else "autobitlinear", "offline")
            epsilon = self._input_norm_epsilon
            norms = {"use_rms_norm": bool(epsilon), "rms_norm_eps": epsilon or 1e-6}
            return {"quantization_config": msgspec.to_builtins(kind) | norms | {"modules_to_not_convert": others}}
        if self._int8_layers:
            notes.info("transformers will not round this model's inputs to int8, as it does with --to hf-packed.")
            return {INT8_INPUTS: {"modules_to_not_convert": others}}
        return {}


def _exact_type(tensor: Tensor) -> np.dtype[Any]:
    """A float type that holds every value of the tensor."""
    if not tensor.scales:
        return tensor.data.dtype
    unchanged = tensor.precision is Precision.T1_58 and not tensor.scales.divide
    return tensor.scales.values.dtype if unchanged else Precision.F32.dtype
