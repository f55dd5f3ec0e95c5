"""config.json: which network it is, and how its projections are stored."""

import math
import re
from typing import Any, Literal

import msgspec

from ternkit.plugin import DecoderSpec, TernkitError, require, validated

_ARCHITECTURES = {"llamaforcausallm": "llama", "bitnetforcausallm": "bitnet"}
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu2": "relu2", "quick_gelu": "gelu"}
# What transformers assumes of a key that the file leaves out.
_DEFAULTS = {
    "llama": {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000.0},
    "bitnet": {"hidden_act": "relu2", "rms_norm_eps": 1e-5, "rope_theta": 500000.0},
}


class Quantization(msgspec.Struct):
    quant_method: str
    linear_class: Literal["bitlinear", "autobitlinear"] = "bitlinear"
    quantization_mode: Literal["offline", "online"] = "offline"
    use_rms_norm: bool = False
    rms_norm_eps: float = 1e-6
    modules_to_not_convert: list[str] | None = None

    @property
    def is_latent(self) -> bool:
        return self.linear_class == "autobitlinear" and self.quantization_mode == "online"

    @property
    def divides(self) -> bool:
        return self.linear_class == "bitlinear"

    def covers(self, module: str) -> bool:
        skipped = ["lm_head"] if self.modules_to_not_convert is None else self.modules_to_not_convert
        try:
            return not any(module.endswith(key) or re.match(key, module) for key in skipped)
        except re.error as error:
            raise TernkitError(f"modules_to_not_convert holds an invalid pattern: {error}") from None


class _Rope(msgspec.Struct):
    rope_type: str | None = None
    type: str = "default"
    rope_theta: float | None = None
    partial_rotary_factor: float = 1.0
    factor: float | None = None
    original_max_position_embeddings: int | None = None
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    truncate: bool = True


class Config(msgspec.Struct, kw_only=True):
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    hidden_act: str
    rms_norm_eps: float
    rope_theta: float
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None
    rope_interleaved: bool = False
    partial_rotary_factor: float = 1.0
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    quantization_config: Quantization | None = None
    weight_bits: int | None = None  # the 1bitLLM family
    input_bits: int = 8


def parse_config(fields: dict[str, Any]) -> Config:
    names = validated(fields.get("architectures") or [f"{fields.get('model_type', 'unnamed')}ForCausalLM"], list[str])
    family = _ARCHITECTURES.get(names[0].lower())
    if not family:
        raise TernkitError(f"architecture {names[0]} is not supported, only LlamaForCausalLM and BitNetForCausalLM")
    # 1bitLLM's BitNet is a Llama by its model_type, and so by its defaults.
    defaults = _DEFAULTS["llama" if fields.get("model_type") == "llama" else family]
    config = validated(
        defaults | {key: value for key, value in fields.items() if value is not None} | {"family": family}, Config
    )
    if quantization := config.quantization_config:
        require(
            quantization.quant_method == "bitnet",
            f"quant_method {quantization.quant_method!r} is not supported, only bitnet",
        )
    elif config.weight_bits is not None:
        require((config.weight_bits, config.input_bits) == (1, 8), "only weight_bits 1 with input_bits 8 is supported")
        config.quantization_config = Quantization("bitnet", "autobitlinear", "online")
    return config


def decoder_spec(config: Config) -> DecoderSpec:
    """With every projection rounding its inputs, if any does."""
    activation, heads = config.hidden_act, config.num_attention_heads
    require(activation in _ACTIVATIONS, f"activation {activation!r} is not supported, only {', '.join(_ACTIVATIONS)}")
    require(heads > 0, "num_attention_heads must be positive")
    rope, quantization = config.rope_scaling or config.rope_parameters or _Rope(), config.quantization_config
    whole = rope.partial_rotary_factor == config.partial_rotary_factor == 1
    require(whole and not config.rope_interleaved, "partial and interleaved RoPE are not supported")
    fields = {
        "vocabulary": config.vocab_size,
        "context": config.max_position_embeddings,
        "width": config.hidden_size,
        "ffn_width": config.intermediate_size,
        "layers": config.num_hidden_layers,
        "heads": heads,
        "kv_heads": config.num_key_value_heads or heads,
        "head_dim": config.head_dim or config.hidden_size // heads,
        "rope_base": rope.rope_theta or config.rope_theta,
        "rope_scaling": _scaling(rope, config.max_position_embeddings),
        "activation": _ACTIVATIONS[activation],
        "epsilon": config.rms_norm_eps,
        "sub_norms": config.family == "bitnet",
        "attention_bias": config.attention_bias,
        "ffn_bias": config.mlp_bias and config.family == "llama",
        "head": "tied" if config.tie_word_embeddings else "table",
        "int8_inputs": bool(quantization),
        "input_norm_epsilon": quantization.rms_norm_eps if quantization and quantization.use_rms_norm else None,
    }
    return validated(fields, DecoderSpec)


def _scaling(rope: _Rope, context: int) -> dict[str, Any] | None:
    kind, original = rope.rope_type or rope.type, rope.original_max_position_embeddings or context
    if kind in ("default", "dynamic"):  # dynamic scaling only begins past the context, where ternkit stops
        return None
    require(
        kind in ("linear", "llama3", "yarn"),
        f"RoPE type {kind!r} is not supported, only default, dynamic, linear, llama3 and yarn",
    )
    if kind == "linear":
        return {"type": kind, "factor": rope.factor}
    if kind == "llama3":
        bands = {"low_frequency_factor": rope.low_freq_factor, "high_frequency_factor": rope.high_freq_factor}
        return {"type": kind, "factor": rope.factor, "original_context": original, **bands}
    factor = rope.factor or context / original

    def growth(weight: float) -> float:
        return 1 + 0.1 * abs(weight) * math.log(max(factor, 1))

    amplitude = growth(rope.mscale) / growth(rope.mscale_all_dim) if rope.mscale and rope.mscale_all_dim else growth(1)
    return {
        "type": kind,
        "factor": factor,
        "original_context": original,
        "amplitude": rope.attention_factor or amplitude,
        "beta_fast": rope.beta_fast or 32.0,
        "beta_slow": rope.beta_slow or 1.0,
        "truncate": rope.truncate,
    }
