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
        if codec := self._codecs.get(entry.type):
            block = codec.block
            size = codec.size
        else:
            require(entry.type in _LIBRARY_TYPES, f"its type {entry.type} is unknown")
            block, size = gguf.GGML_QUANT_SIZES[_LIBRARY_TYPES[entry.type]]
        require(entry.shape[-1] % block == 0, f"damaged: its rows of {entry.shape[-1]} are no whole blocks of {block}")
        return count // block * size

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
            return _from_blocks(data, codec, cols) if codec else _from_floats(data, entry.type, cols)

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
    codes = np.empty((len(data), cols), np.int8)
    grids = []
    for rows in row_blocks(*codes.shape):
        values, scales = codec.decode(data[rows].reshape(-1, codec.size))
        codes[rows] = values.reshape(-1, cols)
        grids.append(scales.reshape(-1, cols // codec.group))
    grid = np.concatenate(grids)
    require(np.isfinite(grid).all(), "a scale is NaN or infinity")
    lowest = codes.min()
    lowest_trit, highest_trit = Precision.T1_58.code_range
    if lowest_trit <= lowest and codes.max() <= highest_trit:
        return _ternary(codes, grid)
    require(codec.precision is not Precision.T1_58, "it holds the code 3, which is no trit")
    if lowest < Precision.I8.code_range[0]:  # -128, which no quantiser writes
        return Tensor.from_floats(codes * grid.astype(np.float32).repeat(codec.group, axis=1))
    return Tensor.from_codes(codec.precision, codes, Scales(grid, codec.group))


def _ternary(trits: np.ndarray, grid: np.ndarray) -> Tensor:
    """Trits on the coarsest grid of scales: blocks repeat the scale of a wider group, a row or the tensor."""
    rows, cols = trits.shape
    count = grid.shape[1]
    blocks = trits.reshape(rows, count, -1)
    if not (grid > 0).all():
        blocks *= np.sign(grid).astype(np.int8)[..., None]
    magnitudes = np.where(blocks.any(axis=2), np.abs(grid), 0).astype(np.float32)  # zeros agree with any scale

    def merged(cells: np.ndarray) -> np.ndarray | None:
        """The one magnitude along the last axis, or None if there are two."""
        peaks = cells.max(axis=-1)
        return peaks if ((cells == peaks[..., None]) | (cells == 0)).all() else None

    grids = (merged(magnitudes.reshape(rows, -1, width)) for width in range(count, 0, -1) if count % width == 0)
    peaks = next(found for found in grids if found is not None)
    if (shared := merged(peaks.T)) is not None:
        peaks = shared[None]
    return Tensor.from_codes(Precision.T1_58, trits, Scales(peaks.astype(grid.dtype), cols // peaks.shape[1]))
