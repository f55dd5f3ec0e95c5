"""Mistral: a Llama without biases, whose layers may see only a window."""

from collections.abc import Mapping, Sequence
from typing import Any

from ternkit.plugin import TransformerSpec
from ternkit_hf._families.llama import SLIDING, Llama, layers_of_type, window_keys
from ternkit_hf._folder import Fields


class Mistral(Llama):
    name = "Mistral"
    model_type = "mistral"
    defaults: Mapping[str, Any] = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}

    def read(self, config: Fields) -> Fields:
        return super().read(config) | {"attention_bias": False, "ffn_bias": False}

    def sliding_layers(self, config: Fields, count: int) -> Sequence[int]:
        """All of them. transformers runs a config that lists `layer_types` as Ministral, which heeds the list."""
        return layers_of_type(SLIDING, config, count, range(count))

    def write(self, spec: TransformerSpec) -> Fields:
        keys = window_keys(spec)
        if len(set(keys["layer_types"])) == 1:
            del keys["layer_types"]
        return super().write(spec) | keys
