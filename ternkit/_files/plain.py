"""The header of the plain form: neuralnet.cpp's own record of an MLP or a GPT."""

from collections.abc import Callable
from typing import Any, TypeVar

from ternkit._base import Field, Record, notes, require, validated, write_record
from ternkit._networks import Spec
from ternkit._networks.decoder import DecoderSpec
from ternkit._networks.mlp import MlpSpec
from ternkit._tensors import Precision, Profile

_TYPES = {1: "MLP", 2: "Transformer", 3: "GPT", 4: "GPT", 5: "CNN", 7: "RAPT"}
_POSITIONS = ("learned", "sinusoidal", "alibi", "rope")
_ACTIVATIONS = ("gelu", "silu", "relu2")
_NORMS = ("layer", "rms", "batch")
_T = TypeVar("_T")
_Fields = dict[str, Field]


def read_plain(record: Record, version: int) -> tuple[Spec, Profile]:
    kind = record.string("type") or _TYPES.get(record.number("type"), f"number {record.number('type')}")
    require(kind in ("MLP", "GPT"), f"models of type {kind!r} are not supported, only MLP and GPT")
    require(not record.blob("output_schema"), "models with several outputs (output_schema) are not supported")
    param = _choice(record, "weight_quant", (Precision.F32, Precision.T1_58))
    compute, stable = (Precision.parse(record.string(f"ternkit_{name}") or "f32") for name in ("compute", "stable"))
    norm = _choice(record, "norm_type", _NORMS)
    if norm == "batch" and version == 4:
        notes.info("This v4 file asks for BatchNorm, for which v4 built LayerNorm; so does ternkit.")
        norm = "layer"
    spec: Spec
    if kind == "MLP":
        spec = validated({"widths": record.array("layer_dims"), "norm": norm}, MlpSpec)
    else:
        require(norm != "batch", "a GPT with BatchNorm is not supported: its file stores no statistics")
        spec = _read_gpt(record, norm)
    return spec, Profile(param, compute, stable)


def _choice(record: Record, key: str, choices: tuple[_T, ...]) -> _T:
    require(record.number(key) < len(choices), f"unknown {key} {record.number(key)}")
    return choices[record.number(key)]


def _read_gpt(record: Record, norm: str) -> DecoderSpec:
    width = record.number("d_model")
    heads = record.number("num_heads")
    require(heads and width % heads == 0, f"{heads} heads do not divide d_model {width}")
    activation = _choice(record, "activation", _ACTIVATIONS)
    fields = {
        "vocabulary": record.number("vocab_size"),
        "context": record.number("seq_len"),
        "width": width,
        "ffn_width": record.number("d_ff"),
        "layers": record.number("num_layers"),
        "heads": heads,
        "kv_heads": record.number("n_head_kv") or heads,
        "head_dim": width // heads,
        "positions": _choice(record, "pos_encoding", _POSITIONS),
        "activation": activation,
        "gate": "none" if activation == "gelu" else "fused",
        "norm": norm,
        "sub_norms": bool(record.number("subln")),
        "attention_bias": True,
        "ffn_bias": True,
        "head": "tied" if record.number("tie_embeddings") else "linear",
    }
    return validated(fields, DecoderSpec)


def has_plain_record(spec: Spec) -> bool:
    """Whether neuralnet.cpp's record can say all that `spec` does."""
    return spec.architecture in _WRITERS and _WRITERS[spec.architecture](spec, 0) is not None


def plain_fields(spec: Spec, profile: Profile) -> _Fields:
    """The fields of neuralnet.cpp's record, for a spec that `has_plain_record`."""
    fields = _WRITERS[spec.architecture](spec, int(profile.param is Precision.T1_58))
    assert fields
    # neuralnet.cpp skips these keys; it takes such rounding from its own flags.
    rounding = {"ternkit_compute": profile.compute, "ternkit_stable": profile.stable}
    return fields | {key: str(value) for key, value in rounding.items() if value is not Precision.F32}


def _mlp_fields(spec: MlpSpec, ternary: int) -> _Fields | None:
    fields: _Fields = {"layer_dims": spec.widths, "norm_type": _NORMS.index(spec.norm), "weight_quant": ternary}
    return None if spec.steps else {"type": 1} | {key: value for key, value in fields.items() if value}


def _gpt_fields(spec: DecoderSpec, ternary: int) -> _Fields | None:
    if spec.heads * spec.head_dim != spec.width or spec.activation not in _ACTIVATIONS:
        return None
    fields: _Fields = {
        "type": 3,
        "d_model": spec.width,
        "num_heads": spec.heads,
        "d_ff": spec.ffn_width,
        "num_layers": spec.layers,
        "vocab_size": spec.vocabulary,
        "seq_len": spec.context,
        "pos_encoding": _POSITIONS.index(spec.positions),
        "activation": _ACTIVATIONS.index(spec.activation),
        "norm_type": _NORMS.index(spec.norm),
        "subln": int(spec.sub_norms),
        "n_head_kv": spec.kv_heads,
        "tie_embeddings": int(spec.head == "tied"),
        "weight_quant": ternary,
    }
    return fields if _read_gpt(Record(write_record(fields)), spec.norm) == spec else None


# By architecture. Each gives None for a spec that the record cannot hold.
_WRITERS: dict[str, Callable[[Any, int], _Fields | None]] = {"mlp": _mlp_fields, "decoder": _gpt_fields}
