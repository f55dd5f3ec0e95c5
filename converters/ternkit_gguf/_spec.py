"""From a file's keys and tensor names to a decoder's spec."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from ternkit.plugin import DecoderSpec, TernkitError, require, validated
from ternkit_gguf._architectures import ARCHITECTURES, GEMMA3, MINICPM, Architecture

ROPE_DIVISORS = "rope_freqs.weight"
_ROPE_SHORT = "rope_factors_short.weight"
_ROPE_LONG = "rope_factors_long.weight"
ROPE_TENSORS = (ROPE_DIVISORS, _ROPE_SHORT, _ROPE_LONG)
# GGUF has no key for how a model rounds its inputs.
INT8_INPUTS = "ternkit.int8_inputs"
FLOAT_INPUTS = "ternkit.float_inputs"
LAST_TOKEN = 3  # as a pooling_type

_MEAN = 1  # as a pooling_type
# Converters have given both BitNets each other's architecture, but their vocabularies differ.
_BITNET_ACTIVATIONS = {128256: ("BitNet b1.58 2B4T", "relu2"), 32002: ("1bitLLM's BitNet", "silu")}
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu2": "relu2", "gelu_pytorch_tanh": "gelu_tanh"}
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
}
_MINICPM_ONLY = dict.fromkeys(["embedding_scale", "residual_scale", "logit_scale"], 1)
_HEAD_SIZES = (
    *("attention.key_length_swa", "attention.value_length", "attention.value_length_swa"),
    *("rope.dimension_count", "rope.dimension_count_swa"),
)
_T = TypeVar("_T")


class _Keys(msgspec.Struct, kw_only=True):
    """The keys under the architecture's name, with llama.cpp's defaults."""

    block_count: int
    context_length: int
    embedding_length: int
    feed_forward_length: int | list[int]  # a list has one for each layer
    attention_head_count: int | list[int]
    attention_head_count_kv: int | list[int] = 0
    attention_key_length: int | None = None
    attention_layer_norm_rms_epsilon: float
    attention_sliding_window: int = 0
    attention_sliding_window_pattern: int | list[bool | int] = 6  # each sixth layer has no window
    rope_freq_base: float = 10000.0
    rope_freq_base_swa: float = 10000.0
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
    if rotation := next((key for key in metadata if "hadamard" in key.lower()), None):
        raise TernkitError(f"its weights are in a rotated basis ({rotation}), which is not supported")
    is_hybrid = any(".ssm." in key for key in metadata)
    require(not is_hybrid, f"{name!r} is a hybrid of attention and recurrent layers, which is not supported")
    require(not metadata.get(f"{name}.expert_count"), f"this {name!r} is a mixture of experts, which is not supported")
    require(metadata.get("general.type") != "adapter", "it is an adapter, not a model; merge it with llama-export-lora")
    require(name in ARCHITECTURES, f"architecture {name!r} is not supported, only {', '.join(ARCHITECTURES)}")
    return ARCHITECTURES[name]


@dataclass
class SpecReader:
    """Reads a spec from a file's keys. `remarks` fills with what the user should know."""

    metadata: Mapping[str, Any]
    tensors: Collection[str]
    rope: Mapping[str, list[float]]  # the values of those ROPE_TENSORS that the file has
    vocabulary: int
    int8_inputs: bool  # the default, for a file without the key INT8_INPUTS
    remarks: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._architecture = architecture_of(self.metadata)
        self._keys = keys_under(self.metadata, f"{self._architecture.name}.", _Keys)

    def spec(self) -> DecoderSpec:
        keys = self._keys
        architecture = self._architecture
        heads = _in_every_layer(keys.attention_head_count)
        require(min(heads, keys.embedding_length, keys.block_count) > 0, "damaged: a size is 0")
        head_dim = keys.attention_key_length or keys.embedding_length // heads
        self._refuse_other_features(head_dim)
        input_norms = any(name.endswith("_norm_in.weight") for name in self.tensors)
        fields = {
            "vocabulary": self.vocabulary,
            "context": keys.context_length,
            "width": keys.embedding_length,
            "ffn_width": _in_every_layer(keys.feed_forward_length),
            "layers": keys.block_count,
            "heads": heads,
            "kv_heads": _in_every_layer(keys.attention_head_count_kv) or heads,
            "head_dim": head_dim,
            "rope_base": keys.rope_freq_base,
            "activation": self._activation(),
            "epsilon": keys.attention_layer_norm_rms_epsilon,
            "sub_norms": architecture.sub_norms,
            "head_norms": architecture.head_norms,
            "post_norms": architecture.post_norms,
            "attention_bias": architecture.llama_graph and "blk.0.attn_q.bias" in self.tensors,
            "ffn_bias": architecture.llama_graph and "blk.0.ffn_up.bias" in self.tensors,
            "head": self._head(input_norms),
            "int8_inputs": self.metadata.get(INT8_INPUTS, self.int8_inputs or input_norms),
            "float_inputs": self.metadata.get(FLOAT_INPUTS, ["head"]),
            "input_norm_epsilon": keys.attention_layer_norm_rms_epsilon if input_norms else None,
        }
        spec = validated(fields, DecoderSpec)  # bounds the sizes that the rest computes with
        fields |= self._rope()
        if architecture is MINICPM:
            fields |= self._minicpm(spec)
        if architecture is GEMMA3:
            fields |= self._gemma(spec)
        slides = architecture is not GEMMA3 or "local_layers" in fields
        window = keys.attention_sliding_window
        if slides and 0 < window < fields["context"]:
            self.remarks.append(f"Its attention slides over {window} tokens, so that is the context.")
            fields["context"] = window
        return validated(fields, DecoderSpec)

    def _refuse_other_features(self, head_dim: int) -> None:
        """Refuses keys for features that ternkit lacks. llama.cpp skips most, but the file's maker meant them."""
        name = self._architecture.name
        usual = _NEUTRAL | dict.fromkeys(_HEAD_SIZES, head_dim) | {"attention.scale": max(head_dim, 1) ** -0.5}
        if self._architecture is not MINICPM:
            usual |= _MINICPM_ONLY
        for key, wanted in usual.items():
            value = self.metadata.get(f"{name}.{key}", wanted)
            is_usual = isinstance(value, int | float) and math.isclose(value, wanted, rel_tol=1e-6)
            require(is_usual, f"its key {name}.{key} is {value!s:.20}, and only {wanted} is supported")

    def _activation(self) -> str:
        architecture = self._architecture
        named = self._keys.hidden_activation
        if not architecture.sub_norms:
            usual = _ACTIVATIONS.get(named or "", named) in (None, architecture.activation)
            require(usual, f"activation {named!r} is not supported in architecture {architecture.name}")
            return architecture.activation
        if named:
            require(named in _ACTIVATIONS, f"activation {named!r} is not supported, only {', '.join(_ACTIVATIONS)}")
            return _ACTIVATIONS[named]
        family, activation = _BITNET_ACTIVATIONS.get(self.vocabulary, ("", architecture.activation))
        if activation != architecture.activation:
            self.remarks.append(f"By its vocabulary this is {family}, so its activation is {activation}.")
        return activation

    def _head(self, input_norms: bool) -> str:
        pooling = self._keys.pooling_type
        if pooling == _MEAN and input_norms:  # what Microsoft's converter writes if it finds no pooling config
            self.remarks.append("The file says mean pooling, but BitNet's embedding models take the last token.")
            return "none"
        if not pooling:
            return "table" if "output.weight" in self.tensors else "tied"
        require(pooling == LAST_TOKEN, f"pooling_type {pooling} is not supported, only the last token ({LAST_TOKEN})")
        return "none"

    def _rope(self) -> dict[str, Any]:
        keys = self._keys
        kind = keys.rope_scaling_type
        require(kind in ("none", "linear", "yarn", "longrope"), f"RoPE scaling {kind!r} is not supported")
        require(self._architecture.llama_graph or not self.rope, "its architecture takes no RoPE factors")
        factor = 1.0 if kind == "none" else keys.rope_scaling_factor or keys.rope_scale_linear or 1.0
        context = keys.context_length
        amplitude = keys.rope_scaling_attn_factor
        original = keys.rope_scaling_original_context_length or context
        scaling: dict[str, Any] | None = None
        if self.rope:
            require(kind != "yarn", "YaRN together with RoPE factors is not supported")
            require(ROPE_DIVISORS not in self.rope or len(self.rope) == 1, "it has two kinds of RoPE factors")
            divisors = self.rope.get(ROPE_DIVISORS) or self.rope.get(_ROPE_SHORT, [])
            scaling = {"type": "divided", "divisors": [factor * value for value in divisors], "amplitude": amplitude}
            if self.rope.get(_ROPE_LONG, divisors) != divisors and original < context:
                self.remarks.append(f"LongRoPE's short factors are used, so the context is {original}, not {context}.")
                context = original
        elif kind == "yarn":
            scaling = {
                "type": kind,
                "factor": factor,
                "original_context": original,
                "amplitude": keys.rope_scaling_yarn_attn_factor or amplitude * yarn_growth(factor),
                "beta_fast": keys.rope_scaling_yarn_beta_fast,
                "beta_slow": keys.rope_scaling_yarn_beta_slow,
                "truncate": True,
            }
        else:
            require(amplitude == 1, "a RoPE attention factor needs YaRN or RoPE factors")
            scaling = {"type": "linear", "factor": factor} if factor != 1 else None
        return {"rope_scaling": scaling, "context": context}

    def _minicpm(self, spec: DecoderSpec) -> dict[str, Any]:
        return {
            "embedding_scale": self._keys.embedding_scale,
            "branch_scale": self._keys.residual_scale or 1.4 / math.sqrt(spec.layers),
            "head_scale": 1 / (self._keys.logit_scale or 256 / spec.width),
        }

    def _gemma(self, spec: DecoderSpec) -> dict[str, Any]:
        keys = self._keys
        fields = dict[str, Any](embedding_scale=math.sqrt(spec.width))
        if spec.layers == 62:  # how llama.cpp recognises the one size that scales queries otherwise
            fields["query_scale"] = math.sqrt(spec.head_dim / max(spec.width // spec.heads, 1))
        pattern = keys.attention_sliding_window_pattern
        if isinstance(pattern, int):
            pattern = [not pattern or index % pattern < pattern - 1 for index in range(spec.layers)]
        require(len(pattern) == spec.layers, "damaged: its sliding_window_pattern has not one entry for each layer")
        if local := [index for index, slides in enumerate(pattern) if slides and keys.attention_sliding_window > 0]:
            require(keys.rope_scaling_attn_factor == 1, "a RoPE attention factor in sliding layers is not supported")
            fields |= {"local_layers": local, "local_rope_base": keys.rope_freq_base_swa}
        return fields


def _in_every_layer(sizes: int | list[int]) -> int:
    if isinstance(sizes, int):
        return sizes
    require(len(set(sizes)) == 1, "layers of different sizes are not supported")
    return sizes[0]


def yarn_growth(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1))
