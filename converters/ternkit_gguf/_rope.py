"""RoPE's scaling, from keys and tensors of factors, and back. A scaling is plain data, as in a spec's JSON."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ternkit.plugin import require
from ternkit_gguf._architectures import PHI3, Architecture
from ternkit_gguf._keys import Keys

_DIVISORS = "rope_freqs.weight"
_SHORT = "rope_factors_short.weight"
_LONG = "rope_factors_long.weight"
ROPE_TENSORS = (_DIVISORS, _SHORT, _LONG)

Factors = Mapping[str, list[float]]  # the values of those ROPE_TENSORS that a file has


def read_scaling(keys: Keys, factors: Factors) -> dict[str, Any] | None:
    kind = keys.rope_scaling_type
    require(kind in ("none", "linear", "yarn", "longrope"), f"RoPE scaling {kind!r} is not supported")
    factor = 1.0 if kind == "none" else keys.rope_scaling_factor or keys.rope_scale_linear or 1.0
    amplitude = keys.rope_scaling_attn_factor
    original = keys.rope_scaling_original_context_length or keys.context_length
    if factors:
        require(kind != "yarn", "YaRN together with RoPE factors is not supported")
        require(_DIVISORS not in factors or len(factors) == 1, "it has two kinds of RoPE factors")
        short = [factor * value for value in factors.get(_DIVISORS) or factors.get(_SHORT, [])]
        long = [factor * value for value in factors.get(_LONG, [])]
        scaling = {"type": "divided", "divisors": short, "amplitude": amplitude}
        return scaling if long in ([], short) else scaling | {"long_divisors": long, "original_context": original}
    if kind == "yarn":
        return {
            "type": kind,
            "factor": factor,
            "original_context": original,
            "amplitude": keys.rope_scaling_yarn_attn_factor or amplitude * _yarn_growth(factor),
            "beta_fast": keys.rope_scaling_yarn_beta_fast,
            "beta_slow": keys.rope_scaling_yarn_beta_slow,
            "truncate": True,
        }
    require(amplitude == 1, "a RoPE attention factor needs YaRN or RoPE factors")
    return {"type": "linear", "factor": factor} if factor != 1 else None


def written_scaling(rope: Mapping[str, Any]) -> dict[str, Any] | None:
    """A RoPE's scaling in the form that a file gives back. It computes the same."""
    scaling = rope["scaling"]
    match scaling:
        case {"type": "linear", "factor": 1}:
            return None
        case {"type": "llama3"}:
            frequencies = rope["base"] ** (-np.arange(0, rope["columns"], 2) / rope["columns"])
            turns = scaling["original_context"] * frequencies / (2 * np.pi)
            band = scaling["low_frequency_factor"], scaling["high_frequency_factor"]
            divisors = (1 / np.interp(turns, band, [1 / scaling["factor"], 1])).tolist()
            scaling = {"type": "divided", "divisors": divisors, "amplitude": 1.0}
        case {"type": "divided", "divisors": short, "long_divisors": long} if long == short:
            pass
        case _:
            return scaling
    return scaling | {"long_divisors": [], "original_context": None}


def scaling_keys(scaling: Mapping[str, Any] | None, architecture: Architecture) -> tuple[dict[str, Any], Factors]:
    """The keys under `rope.scaling.` for a `written_scaling`, and its tensors."""
    match scaling:
        case {"type": "linear", "factor": factor}:
            return {"type": "linear", "factor": float(factor)}, {}
        case {"type": "yarn", "factor": factor, "original_context": original, "amplitude": amplitude}:
            keys = {"type": "yarn", "factor": float(factor), "original_context_length": original}
            return keys | {"attn_factor": amplitude / _yarn_growth(factor)}, {}
        case {"divisors": short, "long_divisors": long, "amplitude": amplitude, "original_context": original}:
            if not architecture.rope_factors:
                return {}, {}
            keys = {"attn_factor": float(amplitude)}
            if long:
                keys |= {"type": "longrope", "original_context_length": original}
            return keys, {_SHORT: short, _LONG: long or short} if long or architecture is PHI3 else {_DIVISORS: short}
    return {}, {}


def _yarn_growth(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1))
