"""What each of llama.cpp's architectures computes."""

from dataclasses import dataclass, replace
from typing import Literal

from ternkit.plugin import AttentionSpec, TransformerSpec


@dataclass(frozen=True)
class Architecture:
    name: str
    activation: str = "silu"
    sub_norms: bool = False
    head_norms: bool = False
    post_norms: bool = False
    biases: Literal["none", "qkv", "all"] = "none"  # the projections that may have one
    paired_rope: bool = False  # RoPE turns neighbouring columns together, and not a head's two halves
    rope_factors: bool = False  # tensors may hold a divisor for each of RoPE's frequencies
    partial_rope: bool = False  # RoPE may leave some of a head's columns alone
    windows: bool = False  # llama.cpp applies the key attention.sliding_window
    experts: bool = False
    rotation: bool = False  # llama.cpp takes the keys prism.hadamard.*
    full_heads: bool = False  # the heads must add up to the model's width
    fused_qkv: bool = False  # its files have the query, key and value projections in one tensor


LLAMA = Architecture("llama", biases="all", paired_rope=True, rope_factors=True, rotation=True)
MINICPM = Architecture("minicpm", biases="all", paired_rope=True, rope_factors=True)
SMOLLM3 = Architecture("smollm3", paired_rope=True)
QWEN2 = Architecture("qwen2", biases="qkv", full_heads=True)
QWEN3 = Architecture("qwen3", head_norms=True, rotation=True)
QWEN3MOE = Architecture("qwen3moe", head_norms=True, experts=True, rotation=True)
QWEN35 = Architecture("qwen35", head_norms=True, partial_rope=True, rotation=True)
MAPLE = Architecture("maple", head_norms=True, partial_rope=True, windows=True, experts=True)
PHI3 = Architecture("phi3", rope_factors=True, partial_rope=True, full_heads=True, fused_qkv=True)
GEMMA3 = Architecture("gemma3", "gelu_tanh", head_norms=True, post_norms=True, windows=True)
GPT2 = Architecture("gpt2", "gelu_tanh", biases="all", full_heads=True, fused_qkv=True)
BITNET = Architecture("bitnet", sub_norms=True, full_heads=True)
BITNET_B158 = replace(BITNET, name="bitnet-b1.58", activation="relu2")  # in forks only
ARCHITECTURES = {
    architecture.name: architecture
    for architecture in (
        *(LLAMA, MINICPM, SMOLLM3, QWEN2, QWEN3, QWEN3MOE, QWEN35, MAPLE, PHI3, GEMMA3, GPT2),
        *(BITNET, BITNET_B158, replace(BITNET_B158, name="bitnet-25")),
    )
}


def attentions_of(spec: TransformerSpec) -> dict[int, AttentionSpec]:
    """The attention of each layer that has one, by the layer's number."""
    mixers = (block.mixer for block in spec.each_block())
    return {layer: mixer for layer, mixer in enumerate(mixers) if isinstance(mixer, AttentionSpec)}


def nearest_architecture(spec: TransformerSpec) -> Architecture:
    """The architecture that computes the model, if any does. The caller checks that."""
    block = spec.blocks[0]
    attentions = list(attentions_of(spec).values())
    if len(attentions) < spec.layers or attentions[0].gated:
        return QWEN35
    attention = attentions[0]
    skips_rope = not all(each.rope for each in attentions)
    if block.ffn.experts:
        return MAPLE if block.ffn.limit or skips_rope else QWEN3MOE
    if spec.norm.kind == "layer":
        return GPT2
    if attention.sub_norm:
        return BITNET_B158 if block.ffn.activation == "relu2" else BITNET
    if attention.head_norm_epsilon:
        return GEMMA3 if block.post_norm else QWEN3
    if not spec.embedding_scale == block.branch_scale == spec.head_scale == 1:
        return MINICPM
    if attention.rope and attention.rope.columns < attention.head_dim:
        return PHI3
    if attention.rope and skips_rope:
        return SMOLLM3
    # Llama's graph takes Qwen2's biases too, and has what Qwen2's lacks.
    fits_qwen2 = attention.heads * attention.head_dim == spec.width and not spec.rotation
    return QWEN2 if attention.bias == "qkv" and fits_qwen2 else LLAMA
