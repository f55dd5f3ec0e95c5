"""Gemma 3, the base of BitNet-embedding-270M: four norms a layer, gains stored minus 1, and sliding windows."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec

from ternkit.plugin import AttentionSpec, DecoderSpec, TransformerSpec, require, validated
from ternkit_hf import _rope
from ternkit_hf._families.llama import (
    FULL,
    SLIDING,
    Llama,
    Renames,
    Size,
    attention_of,
    layers_of_type,
    window_keys,
    window_of,
)
from ternkit_hf._folder import Fields

_UNSUPPORTED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


class _Config(msgspec.Struct):
    hidden_activation: str = "gelu_pytorch_tanh"
    query_pre_attn_scalar: Annotated[float, msgspec.Meta(gt=0)] = 256
    sliding_window_pattern: Size = 6
    rope_parameters: dict[str, Fields | None] = {}  # by type of layer
    rope_scaling: Fields = {}  # of the full layers
    rope_local_base_freq: float = 10000.0


class Gemma3(Llama):
    name = "Gemma3"
    model_type = "gemma3_text"
    wrapper_type = "gemma3"
    defaults: Mapping[str, Any] = {
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "head_dim": 256,
        "num_key_value_heads": 4,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }
    eos_id = 1
    renames: Renames = (
        (r"\.attention_post_norm\.", ".post_attention_layernorm."),
        (r"\.ffn_norm\.", ".pre_feedforward_layernorm."),
        (r"\.ffn_post_norm\.", ".post_feedforward_layernorm."),
    )
    left_out: Mapping[str, str] = {"vision tower": r"^(model\.)?(vision_tower|multi_modal_projector)\."}

    @property
    def base_model(self) -> str:
        return "Gemma3TextModel"

    def read(self, config: Fields) -> Fields:
        for key in _UNSUPPORTED:
            require(not config.get(key), f"{key} is not supported")
        own = validated(config, _Config)
        fields = super().read(config | {"hidden_act": own.hidden_activation})
        sizes = validated(fields, DecoderSpec)
        return fields | {
            "head_norms": True,
            "post_norms": True,
            "ffn_bias": False,
            "embedding_scale": sizes.width**0.5,
            "query_scale": (sizes.head_dim / own.query_pre_attn_scalar) ** 0.5,
        }

    def rope(self, config: Fields) -> Fields:
        """That of the full layers. Unlike Llama, it takes no original context from outside the RoPE's own keys."""
        own = validated(config, _Config)
        full = (own.rope_parameters.get(FULL) or {}) | own.rope_scaling
        as_llama = {"rope_scaling": full, "rope_parameters": {}, "original_max_position_embeddings": None}
        return super().rope(config | as_llama)

    def sliding_layers(self, config: Fields, count: int) -> Sequence[int]:
        period = validated(config, _Config).sliding_window_pattern
        return layers_of_type(SLIDING, config, count, (index for index in range(count) if (index + 1) % period))

    def windows(self, config: Fields, decoder: DecoderSpec) -> Fields:
        """Its sliding layers have a RoPE of their own, even if their window holds the whole context."""
        layers = self.sliding_layers(config, decoder.layers)
        if not layers:
            return {}
        own = validated(config, _Config)
        keys = {"rope_parameters": own.rope_parameters.get(SLIDING) or {}, "rope_theta": own.rope_local_base_freq}
        rope = _rope.read(keys, decoder.context, decoder.head_dim)
        require(not rope["scaling"], "scaled RoPE in sliding layers is not supported")
        window = window_of(config, decoder.context)
        return {"local_layers": layers, "local_window": window, "local_rope_base": rope["base"]}

    def adjust(self, config: Fields, blocks: list[Fields]) -> None:
        """A DecoderSpec says it all."""

    def write(self, spec: TransformerSpec) -> Fields:
        config = super().write(spec) | window_keys(spec)
        attention = attention_of(spec)
        attentions = [block.mixer for block in spec.blocks if isinstance(block.mixer, AttentionSpec)]
        bases = (mixer.rope.base for mixer in attentions if mixer.window and mixer.rope)
        activation = config.pop("hidden_act")
        return config | {
            "hidden_activation": activation,
            "query_pre_attn_scalar": max(1, round(attention.head_dim / attention.query_scale**2)),
            "sliding_window": config["sliding_window"] or spec.context,
            "rope_local_base_freq": next(bases, 10000.0),
        }

    def is_offset(self, parameter: str) -> bool:
        """True for all gains but those of BitNet's norms inside the projections."""
        return parameter == "norm.gain" or parameter.endswith("_norm.gain")
