"""Writes a folder that transformers loads without any code of ours: float weights, or BitNet's packed ones."""

import json
import math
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
    about,
    notes,
    parameters_of,
    require,
    row_blocks,
)
from ternkit_hf import _ternary
from ternkit_hf._config import Config, Names, projections
from ternkit_hf._families import WRITTEN, Family
from ternkit_hf._folder import CONFIG, GENERATION, TEMPLATE, TOKENIZER, TOKENIZER_CONFIG, WEIGHTS, Fields
from ternkit_hf._quantization import INT8_INPUTS, Quantization
from ternkit_hf._text import parse_tokenizer

_HEADER_ROOM = 384  # bytes for each parameter, with its scale
_STORAGE_FIELDS = ("int8_inputs", "float_inputs", "input_norm_epsilon")
_REMEDY = "use --to safetensors or --to onnx"


def write_checkpoint(source: Source, folder: Path, packed: bool) -> dict[str, Tensor]:
    spec = source.spec
    if type(spec) is not DecoderSpec:
        kind = f"a model of architecture {spec.architecture}" if spec.network().takes_tokens else "a classifier"
        raise TernkitError(f"ternkit cannot write {kind} for transformers; {_REMEDY}")
    family = _family_for(spec)
    parameters = parameters_of(spec)
    folder.mkdir()
    with (folder / WEIGHTS).open("wb") as stream:
        out = ShardWriter(stream, room=_HEADER_ROOM * len(parameters))
        weights = _WeightWriter(spec, Names(family, "" if spec.head == "none" else "model."), out, packed)
        for parameter in parameters:
            tensor = source.weights[parameter.name]
            with about(f"tensor {parameter.name}"):
                weights.add(parameter, tensor)
        out.finish({"format": "pt"})
    # transformers loads every tensor in the config's type.
    dtype = "float32" if len(out.float_types) > 1 else out.float_types.pop()
    text = _write_text_parts(folder, source.text, spec)
    _write_json(folder / CONFIG, family.write(spec) | weights.config() | text | {"dtype": dtype, "torch_dtype": dtype})
    return weights.changed


def _write_json(path: Path, content: Fields) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _write_text_parts(folder: Path, text: Text, spec: DecoderSpec) -> Fields:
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


def _family_for(spec: DecoderSpec) -> Family:
    """The first family whose config reads back as this spec."""

    def lost_fields(family: Family) -> list[str]:
        back = Config(family.write(spec)).spec
        names = [name for name in spec.__struct_fields__ if name not in _STORAGE_FIELDS]
        return [name for name in names if not _same(getattr(spec, name), getattr(back, name))]

    missing = ["positions"]  # without RoPE, a head's size may be one that no config allows
    if spec.positions == "rope":
        family, missing = min(((family, lost_fields(family)) for family in WRITTEN), key=lambda pair: len(pair[1]))
    if missing:
        features = ", ".join(f"{name} {getattr(spec, name)}" for name in missing)
        raise TernkitError(f"transformers has no architecture for this model, with its {features}; {_REMEDY}")
    return family


def _same(ours: Any, theirs: Any) -> bool:
    return math.isclose(ours, theirs, rel_tol=1e-7) if isinstance(ours, float) else ours == theirs  # as f32


class _WeightWriter:
    """Writes the parameters. It takes them in order, so a layer's weight comes before its bias."""

    def __init__(self, spec: DecoderSpec, names: Names, out: ShardWriter, packed: bool) -> None:
        self._spec = spec
        self._names = names
        self._out = out
        self._packed = packed
        self._int8_layers = set(projections(spec)) - set(spec.float_inputs) if spec.int8_inputs else set()
        rounds_tied_head = spec.head == "tied" and "head" in self._int8_layers
        require(not rounds_tied_head, f"transformers cannot round the inputs of a tied head; {_REMEDY}")
        self._scales: dict[str, np.ndarray] = {}  # by layer, for those that transformers makes BitNet layers
        self._divides: bool | None = None
        self.changed: dict[str, Tensor] = {}  # the vectors that transformers will not get back exactly

    def add(self, parameter: Parameter, tensor: Tensor) -> None:
        name = parameter.name
        stored = self._names(name)
        layer, _, part = name.rpartition(".")
        rounds = part == "weight" and layer in self._int8_layers
        ternary = parameter.role == "linear" and tensor.precision is Precision.T1_58
        if self._packed and (rounds if self._spec.int8_inputs else ternary):
            self._add_packed(layer, stored, tensor)
        elif parameter.is_matrix:
            dtype = _exact_type(tensor)
            blocks = (
                tensor.floats(rows).astype(dtype) if tensor.scales else tensor.data[rows]
                for rows in row_blocks(*tensor.shape)
            )
            self._out.add_rows(stored, dtype, tensor.shape, blocks)
            if rounds and self._spec.input_norm_epsilon:  # only BitNet's layers have these norms; they take floats too
                self._add_scale(layer, np.ones(1, dtype))
        elif part == "bias" and layer in self._scales and not self._divides and self._scales[layer].item() != 1:
            scale = self._scales[layer]  # the layer will multiply the bias by it
            require(scale.item(), "its layer's scale is 0, and transformers would multiply it by that; use --to hf")
            self._add_vector(name, tensor, np.divide, np.multiply, scale)
        elif self._names.family.is_offset(name):
            self._add_vector(name, tensor, np.subtract, np.add, np.ones(1, Precision.BF16.dtype))
        else:
            self._out.add(stored, tensor.data.ravel())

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
            norms = {"use_rms_norm": bool(spec.input_norm_epsilon), "rms_norm_eps": spec.input_norm_epsilon or 1e-6}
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
