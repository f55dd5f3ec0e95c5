"""Mixtures of experts: Qwen3-MoE, and Maple, whose code comes with its checkpoints."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any

import msgspec

from ternkit.plugin import TransformerSpec, require, validated
from ternkit_hf._families.llama import SLIDING, Llama, Renames, Size, layers_of_type, window_keys
from ternkit_hf._folder import Fields

_MAX_EXPERTS = 33_333  # in all layers together: each has three tensors, and a checkpoint 100,000 at most
_MAPLE_LIMIT = 7.0  # a constant of its code
_EXPERT_KEY = re.compile(r"expert|moe|rout(er|ed|ing)|topk|^n_group$|scor(e|ing)_func|_dense_|sparse")


class _Config(msgspec.Struct, kw_only=True):
    num_experts: Annotated[int, msgspec.Meta(ge=0)] = 128
    num_local_experts: Annotated[int, msgspec.Meta(ge=0)] | None = None  # the same, under a newer name
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: frozenset[int] = frozenset()


class _Mixture(Llama):
    """A Qwen3 with experts in place of some or all feed-forwards."""

    # The last three change no logit.
    own_keys: Collection[str] = (
        *_Config.__struct_fields__,
        "output_router_logits",
        "router_aux_loss_coef",
        "router_dtype",
    )
    bitnet_layers = False
    eos_id = None
    renames: Renames = ((r"\.ffn\.router\.", ".mlp.gate."),)
    limit: float | None = None  # of the gate and `up`

    def read(self, config: Fields) -> Fields:
        for key in filter(_EXPERT_KEY.search, config):
            require(key in self.own_keys or key in self.fixed, f"the expert setting {key} is not supported")
        return super().read(config) | {"head_norms": True, "ffn_bias": False}

    def adjust(self, config: Fields, blocks: list[Fields]) -> None:
        super().adjust(config, blocks)
        own = validated(config, _Config)
        count = own.num_experts if own.num_local_experts is None else own.num_local_experts
        require(count * len(blocks) <= _MAX_EXPERTS, f"all layers together may have {_MAX_EXPERTS:,} experts at most")
        experts = {"count": count, "chosen": own.num_experts_per_tok, "renormalize": own.norm_topk_prob}
        for index, block in enumerate(blocks):
            if count and index not in own.mlp_only_layers and (index + 1) % own.decoder_sparse_step == 0:
                block["ffn"] |= {"width": own.moe_intermediate_size, "limit": self.limit, "experts": experts}


class Qwen3Moe(_Mixture):
    name = "Qwen3Moe"
    model_type = "qwen3_moe"
    defaults: Mapping[str, Any] = {"num_key_value_heads": 4, "max_position_embeddings": 32768, "sliding_window": 4096}

    def sliding_layers(self, config: Fields, count: int) -> Sequence[int]:
        return range(count) if validated(config.get("use_sliding_window", False), bool) else ()

    def write(self, spec: TransformerSpec) -> Fields:
        ffns = [block.ffn for block in spec.each_block()]
        plain = [index for index, ffn in enumerate(ffns) if not ffn.experts]
        window = window_keys(spec)["sliding_window"]
        config = super().write(spec)
        config |= {"use_sliding_window": bool(window), "sliding_window": window, "mlp_only_layers": plain}
        for ffn in ffns:
            if ffn.experts:
                config["moe_intermediate_size"] = ffn.width
                config["num_experts"] = ffn.experts.count
                config["num_experts_per_tok"] = ffn.experts.chosen
                config["norm_topk_prob"] = ffn.experts.renormalize
            else:
                config["intermediate_size"] = ffn.width
        return config


class Maple(_Mixture):
    """Only its sliding layers have RoPE. They see `sliding_window` keys, as in llama.cpp."""

    name = "Maple"
    model_type = "maple"
    fixed: Mapping[str, Any] = {
        "norm_topk_prob": True,
        "nope_on_global_attention": True,
        "use_qk_norm": True,
        "use_rmsnorm": True,
        "use_bias": False,
        "preaffine": False,
        "num_shared_experts": 0,
        "first_k_dense_replace": 0,
        "moe_router_enable_expert_bias": False,
    }
    defaults = fixed
    partial_rope = True
    renames: Renames = (*_Mixture.renames, (r"^embedding$", "word_embeddings.weight"))
    left_out: Mapping[str, str] = {"approximate head": r"^lm_head_flash\."}
    limit = _MAPLE_LIMIT

    def sliding_layers(self, config: Fields, count: int) -> Sequence[int]:
        require(
            config.get("layer_types") and config.get("sliding_window"), "Maple needs layer_types and sliding_window"
        )
        return layers_of_type(SLIDING, config, count, ())

    def adjust(self, config: Fields, blocks: list[Fields]) -> None:
        super().adjust(config, blocks)
        for index in set(range(len(blocks))) - set(self.sliding_layers(config, len(blocks))):
            blocks[index]["mixer"]["rope"] = None
