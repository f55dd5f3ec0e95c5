"""What each of llama.cpp's architectures computes, and how it names and orders tensors."""

import re
from dataclasses import dataclass, replace

import numpy as np

from ternkit.plugin import DecoderSpec, Tensor


@dataclass(frozen=True)
class Architecture:
    name: str
    activation: str = "silu"
    sub_norms: bool = False
    head_norms: bool = False
    post_norms: bool = False
    # Llama's own graph: RoPE rotates neighbouring pairs and may have divisors, and layers may have biases.
    llama_graph: bool = False


LLAMA = Architecture("llama", llama_graph=True)
MINICPM = Architecture("minicpm", llama_graph=True)
QWEN3 = Architecture("qwen3", head_norms=True)
GEMMA3 = Architecture("gemma3", "gelu_tanh", head_norms=True, post_norms=True)
BITNET = Architecture("bitnet", sub_norms=True)
BITNET_B158 = Architecture("bitnet-b1.58", "relu2", sub_norms=True)  # in forks only
ARCHITECTURES = {
    architecture.name: architecture
    for architecture in (LLAMA, MINICPM, QWEN3, GEMMA3, BITNET, BITNET_B158, replace(BITNET_B158, name="bitnet-25"))
}

# Applied in order to a parameter's name.
_RENAMES = [
    (r"^embedding$", "token_embd.weight"),
    (r"^norm\.", "output_norm."),
    (r"^head\.", "output."),
    (r"^blocks\.", "blk."),
    (r"\.attention\.o\.", ".attention.output."),
    (r"\.norm\.", "_norm_in."),
    (r"\.attention_post_norm\.", ".post_attention_norm."),
    (r"\.ffn_post_norm\.", ".post_ffw_norm."),
    (r"\.attention[._]", ".attn_"),
    (r"\.ffn\.", ".ffn_"),
    (r"\.gain$", ".weight"),
]
_ROTATED = re.compile(r"\.attention\.[qk]\.(weight|bias)$")


def nearest_architecture(spec: DecoderSpec) -> Architecture:
    if spec.sub_norms:
        return BITNET_B158 if spec.activation == "relu2" else BITNET
    if spec.head_norms:
        return GEMMA3 if spec.post_norms else QWEN3
    return LLAMA if spec.embedding_scale == spec.branch_scale == spec.head_scale == 1 else MINICPM


def stored_name(parameter: str) -> str:
    for pattern, replacement in _RENAMES:
        parameter = re.sub(pattern, replacement, parameter)
    return parameter


def reordered(tensor: Tensor, parameter: str, architecture: Architecture, head_dim: int, to_file: bool) -> Tensor:
    """Reorders query and key rows: in Llama's graph, a head's row 2j + p is ternkit's row j + p * head_dim / 2."""
    if not (architecture.llama_graph and _ROTATED.search(parameter)):
        return tensor
    halves = (2, head_dim // 2) if to_file else (head_dim // 2, 2)
    order = np.arange(tensor.shape[0]).reshape(-1, *halves).swapaxes(1, 2).ravel()
    scales = tensor.scales
    if scales and len(scales.values) > 1:
        scales = replace(scales, values=scales.values[order])
    return Tensor(tensor.precision, tensor.shape, tensor.data[order], scales)
