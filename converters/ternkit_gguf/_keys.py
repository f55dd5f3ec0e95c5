"""The keys under an architecture's name: those that ternkit reads, and those that it must refuse."""

import math
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from ternkit.plugin import TernkitError, require, validated
from ternkit_gguf._architectures import ARCHITECTURES, MAPLE, MINICPM, QWEN35, Architecture

_T = TypeVar("_T")


class Keys(msgspec.Struct, kw_only=True):
    """The keys under the architecture's name, with llama.cpp's defaults. A list has a value for each layer."""

    block_count: int
    nextn_predict_layers: int = 0  # the last blocks, which only draft
    context_length: int
    embedding_length: int
    feed_forward_length: int | list[int] = 0
    attention_head_count: int | list[int]
    attention_head_count_kv: int | list[int] = 0
    attention_key_length: int | None = None
    attention_layer_norm_rms_epsilon: float | None = None
    attention_layer_norm_epsilon: float | None = None
    attention_sliding_window: int = 0
    attention_sliding_window_pattern: int | list[bool | int] | None = None  # for n, each nth layer has no window
    attention_recurrent_layers: list[bool | int] | None = None
    full_attention_interval: int = 4
    ssm_conv_kernel: int | None = None
    ssm_state_size: int | None = None
    ssm_group_count: int | None = None
    ssm_time_step_rank: int | None = None
    ssm_inner_size: int | None = None
    expert_count: int = 0
    expert_used_count: int | list[int] = 0
    expert_feed_forward_length: int | list[int] = 0
    swiglu_clamp_exp: float | list[float] | None = None
    rope_dimension_count: int | None = None
    rope_freq_base: float = 10000.0
    rope_freq_base_swa: float | None = None
    rope_scale_linear: float = 0.0
    rope_scaling_type: str = "linear"
    rope_scaling_factor: float = 0.0
    rope_scaling_attn_factor: float = 1.0
    rope_scaling_original_context_length: int | None = None
    rope_scaling_yarn_attn_factor: float | None = None
    rope_scaling_yarn_beta_fast: float = 32.0
    rope_scaling_yarn_beta_slow: float = 1.0
    embedding_scale: float = 12.0
    residual_scale: float | None = None
    logit_scale: float | None = None
    pooling_type: int = 0
    hidden_activation: str | None = None


# Keys that change what a network computes, with the value that changes nothing. No architecture here has the feature.
_NEUTRAL = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "use_parallel_residual": False,
    "rope.scaling.alpha": 0,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
    "leading_dense_block_count": 0,
    "expert_shared_count": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_scale": 1,
    "expert_weights_norm": True,
    "expert_gating_func": 1,  # softmax
}
_ZERO_IS_UNSET = ("expert_group_count", "expert_group_used_count", "expert_weights_scale", "expert_gating_func")
_MINICPM_ONLY = dict.fromkeys(["embedding_scale", "residual_scale", "logit_scale"], 1)
_HEAD_SIZES = ("attention.key_length_swa", "attention.value_length", "attention.value_length_swa")
# Keys about experts and the kinds of layers. Each must be one that the architecture reads.
_STRUCTURAL = re.compile(r"expert|moe|swiglu|ssm\.|shortconv|recurrent|layer_type|full_attention|rope_pattern|nextn")
_OF_EXPERTS = ("expert_count", "expert_used_count", "expert_feed_forward_length")
_OF_HYBRIDS = (
    *("ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.time_step_rank", "ssm.inner_size"),
    *("attention.recurrent_layers", "full_attention_interval", "nextn_predict_layers"),
)


def keys_under(metadata: Mapping[str, Any], prefix: str, kind: type[_T]) -> _T:
    """The keys that begin with `prefix`, as a struct whose fields have an underscore for each dot."""
    found = {key.removeprefix(prefix).replace(".", "_"): key for key in metadata if key.startswith(prefix)}
    try:
        return validated({name: metadata[key] for name, key in found.items()}, kind)
    except TernkitError as error:
        raise TernkitError(f"among the keys {prefix}*: {error}") from None


def architecture_of(metadata: Mapping[str, Any]) -> Architecture:
    name = metadata.get("general.architecture")
    if not isinstance(name, str):
        raise TernkitError("it names no architecture")
    require(metadata.get("general.type") != "adapter", "it is an adapter, not a model; give it to --adapter")
    require(name in ARCHITECTURES, f"architecture {name!r} is not supported, only {', '.join(ARCHITECTURES)}")
    return ARCHITECTURES[name]


def refuse_other_features(metadata: Mapping[str, Any], architecture: Architecture, head_dim: int, columns: int) -> None:
    """Refuses keys for features that ternkit lacks. llama.cpp skips most, but the file's maker meant them.

    RoPE turns `columns` of a head's `head_dim`.
    """
    usual = _NEUTRAL | dict.fromkeys(_HEAD_SIZES, head_dim) | {"attention.scale": max(head_dim, 1) ** -0.5}
    usual |= dict.fromkeys(["rope.dimension_count", "rope.dimension_count_swa"], columns)
    if architecture is not MINICPM:
        usual |= _MINICPM_ONLY
    read = [*_OF_EXPERTS] if architecture.experts else []
    read += {QWEN35: _OF_HYBRIDS, MAPLE: ("swiglu_clamp_exp",)}.get(architecture, ())

    prefix = f"{architecture.name}."
    for key, value in metadata.items():
        name = key.removeprefix(prefix)
        if name == key or name in read or (name in _ZERO_IS_UNSET and value == 0):
            continue
        if name in usual:
            is_usual = isinstance(value, int | float) and math.isclose(value, usual[name], rel_tol=1e-6)
            require(is_usual, f"its key {key} is {value!s:.20}, and only {usual[name]} is supported")
        elif _STRUCTURAL.search(name):
            require(value == 0, f"its key {key} is not supported in architecture {architecture.name}")


def in_every_layer(values: _T | list[_T]) -> _T:
    if not isinstance(values, list):
        return values
    require(len(set(values)) == 1, "layers of different sizes are not supported")
    return values[0]


def chosen_layers(flags: list[bool | int], key: str, count: int) -> list[int]:
    """The numbers of the layers for which the list under `key`, with a flag for each of `count`, is true."""
    require(len(flags) == count, f"damaged: its {key} has not one entry for each layer")
    for flag in flags:
        require(flag in (0, 1), f"its {key} has the layer type {flag}, and only 0 and 1 are supported")
    return [layer for layer, flag in enumerate(flags) if flag]
