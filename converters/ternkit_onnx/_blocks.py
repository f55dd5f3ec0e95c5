"""Integer weights as MatMulNBits holds them.

Codes are uint8 (rows, blocks, bytes): consecutive inputs from the low bits up, each plus half its range.
Scales are f32 (rows, blocks).
"""

import math

import numpy as np

from ternkit.plugin import Precision, Scales, Tensor, require, row_blocks

# The range of block lengths for which onnxruntime has fast 2-bit kernels.
_SHORTEST = 32
_LONGEST = 128


def code_table(bits: int) -> np.ndarray:
    """int8 (256, codes a byte): what each byte stands for."""
    return ((np.arange(256)[:, None] >> np.arange(0, 8, bits)) % 2**bits - 2 ** (bits - 1)).astype(np.int8)


def to_blocks(tensor: Tensor) -> tuple[np.ndarray, np.ndarray]:
    assert tensor.scales
    rows, cols = tensor.shape
    group = tensor.scales.group
    bits = tensor.precision.code_bits
    whole = min(max(1 << (cols - 1).bit_length(), _SHORTEST), _LONGEST)
    block = math.gcd(group, _LONGEST) if group < cols else whole
    blocks = -(-cols // block)
    per_byte = 8 // bits
    packed = np.zeros((rows, blocks * block // per_byte), np.uint8)
    for run in row_blocks(rows, cols):
        digits = np.pad(tensor.codes(run), ((0, 0), (0, -cols % block))).view(np.uint8) + np.uint8(1 << bits - 1)
        for place in range(per_byte):
            packed[run] |= digits[:, place::per_byte] << bits * place
    scales = tensor.scales.factors()[:, np.arange(blocks) * block // group]
    return packed.reshape(rows, blocks, -1), np.ascontiguousarray(np.broadcast_to(scales, (rows, blocks)))


def unpack(packed: np.ndarray, bits: int) -> np.ndarray:
    """The codes as int8 (rows, padded inputs)."""
    return code_table(bits).take(packed, axis=0).reshape(len(packed), -1)


def from_blocks(packed: np.ndarray, scales: np.ndarray, precision: Precision, cols: int) -> Tensor:
    """The inverse of `to_blocks`, with scales on the coarsest grid that holds them."""
    require(packed.dtype == np.uint8 and packed.ndim == 3, "it must hold blocks of bytes")
    require(scales.shape == packed.shape[:2], "its scales do not match its shape")
    require(scales.dtype == np.float32 and np.isfinite(scales).all(), "its scales must be finite f32")
    rows, blocks = scales.shape
    bits = precision.code_bits
    lowest, highest = precision.code_range
    block = packed.shape[2] * 8 // bits
    require(block and -(-cols // block) == blocks, f"its blocks do not hold {cols} inputs")
    codes = np.empty((rows, cols), np.int8)
    for run in row_blocks(rows, cols):
        codes[run] = unpack(packed[run], bits)[:, :cols]
    require(lowest <= codes.min() and codes.max() <= highest, f"it holds a code that {precision} lacks")
    changes = np.flatnonzero((scales[:, 1:] != scales[:, :-1]).any(axis=0)) + 1
    step = math.gcd(*changes.tolist()) or blocks
    grid = scales[: 1 if (scales == scales[0]).all() else rows, ::step]
    return Tensor.from_codes(precision, codes, Scales(np.ascontiguousarray(grid), min(step * block, cols)))
