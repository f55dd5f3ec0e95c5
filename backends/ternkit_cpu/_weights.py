"""Tensors in the forms that the kernels read. tk.h describes the layouts."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ternkit.plugin import Precision, Scales, Tensor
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
    return rows * depth * tensor.effective.code_bits // 8, rows * scale_bytes


class PanelStore:
    """Repacks each integer tensor once, however many programs use it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._packed: weakref.WeakKeyDictionary[Tensor, Held] = weakref.WeakKeyDictionary()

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
        assert tensor.scales
        panels = ffi.new("tk_panels *")
        panels.format = FORMATS[tensor.effective]
        panels.rows, panels.cols = tensor.shape
        panels.depth = round_up(panels.cols, PANEL)
        panels.group = tensor.scales.group if tensor.scales.group < panels.cols else panels.depth
        panels.scale_format = FORMATS[_scale_precision(tensor.scales)]
        panels.lines = address(lines)
        panels.scales = address(scales)
        source = stored_matrix(tensor)
        pool = self._engine.pool
        with pool.lock:
            lib.tk_pack(pool.handle, source.pointer, panels)
        return Held(panels, (lines, scales))
