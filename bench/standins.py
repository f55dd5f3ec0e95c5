"""Writes a GGUF file with random trits, in the shape of a published model, to measure speed and memory on.

    python bench/standins.py bonsai-2b bonsai-2b-q2.gguf --type Q2_0

`bonsai-2b` and `bonsai-27b` have the shapes and the rotation of Ternary-Bonsai-2. llama.cpp reads their Q2_0, and
PrismML's fork their PQ2_0; both types hold the same weights. `maple` is TQ2_0, with the Q4_K embedding and Q6_K head
that llama-quantize gives such a file. The tokenizer has a token for each byte, and fillers for the rest.
"""

import argparse
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

# Each type's number, and the weights and bytes of its block.
TYPES = {
    "F32": (0, 1, 4),
    "Q4_K": (12, 256, 144),
    "Q6_K": (14, 256, 210),
    "TQ2_0": (35, 256, 66),
    "Q2_0": (42, 64, 18),
    "PQ2_0": (142, 128, 34),
}
TRIT_BYTES = (np.array([*itertools.product(range(3), repeat=4)]) @ [1, 4, 16, 64]).astype(np.uint8)
CHUNK = 1 << 22  # weights that are made at a time


@dataclass(frozen=True)
class Weights:
    """A tensor of random values with this mean and about this standard deviation."""

    shape: tuple[int, ...]  # rows first
    type: str = "F32"
    deviation: float = 0.0
    mean: float = 0.0

    @property
    def nbytes(self) -> int:
        _, block, size = TYPES[self.type]
        return math.prod(self.shape) // block * size


Model = tuple[dict[str, Any], dict[str, Weights]]  # keys and tensors


def matrix(kind: str, *shape: int, gain: float = 1.0) -> Weights:
    """A matrix whose outputs are `gain` times as large as its inputs."""
    return Weights(shape, kind, gain / math.sqrt(shape[-1]))


def norm(width: int) -> Weights:
    return Weights((width,), deviation=0.05, mean=1.0)


def attention(kind: str, width: int, heads: int, kv_heads: int, head_dim: int, gain: float) -> dict[str, Weights]:
    return {
        "attn_q.weight": matrix(kind, heads * head_dim, width),
        "attn_k.weight": matrix(kind, kv_heads * head_dim, width),
        "attn_v.weight": matrix(kind, kv_heads * head_dim, width),
        "attn_q_norm.weight": norm(head_dim),
        "attn_k_norm.weight": norm(head_dim),
        "attn_output.weight": matrix(kind, width, heads * head_dim, gain=gain),
    }


def bonsai(
    kind: str, layers: int, width: int, ffn: int, heads: int, kv_heads: int, value_heads: int, tied: bool, block: int
) -> Model:
    vocabulary = 248_320
    values = value_heads * 128
    channels = 2 * 16 * 128 + values
    gain = (2 * layers) ** -0.5  # of each branch, so that the residual stream stays near 1
    gated = attention(kind, width, heads, kv_heads, 256, gain) | {"attn_q.weight": matrix(kind, 2 * heads * 256, width)}
    delta = {
        "attn_qkv.weight": matrix(kind, channels, width),
        "attn_gate.weight": matrix(kind, values, width),
        "ssm_alpha.weight": matrix("F32", value_heads, width),
        "ssm_beta.weight": matrix("F32", value_heads, width),
        "ssm_conv1d.weight": matrix("F32", channels, 4),
        "ssm_a": Weights((value_heads,), deviation=0.02, mean=-0.2),
        "ssm_dt.bias": Weights((value_heads,), deviation=1.0, mean=-1.0),
        "ssm_norm.weight": norm(128),
        "ssm_out.weight": matrix(kind, width, values, gain=gain),
    }
    common = {
        "attn_norm.weight": norm(width),
        "post_attention_norm.weight": norm(width),
        "ffn_gate.weight": matrix(kind, ffn, width),
        "ffn_up.weight": matrix(kind, ffn, width),
        "ffn_down.weight": matrix(kind, width, ffn, gain=gain),
    }
    tensors = {"token_embd.weight": matrix(kind, vocabulary, width), "output_norm.weight": norm(width)}
    if not tied:
        tensors["output.weight"] = matrix(kind, vocabulary, width)
    for layer in range(layers):
        mixer = gated if layer % 4 == 3 else delta
        tensors |= {f"blk.{layer}.{name}": weights for name, weights in (mixer | common).items()}

    sizes = {
        "block_count": layers,
        "context_length": 262_144,
        "embedding_length": width,
        "feed_forward_length": ffn,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": 256,
        "attention.value_length": 256,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": 4,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": values,
    }
    widths = sorted({width, ffn, values, heads * 256})
    rotation = {
        "version": 2 if tied else 1,
        "tied_output": tied,
        "block_size": block,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "sign_widths": widths,
        "sign_values": np.random.default_rng(1).choice([-1, 1], sum(widths)).tolist(),
        "weight_names": [name for name in tensors if tensors[name].type == kind and name != "token_embd.weight"],
        "inverse_weight_names": ["token_embd.weight"],
        "gdn_v_grouped": True,
    }
    keys = {"general.architecture": "qwen35"} | under("qwen35", sizes) | under("prism.hadamard", rotation)
    return keys | tokenizer(vocabulary), tensors


def maple(kind: str) -> Model:
    vocabulary = 151_936
    layers = 24
    width = 2048
    gain = (2 * layers) ** -0.5  # each token's own embedding stays in the residual stream, so the routes vary
    block = attention(kind, width, 16, 4, 128, gain) | {
        "attn_norm.weight": norm(width),
        "ffn_norm.weight": norm(width),
        "ffn_gate_inp.weight": matrix("F32", 256, width),
        "ffn_gate_exps.weight": matrix(kind, 256, 512, width),
        "ffn_up_exps.weight": matrix(kind, 256, 512, width),
        "ffn_down_exps.weight": matrix(kind, 256, width, 512, gain=gain),
    }
    tensors = {
        "token_embd.weight": Weights((vocabulary, width), "Q4_K", 1.0),
        "output_norm.weight": norm(width),
        "output.weight": matrix("Q6_K", vocabulary, width),
    }
    tensors |= {f"blk.{layer}.{name}": weights for layer in range(layers) for name, weights in block.items()}
    sizes = {
        "block_count": layers,
        "context_length": 131_072,
        "embedding_length": width,
        "attention.head_count": 16,
        "attention.head_count_kv": 4,
        "attention.key_length": 128,
        "attention.value_length": 128,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.sliding_window": 512,
        "attention.sliding_window_pattern": [layer % 4 < 3 for layer in range(layers)],
        "rope.freq_base": 1e4,
        "rope.dimension_count": 64,
        "expert_count": 256,
        "expert_used_count": 8,
        "expert_feed_forward_length": 512,
        "swiglu_clamp_exp": [7.0] * layers,
    }
    return {"general.architecture": "maple"} | under("maple", sizes) | tokenizer(vocabulary), tensors


def under(prefix: str, keys: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}.{key}": value for key, value in keys.items()}


def tokenizer(vocabulary: int) -> dict[str, Any]:
    tokens = [*sorted(ByteLevel.alphabet()), "ĠĠ", "<|endoftext|>"]
    kinds = [gguf.TokenType.NORMAL] * vocabulary
    kinds[len(tokens) - 1] = gguf.TokenType.CONTROL
    keys = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": tokens + [f"Ġt{index}" for index in range(len(tokens), vocabulary)],
        "token_type": kinds,
        "merges": ["Ġ Ġ"],
        "bos_token_id": len(tokens) - 1,
        "eos_token_id": len(tokens) - 1,
        "add_bos_token": False,
    }
    return under("tokenizer.ggml", keys)


def chunks(weights: Weights, random: np.random.Generator, trits: np.ndarray) -> Iterator[np.ndarray]:
    """The tensor's bytes, some rows at a time. Its trits are runs from random places in `trits`."""
    cols = weights.shape[-1]
    all_rows = math.prod(weights.shape[:-1])
    _, block, size = TYPES[weights.type]

    def scales(count: int, spread: float) -> np.ndarray:
        """The bytes (count, 2) of f16 scales for codes whose standard deviation is `spread`."""
        return (random.uniform(0.8, 1.2, (count, 1)) * weights.deviation / spread).astype(np.float16).view(np.uint8)

    for first in range(0, all_rows, CHUNK // cols):
        rows = min(CHUNK // cols, all_rows - first)
        count = rows * cols // block
        if weights.type == "F32":
            yield random.normal(weights.mean, weights.deviation, (rows, cols)).astype(np.float32)
        elif weights.type == "Q4_K":
            # A weight is scale * code - offset. All sub-blocks multiply both by 63.
            scale = scales(count, 63 * 4.6)
            offset = (scale.view(np.float16) * 7.5).view(np.uint8)
            codes = random.integers(256, size=(count, 128), dtype=np.uint8)
            yield np.hstack([scale, offset, np.full((count, 12), 255, np.uint8), codes])
        elif weights.type == "Q6_K":
            codes = random.integers(256, size=(count, 192), dtype=np.uint8)
            multipliers = random.integers(12, 21, (count, 16), np.uint8)
            yield np.hstack([codes, multipliers, scales(count, 16 * 18.5)])
        else:
            start = random.integers(len(trits) - CHUNK // 4)
            codes = trits[start : start + rows * cols // 4].reshape(count, size - 2)
            group = cols if weights.type == "TQ2_0" else 128  # Maple has a scale for each row
            scale = scales(rows * cols // group, math.sqrt(2 / 3)).repeat(group // block, axis=0)
            yield np.hstack([codes, scale] if weights.type == "TQ2_0" else [scale, codes])


def write(path: Path, keys: dict[str, Any], tensors: dict[str, Weights]) -> None:
    writer = gguf.GGUFWriter(path, keys["general.architecture"])
    for key, value in keys.items():
        if key != "general.architecture":
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, weights in tensors.items():
        number: Any = TYPES[weights.type][0]  # the library has no name for Q2_0 and PQ2_0
        writer.add_tensor_info(name, weights.shape, np.dtype(np.int8), weights.nbytes, number)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    random = np.random.default_rng(0)
    trits = random.choice(TRIT_BYTES, 4 * CHUNK)
    with path.open("ab") as stream:
        for weights in tensors.values():
            stream.write(bytes(-stream.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            stream.writelines(chunk.data for chunk in chunks(weights, random, trits))


# Each model's types, the default first, and its keys and tensors in one of them.
MODELS: dict[str, tuple[tuple[str, ...], Callable[[str], Model]]] = {
    "bonsai-2b": (("Q2_0", "PQ2_0"), lambda kind: bonsai(kind, 24, 2048, 6144, 8, 2, 16, tied=True, block=512)),
    "bonsai-27b": (("Q2_0", "PQ2_0"), lambda kind: bonsai(kind, 64, 5120, 17408, 24, 4, 48, tied=False, block=1024)),
    "maple": (("TQ2_0",), maple),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("output", type=Path)
    parser.add_argument("--type", help="Q2_0 (the default) or PQ2_0 for a Bonsai; TQ2_0 for Maple")
    options = parser.parse_args()
    kinds, contents = MODELS[options.model]
    if options.type not in (None, *kinds):
        parser.error(f"{options.model} is written as {' or '.join(kinds)}, not {options.type}")
    write(options.output, *contents(options.type or kinds[0]))
    print(f"Wrote {options.output}: {options.output.stat().st_size / 1e9:.2f} GB, with random weights.")


if __name__ == "__main__":
    main()
