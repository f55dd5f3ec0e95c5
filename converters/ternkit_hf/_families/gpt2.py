"""GPT-2: learned positions, layer norms, biases, no gate, and matrices that are stored transposed."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from ternkit.plugin import TransformerSpec, require, validated
from ternkit_hf._families.llama import ACTIVATIONS, Llama, Renames, Size, attention_of
from ternkit_hf._folder import Fields

_ACTIVATIONS = ACTIVATIONS | {"gelu": "gelu_erf"}
# transformers also takes Llama's names for these keys.
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


class _Config(msgspec.Struct):
    vocab_size: Size = 50257
    n_positions: Size = 1024
    n_embd: Size = 768
    n_layer: Size = 12
    n_head: Size = 12
    n_inner: Size | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True


class Gpt2(Llama):
    name = "GPT2"
    model_type = "gpt2"
    fixed: Mapping[str, Any] = {"add_cross_attention": False}
    bitnet_layers = False
    eos_id = 50256
    prefix = "transformer."
    renames: Renames = (
        (r"^embedding$", "wte.weight"),
        (r"^positions$", "wpe.weight"),
        (r"^blocks\.", "h."),
        (r"\.attention_norm\.", ".ln_1."),
        (r"\.attention\.[qkv]\.", ".attn.c_attn."),
        (r"\.attention\.o\.", ".attn.c_proj."),
        (r"\.ffn_norm\.", ".ln_2."),
        (r"\.ffn\.up\.", ".mlp.c_fc."),
        (r"\.ffn\.down\.", ".mlp.c_proj."),
        (r"^norm\.", "ln_f."),
        (r"\.shift$", ".bias"),
    )
    unused = r"\.attn\.(masked_)?bias$"  # old checkpoints store the causal mask

    @property
    def architecture(self) -> str:
        return "GPT2LMHeadModel"

    def read(self, config: Fields) -> Fields:
        own = validated(config | {key: config[alias] for alias, key in _ALIASES.items() if alias in config}, _Config)
        activation = own.activation_function
        supported = ", ".join(_ACTIVATIONS)
        require(activation in _ACTIVATIONS, f"activation {activation!r} is not supported, only {supported}")
        head_dim, rest = divmod(own.n_embd, own.n_head)
        require(not rest, f"{own.n_head} heads do not divide the width {own.n_embd}")
        return {
            "vocabulary": own.vocab_size,
            "context": own.n_positions,
            "width": own.n_embd,
            "ffn_width": own.n_inner or 4 * own.n_embd,
            "layers": own.n_layer,
            "heads": own.n_head,
            "kv_heads": own.n_head,
            "head_dim": head_dim,
            "positions": "learned",
            "activation": ACTIVATIONS.get(activation, "gelu_tanh"),  # `adjust` brings the one that is missing here
            "gate": "none",
            "norm": "layer",
            "epsilon": own.layer_norm_epsilon,
            "attention_bias": True,
            "ffn_bias": True,
            "head": "tied" if own.tie_word_embeddings else "table",
            "query_scale": 1.0 if own.scale_attn_weights else head_dim**0.5,
        }

    def adjust(self, config: Fields, blocks: list[Fields]) -> None:
        own = validated(config, _Config)
        for index, block in enumerate(blocks):
            block["ffn"]["activation"] = _ACTIVATIONS[own.activation_function]
            if own.scale_attn_by_inverse_layer_idx:
                block["mixer"]["query_scale"] = block["mixer"].get("query_scale", 1.0) / (index + 1)

    def write(self, spec: TransformerSpec) -> Fields:
        config = super().write(spec)
        ffn = spec.blocks[0].ffn
        query_scales = {getattr(block.mixer, "query_scale", 1.0) for block in spec.blocks}
        return {
            **{key: config[key] for key in ("architectures", "model_type", "vocab_size", "tie_word_embeddings")},
            **{key: config[alias] for alias, key in _ALIASES.items()},
            "n_inner": ffn.width,
            "activation_function": "gelu" if ffn.activation == "gelu_erf" else config["hidden_act"],
            "layer_norm_epsilon": spec.norm.epsilon,
            "scale_attn_weights": attention_of(spec).query_scale == 1,
            "scale_attn_by_inverse_layer_idx": len(query_scales) > 1,
        }

    def rows(self, spec: TransformerSpec, parameter: str) -> np.ndarray | None:
        for place, part in enumerate("qkv"):
            if f".attention.{part}." in parameter:
                return np.arange(spec.width) + place * spec.width
        return None

    def is_transposed(self, parameter: str) -> bool:
        return parameter.startswith("blocks.") and parameter.endswith(".weight")
