"""Reads stored tensors without changing a value."""

import math
import os
from collections.abc import Mapping

import gguf
import numpy as np

from ternkit.plugin import Precision, Scales, Tensor, TernkitError, about, require, row_blocks
from ternkit_gguf import _codecs
from ternkit_gguf._codecs import FLOATS, I2_S, I2_S_TAIL, Q2_0, Q2_0_G128, Codec
from ternkit_gguf._container import Entry

MAX_VECTOR = 1 << 17  # values, as many as the widest layer has
_SAMPLE = 8  # rows that are tried first, since they rule out most grids of scales
_BAD_SCALE = "a scale is NaN or infinity"
_LAYOUT_VARIABLE = "TERNKIT_I2_S_LAYOUT"
_LIBRARY_TYPES = {kind.value: kind for kind in gguf.GGMLQuantizationType}


class Tensors:
    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self.entries = entries
        self._codecs = _codecs.CODECS | {Q2_0.type: _q2_0_layout(entries)}
        for name, entry in entries.items():
            with about(f"tensor {name}"):
                size = self._size(entry)
            fault = "truncated: it ends inside" if entry.is_last else "damaged: another tensor overlaps"
            require(size <= entry.room, f"{fault} tensor {name}; download it again")

    def type_name(self, name: str) -> str:
        kind = self.entries[name].type
        return "I2_S" if kind == I2_S else (self._codecs.get(kind) or _LIBRARY_TYPES[kind]).name

    def _size(self, entry: Entry) -> int:
        count = math.prod(entry.shape)
        if entry.type == I2_S:
            require(count % 128 == 0, f"I2_S cannot hold {count} weights, only multiples of 128")
            return count // 4 + I2_S_TAIL
        codec = self._codecs.get(entry.type)
        require(codec or entry.type in _LIBRARY_TYPES, f"its type {entry.type} is unknown")
        block, size = (codec.block, codec.size) if codec else gguf.GGML_QUANT_SIZES[_LIBRARY_TYPES[entry.type]]
        cols = entry.shape[-1]
        require(cols % block == 0, f"damaged: its rows of {cols} are no whole blocks of {block}")
        return count // cols * (codec.row_size(cols) if codec else cols // block * size)

    def read(self, name: str, limit: int | None = None) -> Tensor:
        """Reads a tensor. With `limit`, it may read only that many rows."""
        entry = self.entries[name]
        rows = math.prod(entry.shape[:-1])
        cols = entry.shape[-1]
        with about(f"tensor {name}"):
            if entry.type == I2_S:
                return _from_i2_s(entry, rows, cols)
            stride = self._size(entry) // rows
            rows = min(rows, limit or rows)
            data = entry.read(rows * stride).reshape(rows, stride)
            codec = self._codecs.get(entry.type)
            return _from_blocks(codec.in_rows(data), codec, cols) if codec else _from_floats(data, entry.type, cols)

    def vector(self, name: str) -> np.ndarray:
        """Floats (n,), of the stored type if that is a float."""
        *rows, length = self.entries[name].shape
        require(rows == [1] and length <= MAX_VECTOR, f"tensor {name} is no vector of up to {MAX_VECTOR:,} values")
        tensor = self.read(name)
        return (tensor.floats() if tensor.scales else tensor.data)[0]


def _q2_0_layout(entries: Mapping[str, Entry]) -> Codec:
    """Whether Q2_0 has blocks of 64 or 128 here, as a codec. Only the distances between tensors tell."""

    def fits(entry: Entry, codec: Codec) -> bool:
        size = math.prod(entry.shape) // codec.block * codec.size
        return entry.shape[-1] % codec.block == 0 and size <= entry.room < size + entry.alignment

    candidates = [entry for entry in entries.values() if entry.type == Q2_0.type]
    # The last tensor's room depends on where the file ends, so a truncated file could pass for the smaller layout.
    witnesses = [entry for entry in candidates if not entry.is_last] or candidates
    for codec in (Q2_0, Q2_0_G128):
        if all(fits(entry, codec) for entry in witnesses):
            return codec
    raise TernkitError("truncated or damaged: its Q2_0 tensors fit neither blocks of 64 nor blocks of 128")


def _from_floats(data: np.ndarray, kind: int, cols: int) -> Tensor:
    """Reads a float type. Types with offsets or code books have no equal in ternkit, and become f32."""
    if kind in FLOATS:
        values = data.view(FLOATS[kind].dtype)
    else:
        values = np.empty((len(data), cols), np.float32)
        try:
            for rows in row_blocks(len(data), cols):
                with np.errstate(all="ignore"):
                    values[rows] = gguf.dequantize(data[rows], _LIBRARY_TYPES[kind])
        except NotImplementedError:
            raise TernkitError(f"its type {_LIBRARY_TYPES[kind].name} is not supported") from None
    tensor = Tensor.from_floats(values)
    tensor.check_finite()
    return tensor


def _from_i2_s(entry: Entry, rows: int, cols: int) -> Tensor:
    layouts = _codecs.i2_s_layouts(cols)
    chosen = os.environ.get(_LAYOUT_VARIABLE, "").lower() or "x86"
    require(chosen in layouts, f"{_LAYOUT_VARIABLE} is {chosen!r}; choose from {', '.join(layouts)}")
    size = rows * cols // 4
    require(size % layouts[chosen].run == 0, f"its {rows} rows cannot be in the layout {chosen!r}")
    data = entry.read(size + 4)
    trits = layouts[chosen].unpack(data[None, :size]).reshape(rows, cols)
    scale = data[size:].view(np.float32)
    require(trits.max() <= 1, "it holds the code 3, which is no trit")
    require(np.isfinite(scale).all(), f"its scale is {scale.item()}")
    return Tensor.from_codes(Precision.T1_58, trits, Scales(scale.reshape(1, 1).copy(), cols))


def _from_blocks(data: np.ndarray, codec: Codec, cols: int) -> Tensor:
    """Decodes blocks to the narrowest precision that holds their codes: trits stay trits in any type."""
    if ternary := _packed(data, codec, cols, Precision.T1_58):
        return ternary
    require(codec.precision is not Precision.T1_58, "it holds the code 3, which is no trit")
    if packed := _packed(data, codec, cols, codec.precision):
        return packed
    codes, scales = codec.decode_rows(data)  # with the code -128, which no quantiser writes
    require(np.isfinite(scales).all(), _BAD_SCALE)
    return Tensor.from_floats(codes * scales.astype(np.float32).repeat(cols // scales.shape[1], axis=1))


def _packed(data: np.ndarray, codec: Codec, cols: int, precision: Precision) -> Tensor | None:
    """Repacks a few rows at a time, so that the codes are never all unpacked. None if one is out of range."""
    lowest, highest = precision.code_range
    ternary = precision is Precision.T1_58
    packed = grid = np.empty((0, 0))
    for rows in row_blocks(len(data), cols):
        codes, scales = codec.decode_rows(data[rows])
        if codes.min() < lowest or codes.max() > highest:
            return None
        group = cols // scales.shape[1]
        if ternary:
            scales = _without_signs(codes, scales)
        part = Tensor.from_codes(precision, codes, Scales(scales, group))
        if not rows.start:
            packed = np.empty((len(data), part.data.shape[1]), np.uint8)
            grid = np.empty((len(data), scales.shape[1]), scales.dtype)
        packed[rows] = part.data
        grid[rows] = scales
    require(np.isfinite(grid).all(), _BAD_SCALE)
    grid = _coarsest(grid) if ternary else grid
    return Tensor(precision, (len(data), cols), packed, Scales(grid, cols // grid.shape[1]))


def _without_signs(trits: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Moves the scales' signs into `trits`, and returns their magnitudes: 0 for a group whose trits are all 0."""
    groups = trits.reshape(*scales.shape, -1)
    bits = scales.view(f"i{scales.itemsize}")  # these have the scales' signs, and compare faster than f16
    if bits.min() <= 0:
        groups *= (scales > 0).view(np.int8)[..., None] - (scales < 0).view(np.int8)[..., None]
    eights = groups.view(np.uint64)
    if eights[..., 0].all():  # nearly always, no group starts with eight zeros
        return np.abs(scales)
    with np.errstate(invalid="ignore"):  # a scale that is not finite stays so
        return np.abs(scales) * eights.any(axis=2)


def _coarsest(magnitudes: np.ndarray) -> np.ndarray:
    """The coarsest grid of scales: blocks repeat the scale of a wider group, a row or the tensor. 0 agrees with any."""
    grid = magnitudes.view(f"u{magnitudes.itemsize}")  # magnitudes order as their bits do
    count = grid.shape[1]

    def merged(cells: np.ndarray, axis: int) -> np.ndarray | None:
        """The one magnitude along `axis`, or None if there are two."""
        peaks = cells.max(axis=axis, keepdims=True)
        return peaks if ((cells == peaks) | (cells == 0)).all() else None

    for width in (width for width in range(count, 1, -1) if count % width == 0):
        cells = grid.reshape(len(grid), -1, width)
        if merged(cells[:_SAMPLE], 2) is not None and (peaks := merged(cells, 2)) is not None:
            grid = peaks[..., 0]
            break
    if merged(grid[:_SAMPLE], 0) is not None and (shared := merged(grid, 0)) is not None:
        grid = shared
    return np.ascontiguousarray(grid).view(magnitudes.dtype)
