"""MiniCPM, the base of BitCPM: a Llama with constant factors on the embedding, the branches and the head.

Its code comes with its checkpoints. transformers has the same arithmetic as Granite, so it is written as that.
"""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from ternkit.plugin import DecoderSpec, TransformerSpec, require, validated
from ternkit_hf._families.llama import Llama, attention_of
from ternkit_hf._folder import Fields

_Factor = Annotated[float, msgspec.Meta(gt=0)]


class _MiniCpmConfig(msgspec.Struct):
    scale_emb: _Factor = 1
    scale_depth: _Factor = 1
    dim_model_base: _Factor = 1


class _GraniteConfig(msgspec.Struct):
    embedding_multiplier: _Factor = 1
    residual_multiplier: _Factor = 1
    logits_scaling: _Factor = 1
    attention_multiplier: _Factor = 1


class MiniCpm(Llama):
    name = "MiniCPM"
    model_type = "minicpm"
    defaults: Mapping[str, Any] = {"tie_word_embeddings": True}

    def read(self, config: Fields) -> Fields:
        require("sparse_config" not in config, "sparse attention (sparse_config) is not supported")
        fields = super().read(config)
        own = validated(config, _MiniCpmConfig)
        sizes = validated(fields, DecoderSpec)
        return fields | {
            "embedding_scale": own.scale_emb,
            "branch_scale": own.scale_depth / sizes.layers**0.5,
            "head_scale": own.dim_model_base / sizes.width,
        }


class Granite(Llama):
    name = "Granite"
    model_type = "granite"

    def read(self, config: Fields) -> Fields:
        fields = super().read(config)
        own = validated(config, _GraniteConfig)
        return fields | {
            "embedding_scale": own.embedding_multiplier,
            "branch_scale": own.residual_multiplier,
            "head_scale": 1 / own.logits_scaling,
            "query_scale": own.attention_multiplier / validated(fields, DecoderSpec).head_dim ** -0.5,
        }

    def write(self, spec: TransformerSpec) -> Fields:
        attention = attention_of(spec)
        return super().write(spec) | {
            "embedding_multiplier": spec.embedding_scale,
            "residual_multiplier": spec.blocks[0].branch_scale,
            "logits_scaling": 1 / spec.head_scale,
            "attention_multiplier": attention.query_scale * attention.head_dim**-0.5,
        }
