"""Qwen3, the base of Bonsai and BitNet-embedding-0.6B: a Llama that norms each head's query and key."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from ternkit.plugin import validated
from ternkit_hf._families.llama import Llama, Size
from ternkit_hf._folder import Fields
from ternkit_hf._rope import shortened


class _Config(msgspec.Struct):
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None


class Qwen3(Llama):
    name = "Qwen3"
    model_type = "qwen3"
    defaults: Mapping[str, Any] = {"head_dim": 128, "max_position_embeddings": 32768, "num_key_value_heads": 32}
    eos_id = None
    text_end = "<|endoftext|>"

    def read(self, config: Fields) -> Fields:
        fields = super().read(config)
        own = validated(config, _Config)
        slides = "sliding_attention" in own.layer_types if own.layer_types else own.max_window_layers < fields["layers"]
        if own.use_sliding_window and own.sliding_window and slides:
            fields["context"] = shortened(fields["context"], own.sliding_window, "attention slides")
        return fields | {"head_norms": True, "ffn_bias": False}
