"""RoPE's keys in config.json, to the fields of a RopeSpec and back."""

import math
from typing import Annotated

import msgspec

from ternkit.plugin import AttentionSpec, require, validated
from ternkit_hf._folder import Fields

_Positive = Annotated[float, msgspec.Meta(gt=0)]
_Weight = Annotated[float, msgspec.Meta(ge=0)]  # 0 stands for none
_Share = Annotated[float, msgspec.Meta(gt=0, le=1)]
_Context = Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)]
_KINDS = ("default", "dynamic", "linear", "llama3", "longrope", "yarn")
# A scaling's fields, by their names in the config.
_KEYS = {
    "type": "rope_type",
    "original_context": "original_max_position_embeddings",
    "low_frequency_factor": "low_freq_factor",
    "high_frequency_factor": "high_freq_factor",
    "amplitude": "attention_factor",
    "divisors": "short_factor",
    "long_divisors": "long_factor",
}


class _Rope(msgspec.Struct):
    rope_type: str | None = None
    type: str = "default"
    rope_theta: _Positive | None = None
    partial_rotary_factor: _Share | None = None
    factor: _Positive | None = None
    original_max_position_embeddings: _Context | None = None
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    attention_factor: _Positive | None = None
    mscale: _Weight | None = None
    mscale_all_dim: _Weight | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    truncate: bool = True
    short_factor: list[float] | None = None
    long_factor: list[float] | None = None


class _Config(msgspec.Struct):
    rope_theta: float = 10000.0
    rope_scaling: Fields = {}
    rope_parameters: Fields = {}
    original_max_position_embeddings: _Context | None = None  # overrules the key in `_Rope`
    rope_interleaved: bool = False
    partial_rotary_factor: _Share = 1.0


def read(fields: Fields, context: int, head_dim: int, partial: bool = False) -> Fields:
    """A RopeSpec's fields. Only a family that is `partial` may leave some of a head's columns unturned."""
    config = validated(fields, _Config)
    keys = config.rope_scaling or config.rope_parameters
    require(not any(isinstance(value, dict) for value in keys.values()), "RoPE by type of layer is not supported here")
    rope = validated(keys, _Rope)
    share = rope.partial_rotary_factor or config.partial_rotary_factor
    fits = partial or share == config.partial_rotary_factor == 1
    require(fits and not config.rope_interleaved, "partial and interleaved RoPE are not supported here")
    kind = rope.rope_type or rope.type
    require(kind in _KINDS, f"RoPE type {kind!r} is not supported, only {', '.join(_KINDS)}")
    original = config.original_max_position_embeddings or rope.original_max_position_embeddings or context

    scaling: Fields | None = None  # dynamic scaling only begins past the context, where ternkit stops
    factor = rope.factor or context / original
    if kind == "linear":
        scaling = {"type": kind, "factor": rope.factor}
    elif kind == "llama3":
        bands = {"low_frequency_factor": rope.low_freq_factor, "high_frequency_factor": rope.high_freq_factor}
        scaling = {"type": kind, "factor": rope.factor, "original_context": original, **bands}
    elif kind == "yarn":
        scaling = {"type": kind, "factor": factor, "original_context": original, **_yarn(rope, factor)}
    elif kind == "longrope":
        require(rope.short_factor and rope.long_factor, "RoPE type 'longrope' is not supported without its factors")
        amplitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
        scaling = {"type": "divided", "divisors": rope.short_factor, "amplitude": rope.attention_factor or amplitude}
        if rope.short_factor != rope.long_factor and original < context:
            scaling |= {"long_divisors": rope.long_factor, "original_context": original}
    return {"columns": int(head_dim * share), "base": rope.rope_theta or config.rope_theta, "scaling": scaling}


def _yarn(rope: _Rope, factor: float) -> Fields:
    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    amplitude = growth(rope.mscale) / growth(rope.mscale_all_dim) if rope.mscale and rope.mscale_all_dim else growth(1)
    return {
        "amplitude": rope.attention_factor or amplitude,
        "beta_fast": rope.beta_fast or 32.0,
        "beta_slow": rope.beta_slow or 1.0,
        "truncate": rope.truncate,
    }


def write(attention: AttentionSpec, context: int) -> Fields:
    """The keys for an attention's RoPE; none if it has no RoPE."""
    rope = attention.rope
    if not rope:
        return {}
    config: Fields = {"rope_theta": rope.base}
    if rope.columns < attention.head_dim:
        config["partial_rotary_factor"] = rope.columns / attention.head_dim
    if rope.scaling:
        fields = msgspec.to_builtins(rope.scaling)
        if "divisors" in fields:
            unchanging = {"original_context": context, "long_divisors": fields["divisors"], "factor": 1.0}
            fields = unchanging | fields | {"type": "longrope"}
        config["rope_scaling"] = {_KEYS.get(key, key): fields[key] for key in fields}
    return config
