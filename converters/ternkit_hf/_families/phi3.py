"""Phi-3: a Llama that stores q, k and v in one tensor, and gate and up in another. Its RoPE may be partial."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ternkit.plugin import TransformerSpec, require, validated
from ternkit_hf._families.llama import Llama, Renames, attention_of, window_keys
from ternkit_hf._folder import Fields

_ROPE_TYPES = {"default": "default", "longrope": "longrope", "su": "longrope", "yarn": "longrope"}  # with older names


class Phi3(Llama):
    name = "Phi3"
    model_type = "phi3"
    defaults: Mapping[str, Any] = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    partial_rope = True
    bitnet_layers = False
    eos_id = 32000
    renames: Renames = (
        (r"\.attention\.[qkv]\.", ".self_attn.qkv_proj."),
        (r"\.ffn\.(gate|up)\.", ".mlp.gate_up_proj."),
    )

    def read(self, config: Fields) -> Fields:
        return super().read(config) | {"attention_bias": False, "ffn_bias": False}

    def rope(self, config: Fields) -> Fields:
        keys = validated(config.get("rope_scaling") or config.get("rope_parameters", {}), Fields)
        kind = validated(keys.get("rope_type") or keys.get("type", "default"), str)
        require(kind in _ROPE_TYPES, f"RoPE type {kind!r} is not supported for Phi-3, only default and longrope")
        return super().rope(config | {"rope_scaling": keys | {"rope_type": _ROPE_TYPES[kind]}})

    def sliding_layers(self, config: Fields, count: int) -> Sequence[int]:
        return range(count)

    def write(self, spec: TransformerSpec) -> Fields:
        config = super().write(spec)
        original = config.get("rope_scaling", {}).get("original_max_position_embeddings", spec.context)
        window = window_keys(spec)["sliding_window"]
        return config | {"original_max_position_embeddings": original, "sliding_window": window}

    def rows(self, spec: TransformerSpec, parameter: str) -> np.ndarray | None:
        attention = attention_of(spec)
        queries = attention.heads * attention.head_dim
        keys = attention.kv_heads * attention.head_dim
        inner = spec.blocks[0].ffn.width
        spans = {
            ".attention.q.": (0, queries),
            ".attention.k.": (queries, queries + keys),
            ".attention.v.": (queries + keys, queries + 2 * keys),
            ".ffn.gate.": (0, inner),
            ".ffn.up.": (inner, 2 * inner),
        }
        return next((np.arange(*span) for layer, span in spans.items() if layer in parameter), None)
