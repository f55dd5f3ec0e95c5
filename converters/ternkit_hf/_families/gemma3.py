"""Gemma 3, the base of BitNet-embedding-270M: four norms a layer, gains stored minus 1, and sliding windows."""

from collections.abc import Mapping
from typing import Annotated, Any, Final, Literal

import msgspec

from ternkit.plugin import DecoderSpec, require, validated
from ternkit_hf import _rope
from ternkit_hf._families.llama import Llama, Renames, Size
from ternkit_hf._folder import Fields

_FULL: Final = "full_attention"
_SLIDING: Final = "sliding_attention"
_UNSUPPORTED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


class _Config(msgspec.Struct):
    hidden_activation: str = "gelu_pytorch_tanh"
    query_pre_attn_scalar: Annotated[float, msgspec.Meta(gt=0)] = 256
    sliding_window: Size | None = 4096
    sliding_window_pattern: Size = 6
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    rope_parameters: dict[str, Fields | None] = {}  # by type of layer
    rope_scaling: Fields = {}  # of the full layers
    rope_local_base_freq: float = 10000.0


class Gemma3(Llama):
    name = "Gemma3"
    model_type = "gemma3_text"
    defaults: Mapping[str, Any] = {
        "head_dim": 256,
        "num_key_value_heads": 4,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    }
    eos_id = 1
    renames: Renames = (
        (r"\.attention_post_norm\.", ".post_attention_layernorm."),
        (r"\.ffn_norm\.", ".pre_feedforward_layernorm."),
        (r"\.ffn_post_norm\.", ".post_feedforward_layernorm."),
    )

    @property
    def base_model(self) -> str:
        return "Gemma3TextModel"

    def read(self, config: Fields) -> Fields:
        for key in _UNSUPPORTED:
            require(not config.get(key), f"{key} is not supported")
        own = validated(config, _Config)
        full = (own.rope_parameters.get(_FULL) or {}) | own.rope_scaling
        # Unlike Llama, it takes no original context from outside the RoPE's own keys.
        as_llama = {"hidden_act": own.hidden_activation, "rope_scaling": full, "rope_parameters": {}}
        fields = super().read(config | as_llama | {"original_max_position_embeddings": None})
        sizes = validated(fields, DecoderSpec)
        kinds = own.layer_types or [
            _SLIDING if (index + 1) % own.sliding_window_pattern else _FULL for index in range(sizes.layers)
        ]
        require(len(kinds) == sizes.layers, f"layer_types has {len(kinds)} entries for {sizes.layers} layers")
        if _SLIDING in kinds:
            sliding = own.rope_parameters.get(_SLIDING) or {}
            rope = _rope.read({"rope_parameters": sliding, "rope_theta": own.rope_local_base_freq}, sizes.context)
            require(not rope["rope_scaling"], "scaled RoPE in sliding layers is not supported")
            fields |= {
                "context": _rope.shortened(sizes.context, own.sliding_window or sizes.context, "attention slides"),
                "local_layers": [index for index, kind in enumerate(kinds) if kind == _SLIDING],
                "local_rope_base": rope["rope_base"],
            }
        return fields | {
            "head_norms": True,
            "post_norms": True,
            "ffn_bias": False,
            "embedding_scale": sizes.width**0.5,
            "query_scale": (sizes.head_dim / own.query_pre_attn_scalar) ** 0.5,
        }

    def write(self, spec: DecoderSpec) -> Fields:
        config = super().write(spec)
        activation = config.pop("hidden_act")
        return config | {
            "hidden_activation": activation,
            "query_pre_attn_scalar": max(1, round(spec.head_dim / spec.query_scale**2)),
            "layer_types": [_SLIDING if index in spec.local_layers else _FULL for index in range(spec.layers)],
            "sliding_window": spec.context,
            "rope_local_base_freq": spec.local_rope_base,
        }

    def is_offset(self, parameter: str) -> bool:
        """True for all gains but those of BitNet's norms inside the projections."""
        return parameter == "norm.gain" or parameter.endswith("_norm.gain")
