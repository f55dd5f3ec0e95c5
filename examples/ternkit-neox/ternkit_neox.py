"""GPT-NeoX, the architecture of the Pythia models, as a ternkit plugin. docs/plugins.md walks through it."""

from typing import Annotated, Any

import msgspec
import numpy as np

from ternkit.plugin import (
    Block,
    Builder,
    HfFamily,
    Spec,
    Transformer,
    TransformerSpec,
    hookimpl,
    ops,
    require,
    validated,
)

INTERFACE_VERSION = 3


class ParallelBlock(Block):
    """Attention and the feed-forward both read the block's input, where Llama's run one after the other."""

    def combine(self, b: Builder, x: ops.Buffer, mixed: ops.Buffer) -> ops.Buffer:
        return b.added(b.added(x, mixed), self.feed_forward(b, x))


class NeoxSpec(TransformerSpec, frozen=True, tag="gpt-neox"):
    """A transformer of parallel blocks. Files store the tag, and open only where this plugin is installed."""

    def network(self) -> Transformer:
        return Transformer(self, block=ParallelBlock)


Size = Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)]
Share = Annotated[float, msgspec.Meta(gt=0, le=1)]


class Rope(msgspec.Struct):
    rope_type: str | None = None
    type: str = "default"  # the older name of `rope_type`
    rope_theta: float | None = None
    partial_rotary_factor: Share | None = None


class Config(msgspec.Struct):
    """The keys of config.json that matter, with transformers' defaults."""

    vocab_size: Size = 50432
    max_position_embeddings: Size = 2048
    hidden_size: Size = 6144
    intermediate_size: Size = 24576
    num_hidden_layers: Size = 44
    num_attention_heads: Size = 64
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-5
    attention_bias: bool = True
    use_parallel_residual: bool = True
    tie_word_embeddings: bool = False
    rope_parameters: Rope | None = None
    # As transformers 4 wrote RoPE's settings.
    rope_scaling: Rope | None = None
    rotary_emb_base: float = 10000.0
    rotary_pct: Share = 0.25


# From transformers' names to ternkit's.
ACTIVATIONS = {"gelu": "gelu_erf", "gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


def read_config(fields: dict[str, Any]) -> Spec:
    """The spec that a config.json describes. What it cannot honour is refused, never skipped."""
    config = validated(fields, Config)
    rope = config.rope_scaling or config.rope_parameters or Rope()
    rope_type = rope.rope_type or rope.type
    require(rope_type == "default", f"RoPE type {rope_type!r} is not supported for GPT-NeoX")
    require(config.hidden_act in ACTIVATIONS, f"activation {config.hidden_act!r} is not supported for GPT-NeoX")
    heads = config.num_attention_heads
    head_dim, rest = divmod(config.hidden_size, heads)
    require(not rest, f"{heads} heads do not divide the hidden size {config.hidden_size}")

    norm = {"kind": "layer", "epsilon": config.layer_norm_eps}
    attention = {
        "type": "attention",
        "heads": heads,
        "kv_heads": heads,
        "head_dim": head_dim,
        "bias": config.attention_bias,
        "rope": {
            "columns": int(head_dim * (rope.partial_rotary_factor or config.rotary_pct)),
            "base": config.rotary_emb_base if rope.rope_theta is None else rope.rope_theta,
        },
    }
    ffn = {
        "type": "feed_forward",
        "width": config.intermediate_size,
        "activation": ACTIVATIONS[config.hidden_act],
        "gate": "none",
        "bias": True,
    }
    spec = {
        "vocabulary": config.vocab_size,
        "context": config.max_position_embeddings,
        "width": config.hidden_size,
        "layers": config.num_hidden_layers,
        "blocks": [{"mixer": attention, "ffn": ffn, "mixer_norm": norm, "ffn_norm": norm}],
        "norm": norm,
        "head": "tied" if config.tie_word_embeddings else "table",
    }
    # Without the parallel residual, it is a transformer that the core has already.
    return validated(spec, NeoxSpec if config.use_parallel_residual else TransformerSpec)


# From ternkit's name for a parameter to the checkpoint's.
RENAMES = [
    (r"^embedding$", "gpt_neox.embed_in.weight"),
    (r"^blocks\.", "gpt_neox.layers."),
    (r"\.attention_norm\.", ".input_layernorm."),
    (r"\.attention\.[qkv]\.", ".attention.query_key_value."),
    (r"\.attention\.o\.", ".attention.dense."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"\.ffn\.up\.", ".mlp.dense_h_to_4h."),
    (r"\.ffn\.down\.", ".mlp.dense_4h_to_h."),
    (r"^norm\.", "gpt_neox.final_layer_norm."),
    (r"^head\.", "embed_out."),
    (r"\.gain$", ".weight"),
    (r"\.shift$", ".bias"),
]


def fused_rows(spec: TransformerSpec, name: str) -> np.ndarray | None:
    """The rows of `query_key_value` that belong to a parameter. Each head has its query, its key, then its value."""
    for place, part in enumerate("qkv"):
        if f".attention.{part}." in name:
            attention = spec.blocks[0].mixer
            return np.arange(3 * spec.width).reshape(attention.heads, 3, attention.head_dim)[:, place].ravel()
    return None


@hookimpl
def ternkit_architectures() -> list[type[Spec]]:
    return [NeoxSpec]


@hookimpl
def ternkit_hf_families() -> list[HfFamily]:
    family = HfFamily(
        architecture="GPTNeoXForCausalLM",
        model_type="gpt_neox",
        read=read_config,
        renames=RENAMES,
        rows=fused_rows,
        unused=r"\.attention\.(bias|masked_bias|rotary_emb\.inv_freq)$",  # older checkpoints store the causal mask
    )
    return [family]
