"""Tensors in the forms that the kernels read. tk.h describes the layouts."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ternkit.plugin import Precision, Scales, Tensor, require
from ternkit_cpu._engine import Engine
from ternkit_cpu._memory import allocate
from ternkit_cpu._native import FORMATS, PANEL, address, ffi, lib, round_up


@dataclass(frozen=True)
class Held:
    """A C struct, with all that it points to."""

    pointer: Any
    owners: tuple[object, ...]


def stored_matrix(tensor: Tensor) -> Held:
    """A `tk_matrix` on the tensor's own memory."""
    matrix = ffi.new("tk_matrix *")
    matrix.format = FORMATS[tensor.precision]
    matrix.rows, matrix.cols = tensor.shape
    matrix.data = address(tensor.data)
    matrix.row_bytes = tensor.data.nbytes // tensor.shape[0]
    matrix.fd = tensor.file.descriptor if tensor.file else -1
    matrix.offset = tensor.offset
    if scales := tensor.scales:
        matrix.scales = address(scales.values)
        matrix.scale_format = FORMATS[Precision.of(scales.values)]
        matrix.scale_rows = len(scales.values)
        matrix.group = scales.group
        matrix.divide = scales.divide
        matrix.code_format = FORMATS[tensor.effective]
    return Held(matrix, (tensor,))


def _scale_precision(scales: Scales) -> Precision:
    """The precision of the scales in panels. These are multipliers, and a rounded reciprocal would lose bits."""
    return Precision.F32 if scales.divide else Precision.of(scales.values)


def _sizes(tensor: Tensor) -> tuple[int, int]:
    """Bytes of a tensor's lines and of its scales."""
    assert tensor.scales
    rows, depth = (round_up(size, PANEL) for size in tensor.shape)
    scale_bytes = tensor.scales.values.shape[1] * _scale_precision(tensor.scales).dtype.itemsize
    if tensor.effective in (Precision.I5, Precision.I6):
        depth = round_up(depth, lib.TK_BUNDLE)
    return rows * depth * tensor.effective.code_bits // 8, rows * scale_bytes


def _panels(tensor: Tensor, lines: np.ndarray, scales: np.ndarray) -> dict[str, Any]:
    """The fields of a tensor's `tk_panels`."""
    assert tensor.scales
    rows, cols = tensor.shape
    depth = round_up(cols, PANEL)
    return {
        "format": FORMATS[tensor.effective],
        "rows": rows,
        "cols": cols,
        "depth": depth,
        "group": tensor.scales.group if tensor.scales.group < cols else depth,
        "scale_format": FORMATS[_scale_precision(tensor.scales)],
        "lines": address(lines),
        "scales": address(scales),
    }


class PanelStore:
    """Repacks each integer tensor once, however many programs use it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._packed: weakref.WeakKeyDictionary[Tensor, Held] = weakref.WeakKeyDictionary()
        self.halves: weakref.WeakKeyDictionary[Tensor, Held] = weakref.WeakKeyDictionary()

    def __getitem__(self, tensor: Tensor) -> Held:
        return self._packed[tensor]

    def add(self, tensors: Iterable[Tensor]) -> None:
        """Repacks new tensors into one run of huge pages, in the order in which a step reads them."""
        new = [tensor for tensor in dict.fromkeys(tensors) if tensor not in self._packed]
        arrays = allocate([size for tensor in new for size in _sizes(tensor)], "the weights")
        for tensor, lines, scales in zip(new, arrays[::2], arrays[1::2], strict=True):
            self._packed.setdefault(tensor, self._pack(tensor, lines, scales))  # another thread may have been first
            tensor.release()

    def _pack(self, tensor: Tensor, lines: np.ndarray, scales: np.ndarray) -> Held:
        panels = ffi.new("tk_panels *", _panels(tensor, lines, scales))
        source = stored_matrix(tensor)
        pool = self._engine.pool
        with pool.lock:
            lib.tk_pack(pool.handle, source.pointer, panels)
        return Held(panels, (lines, scales))

    def add_halves(self, tensor: Tensor) -> None:
        """Repacks an i4 tensor as a `tk_halves`, unless that has been done."""
        require(tensor.precision is Precision.I4, f"only i4 weights can be screened, not {tensor.precision}")
        if tensor not in self.halves:
            self.halves.setdefault(tensor, self._halve(tensor))
            tensor.release()

    def _halve(self, tensor: Tensor) -> Held:
        line_bytes, scale_bytes = _sizes(tensor)
        lines, scales, lower = allocate([line_bytes // 2, scale_bytes, line_bytes // 2], "the weights")
        upper = _panels(tensor, lines, scales) | {"format": lib.TK_UPPER_BITS}
        halves = ffi.new("tk_halves *", [upper, address(lower)])
        source = stored_matrix(tensor)
        pool = self._engine.pool
        with pool.lock:
            status = lib.tk_pack_halves(pool.handle, source.pointer, halves)
        require(status == lib.TK_OK, "out of memory while loading the model")
        return Held(halves, (lines, scales, lower))
