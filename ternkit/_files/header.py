"""The spec record, in neuralnet.cpp's plain form and in ours."""

from dataclasses import dataclass, field, replace
from typing import TypeVar

import msgspec

from ternkit._base.errors import about, notes, require
from ternkit._base.records import Field, Record, write_record
from ternkit._networks.specs import DecoderSpec, MlpSpec, Spec, from_json, validated
from ternkit._tensors.precision import Precision, Profile
from ternkit._text import nnvocab
from ternkit._weights.source import Text

MAGIC = b"NNNN"
MODEL, CHECKPOINT = 0, 1
SUFFIXES = {".nnmodel": MODEL, ".nnckpt": CHECKPOINT}
OUR_TYPE = "ternkit"
FORMAT_VERSION = 1

_TYPES = {1: "MLP", 2: "Transformer", 3: "GPT", 4: "GPT", 5: "CNN", 7: "RAPT"}
_POSITIONS = ("learned", "sinusoidal", "alibi", "rope")
_ACTIVATIONS = ("gelu", "silu", "relu2")
_NORMS = ("layer", "rms", "batch")
_T = TypeVar("_T")


@dataclass(frozen=True)
class Header:
    spec: Spec
    profile: Profile
    plain: bool
    text: Text = field(default_factory=Text)  # its tokenizer is read later, from a section of its own
    derived: tuple[str, ...] = ()  # tensors that follow the parameters


class _Config(msgspec.Struct, forbid_unknown_fields=True):
    spec: Spec
    profile: Profile
    chat_template: str | None
    special_tokens: dict[str, str]
    stop_ids: tuple[int, ...]
    derived: tuple[str, ...]


def read_header(record: Record, version: int) -> Header:
    kind = record.string("type") or _TYPES.get(record.number("type"), f"number {record.number('type')}")
    if kind == OUR_TYPE:
        return _read_ours(record)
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
    return Header(spec, Profile(param, compute, stable), plain=True)


def _choice(record: Record, key: str, choices: tuple[_T, ...]) -> _T:
    require(record.number(key) < len(choices), f"unknown {key} {record.number(key)}")
    return choices[record.number(key)]


def _read_gpt(record: Record, norm: str) -> DecoderSpec:
    width, heads = record.number("d_model"), record.number("num_heads")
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


def _read_ours(record: Record) -> Header:
    version = record.number("format_version")
    require(
        version == FORMAT_VERSION, f"its format version is {version}; this ternkit reads {FORMAT_VERSION}: upgrade it"
    )
    with about("its configuration is invalid, or from a newer ternkit"):
        config = from_json(record.blob("config"), _Config)
    text = Text(b"", config.chat_template, config.special_tokens, config.stop_ids)
    return Header(config.spec, config.profile, False, text, config.derived)


def header_fields(header: Header) -> dict[str, Field]:
    if not header.plain:
        text = header.text
        config = _Config(
            header.spec, header.profile, text.chat_template, text.special_tokens, text.stop_ids, header.derived
        )
        return {"type": OUR_TYPE, "format_version": FORMAT_VERSION, "config": msgspec.json.encode(config)}
    spec, profile = header.spec, header.profile
    ternary = int(profile.param is Precision.T1_58)
    # neuralnet.cpp skips these keys; it takes such rounding from its own flags.
    rounding = {"ternkit_compute": profile.compute, "ternkit_stable": profile.stable}
    extra: dict[str, Field] = {key: str(value) for key, value in rounding.items() if value is not Precision.F32}
    if isinstance(spec, MlpSpec):
        fields: dict[str, Field] = {
            "layer_dims": spec.widths,
            "norm_type": _NORMS.index(spec.norm),
            "weight_quant": ternary,
        }
        return {"type": 1} | {key: value for key, value in fields.items() if value} | extra
    return {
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
        **extra,
    }


def has_plain_form(header: Header) -> bool:
    """Whether neuralnet.cpp reads its tokenizer, and the plain record says all else that `header` does."""
    spec = header.spec
    tokenizer = header.text.tokenizer
    if header.derived or header.text != Text(tokenizer) or (tokenizer and not nnvocab.is_image(tokenizer)):
        return False
    if isinstance(spec, MlpSpec):
        return not spec.steps
    if spec.heads * spec.head_dim != spec.width or spec.activation not in _ACTIVATIONS:
        return False
    return _read_gpt(Record(write_record(header_fields(replace(header, plain=True)))), spec.norm) == spec
