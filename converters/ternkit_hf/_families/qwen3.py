"""Qwen3, under Bonsai and BitNet-embedding-0.6B: a Llama that norms each head's query and key."""

from collections.abc import Mapping
from typing import Any

import msgspec

from ternkit.plugin import validated
from ternkit_hf._families.llama import Fields, Llama
from ternkit_hf._rope import shortened


class _Config(msgspec.Struct):
    use_sliding_window: bool = False
    sliding_window: int = 4096
    max_window_layers: int = 28
    layer_types: list[str] | None = None


class Qwen3(Llama):
    name, model_type = "Qwen3", "qwen3"
    defaults: Mapping[str, Any] = {"head_dim": 128, "max_position_embeddings": 32768}
    text_end = "<|endoftext|>"

    def read(self, config: Fields) -> Fields:
        fields, own = super().read(config), validated(config, _Config)
        slides = "sliding_attention" in own.layer_types if own.layer_types else own.max_window_layers < fields["layers"]
        if own.use_sliding_window and slides:
            fields["context"] = shortened(fields["context"], own.sliding_window, "attention slides")
        return fields | {"head_norms": True, "ffn_bias": False}
