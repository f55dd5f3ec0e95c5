"""SmolLM3: a Llama in which some layers, by default every fourth, have no RoPE."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from ternkit.plugin import TransformerSpec, validated
from ternkit_hf._families.llama import SLIDING, Llama, Size, for_each_layer, layers_of_type, window_keys
from ternkit_hf._folder import Fields


class _Config(msgspec.Struct):
    no_rope_layers: list[int] | None = None  # despite its name, 1 for a layer that has RoPE
    no_rope_layer_interval: Size = 4
    use_sliding_window: bool = False

    def layers_without_rope(self, count: int) -> list[int]:
        turns = self.no_rope_layers or [(index + 1) % self.no_rope_layer_interval for index in range(count)]
        return [index for index, turned in enumerate(for_each_layer(turns, "no_rope_layers", count)) if not turned]


class SmolLm3(Llama):
    name = "SmolLM3"
    model_type = "smollm3"
    defaults: Mapping[str, Any] = {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }
    eos_id = 128001

    def sliding_layers(self, config: Fields, count: int) -> Sequence[int]:
        own = validated(config, _Config)
        return layers_of_type(SLIDING, config, count, own.layers_without_rope(count) if own.use_sliding_window else ())

    def adjust(self, config: Fields, blocks: list[Fields]) -> None:
        super().adjust(config, blocks)
        for index in validated(config, _Config).layers_without_rope(len(blocks)):
            blocks[index]["mixer"]["rope"] = None

    def write(self, spec: TransformerSpec) -> Fields:
        keys = window_keys(spec)
        turns = [int(bool(getattr(block.mixer, "rope", None))) for block in spec.each_block()]
        return (
            super().write(spec) | keys | {"no_rope_layers": turns, "use_sliding_window": bool(keys["sliding_window"])}
        )
