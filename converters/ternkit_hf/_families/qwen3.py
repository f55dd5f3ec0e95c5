"""Qwen2, a Llama with biases on q, k and v; and Qwen3, which norms each head's query and key instead.

Qwen3 is the base of Bonsai and BitNet-embedding-0.6B.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from ternkit.plugin import TransformerSpec, validated
from ternkit_hf._families.llama import SLIDING, Llama, layers_of_type, window_keys
from ternkit_hf._folder import Fields


class _Config(msgspec.Struct):
    use_sliding_window: bool = False
    max_window_layers: int = 28  # despite its name, the first layer that slides


class _Qwen(Llama):
    defaults: Mapping[str, Any] = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
    eos_id = None

    def sliding_layers(self, config: Fields, count: int) -> Sequence[int]:
        own = validated(config, _Config)
        if not own.use_sliding_window:
            return ()
        return layers_of_type(SLIDING, config, count, range(max(own.max_window_layers, 0), count))

    def write(self, spec: TransformerSpec) -> Fields:
        keys = window_keys(spec)
        return super().write(spec) | (keys | {"use_sliding_window": True} if keys["sliding_window"] else {})


class Qwen2(_Qwen):
    name = "Qwen2"
    model_type = "qwen2"

    def read(self, config: Fields) -> Fields:
        return super().read(config) | {"ffn_bias": False}

    def adjust(self, config: Fields, blocks: list[Fields]) -> None:
        super().adjust(config, blocks)
        for block in blocks:
            block["mixer"]["bias"] = "qkv"


class Qwen3(_Qwen):
    name = "Qwen3"
    model_type = "qwen3"
    defaults: Mapping[str, Any] = {**_Qwen.defaults, "head_dim": 128}
    text_end = "<|endoftext|>"

    def read(self, config: Fields) -> Fields:
        return super().read(config) | {"head_norms": True, "ffn_bias": False}
