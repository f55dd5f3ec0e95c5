"""transformers' two ternary forms, packed and latent, as tensors with one scale."""

import numpy as np

from ternkit.plugin import Precision, Scales, Tensor, require

_SMALLEST_SCALE = np.float32(1e-5)  # BitNet's floor
_BLOCK_ROWS = 64


def single_scale(scale: np.ndarray) -> float:
    require(scale.size == 1, f"it has {scale.size} scales, not one")
    Precision.of(scale)  # refuses any other type
    require(np.isfinite(scale).all(), f"its scale is {scale.item()}")
    return scale.item()


def from_packed(packed: np.ndarray, scale: np.ndarray, rows: int, divide: bool) -> Tensor:
    """Unpacks (ceil(rows / 4), cols) bytes: bits 2i and 2i + 1 hold trit + 1 of a row in the ith quarter."""
    require(packed.dtype == np.uint8, f"the config says that it is packed, but it holds {packed.dtype}, not uint8")
    require(single_scale(scale) or not divide, f"its scale is {scale.item()}")
    require(not (packed & packed >> 1 & 0x55).any(), "it holds the code 3, which is no trit")
    trits = np.concatenate([packed >> shift & 3 for shift in range(0, 8, 2)])[:rows].view(np.int8)
    trits -= 1
    return Tensor.from_codes(Precision.T1_58, trits, Scales(scale.reshape(1, 1), packed.shape[1], divide))


def to_packed(tensor: Tensor) -> tuple[np.ndarray, np.ndarray, bool]:
    """The inverse of `from_packed`: the bytes, the scale, and whether it divides."""
    rows, cols = tensor.shape
    scales = tensor.scales
    require(tensor.precision is Precision.T1_58, f"it is {tensor.precision}, but hf-packed needs t1_58; use --to hf")
    require(rows % 4 == 0, f"it has {rows} rows, but hf-packed needs a multiple of 4; use --to hf")
    assert scales
    # A row or group of zeros may have any scale, and often has 0.
    magnitudes = scales.values[scales.values != 0]
    codes = tensor.codes()
    scale = magnitudes[:1] if magnitudes.size else np.zeros(1, magnitudes.dtype)
    unit = "row" if scales.group == cols else f"{scales.group} inputs"
    require((magnitudes == scale).all(), f"it has a scale per {unit}, but hf-packed holds one per tensor; use --to hf")
    if 0 < magnitudes.size < scales.values.size:
        codes = codes * (scales.spread(slice(None), cols) != 0)
    first, second, third, fourth = np.split((codes + 1).view(np.uint8), 4)
    return first | second << 2 | third << 4 | fourth << 6, scale, scales.divide


def from_latent(latent: np.ndarray) -> Tensor:
    """Latents, for training, with one absmean scale, computed in the f32 steps of BitNet's own quantiser."""
    Tensor.from_floats(latent).check_finite()
    values = latent.astype(np.float32)
    blocks = np.split(values, range(_BLOCK_ROWS, len(values), _BLOCK_ROWS))
    total = sum(np.abs(block).sum(dtype=np.float64) for block in blocks)
    inverse = 1 / np.maximum(np.float32(total / latent.size), _SMALLEST_SCALE)
    scale = 1 / inverse
    half = scale / 2
    for block in blocks:
        # BitNet rounds a product where ternkit compares with half the scale. They may differ in the last bit.
        magnitudes = np.abs(block)
        disputed = (magnitudes * inverse > 0.5) != (magnitudes > half)
        nudged = np.where(magnitudes[disputed] > half, half, np.nextafter(half, scale))
        block[disputed] = np.sign(block[disputed]) * nudged
    return Tensor(Precision.F32, values.shape, values, Scales(np.full((1, 1), scale, np.float32), values.shape[1]))
