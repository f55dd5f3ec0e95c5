"""Chooses a type for each tensor, and makes its bytes."""

from dataclasses import dataclass

import gguf
import numpy as np

from ternkit.plugin import Precision, Tensor, quantize, require, row_blocks
from ternkit_gguf._codecs import CODECS, FLOATS, I2_S, I2_S_PUBLISHED, I2_S_TAIL, Codec

TERNARY_TYPES = ("TQ1_0", "TQ2_0", "Q2_0", "PQ2_0", "PTQ1_0", "I2_S")
_CODECS = {codec.name: codec for codec in CODECS.values() if codec.pack}
_FLOATS = {precision.upper(): (kind, precision) for kind, precision in FLOATS.items()}
# The types that hold each precision's codes, smallest first. TQ1_0 is smaller still, but slower.
_HOLDERS = {Precision.T1_58: ["TQ2_0", "Q2_0", "Q4_0"], Precision.I4: ["Q4_0"], Precision.I5: ["Q5_0"]}
_HOLDERS |= {Precision.I6: ["Q8_0"], Precision.I8: ["Q8_0"]}
_SCALE_ERROR = 0.01  # within its range, f16 rounds by 0.0005 at most


@dataclass(frozen=True)
class Encoded:
    type: int
    data: np.ndarray
    exact: bool  # whether `data` holds the tensor's values unchanged


def natural_type(tensor: Tensor) -> str:
    """The smallest type that keeps the tensor's floats, or its codes and its grid of scales."""
    if tensor.precision.is_float:
        return tensor.precision.upper()
    if holder := next((name for name in _HOLDERS[tensor.precision] if not obstacle(tensor, name)), None):
        return holder
    assert tensor.scales
    return "F16" if tensor.precision is Precision.T1_58 and not _scale_obstacle(tensor.scales.factors()) else "F32"


def obstacle(tensor: Tensor, name: str) -> str | None:
    """Why a type cannot hold a tensor, or None. Q4_0, Q8_0 and the floats may round one that has other codes."""
    if name in _FLOATS:
        return None
    cols = tensor.shape[1]
    scales = tensor.scales
    block = 128 if name == "I2_S" else _CODECS[name].block
    if name in TERNARY_TYPES and tensor.precision is not Precision.T1_58:
        return f"it holds {tensor.precision}, not trits"
    if cols % block:
        return f"its rows of {cols} weights are no multiple of {block}"
    if not (scales and _keeps_codes(tensor, name)):
        return None
    grid = f"{scales.group} inputs" if scales.group < cols else "row"
    if name == "I2_S":
        single = scales.values.min() == scales.values.max()
        return None if single else f"it has a scale for each {grid}, and I2_S one for the tensor"
    if scales.group % block:
        return f"it has a scale for each {grid}, and {name} one for each {block}"
    return _scale_obstacle(scales.factors())


def _scale_obstacle(factors: np.ndarray) -> str | None:
    with np.errstate(over="ignore"):
        error = np.abs(factors.astype(np.float16) - factors).sum(dtype=np.float64)
    return "its scales are out of f16's range" if error > _SCALE_ERROR * np.abs(factors).sum(dtype=np.float64) else None


def _keeps_codes(tensor: Tensor, name: str) -> bool:
    return not tensor.precision.is_float and (name != "Q4_0" or tensor.precision.code_bits <= 4)


def encode(tensor: Tensor, name: str) -> Encoded:
    """The tensor's bytes in the type `name`, which must have no `obstacle`."""
    if name in _FLOATS:
        kind, precision = _FLOATS[name]
        result = quantize(tensor, precision)
        exact = precision.holds(tensor.precision) or all(
            np.array_equal(result.floats(rows), tensor.floats(rows)) for rows in row_blocks(*tensor.shape)
        )
        return Encoded(kind, result.data, exact)
    if name == "I2_S":
        assert tensor.scales
        trits = [I2_S_PUBLISHED.pack(tensor.codes(rows)).ravel() for rows in row_blocks(*tensor.shape)]
        scale = tensor.scales.factors()[0, :1].view(np.uint8)
        return Encoded(I2_S, np.concatenate([*trits, scale, np.zeros(I2_S_TAIL - len(scale), np.uint8)]), True)
    codec = _CODECS[name]
    return _repacked(tensor, codec) if _keeps_codes(tensor, name) else _rounded(tensor, codec)


def _repacked(tensor: Tensor, codec: Codec) -> Encoded:
    assert tensor.scales
    count = tensor.shape[1] // codec.block
    data = np.empty((tensor.shape[0], count * codec.size), np.uint8)
    for rows in row_blocks(*tensor.shape):
        codes = tensor.codes(rows)
        repeated = tensor.scales.factors(rows).repeat(tensor.scales.group // codec.block, axis=1)[:, :count]
        grid = np.broadcast_to(repeated, (len(codes), count))
        data[rows] = codec.encode(codes.reshape(-1, codec.block), grid.reshape(-1, 1)).reshape(len(codes), -1)
    factors = tensor.scales.factors()
    return Encoded(codec.type, data, np.array_equal(factors.astype(np.float16), factors))


def _rounded(tensor: Tensor, codec: Codec) -> Encoded:
    """Quantises as llama.cpp does."""
    data = np.empty((tensor.shape[0], tensor.shape[1] // codec.block * codec.size), np.uint8)
    for rows in row_blocks(*tensor.shape):
        with np.errstate(all="ignore"):
            data[rows] = gguf.quantize(tensor.floats(rows), gguf.GGMLQuantizationType(codec.type))
        scales = codec.decode(data[rows].reshape(-1, codec.size))[1]
        require(np.isfinite(scales).all(), f"its values overflow {codec.name}; use --to gguf:F32")
    return Encoded(codec.type, data, False)
