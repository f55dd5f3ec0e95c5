"""Tensors in the forms that the kernels read. tk.h describes the layouts."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ternkit.plugin import Precision, Tensor
from ternkit_cpu._native import FORMATS, PANEL, Engine, address, ffi, lib, round_up, zeroed_bytes

_BITS = {Precision.T1_58: 2, Precision.I4: 4, Precision.I8: 8}
_LINE = 64


@dataclass(frozen=True)
class Held:
    """A C struct, with all that it points to."""

    pointer: Any
    owners: tuple[object, ...]


def stored_matrix(tensor: Tensor) -> Held:
    """A `tk_matrix` on the tensor's own memory."""
    matrix = ffi.new("tk_matrix *")
    matrix.format, (matrix.rows, matrix.cols) = FORMATS[tensor.precision], tensor.shape
    matrix.data, matrix.row_bytes = address(tensor.data), tensor.data.nbytes // tensor.shape[0]
    matrix.fd, matrix.offset = tensor.file.descriptor if tensor.file else -1, tensor.offset
    if scales := tensor.scales:
        matrix.scales, matrix.scale_format = address(scales.values), FORMATS[Precision.of(scales.values)]
        matrix.scale_rows, matrix.group, matrix.divide = len(scales.values), scales.group, scales.divide
        matrix.code_format = FORMATS[tensor.effective]
    return Held(matrix, (tensor,))


def _sizes(tensor: Tensor) -> tuple[int, int]:
    """Bytes of a tensor's lines and of its scales."""
    assert tensor.scales
    rows, depth = (round_up(size, PANEL) for size in tensor.shape)
    scale_bytes = 4 if tensor.scales.divide else tensor.scales.values.itemsize
    return rows * depth * _BITS[tensor.effective] // 8, round_up(
        rows * tensor.scales.values.shape[1] * scale_bytes, _LINE
    )


class PanelStore:
    """Repacks each integer tensor once, however many programs use it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._packed: weakref.WeakKeyDictionary[Tensor, Held] = weakref.WeakKeyDictionary()

    def __getitem__(self, tensor: Tensor) -> Held:
        return self._packed[tensor]

    def add(self, tensors: Iterable[Tensor]) -> None:
        """Lays them out in one run of huge pages, in the order in which a step reads them."""
        new = [tensor for tensor in dict.fromkeys(tensors) if tensor not in self._packed]
        memory = zeroed_bytes(sum(sum(_sizes(tensor)) for tensor in new), huge=True)
        for tensor in new:
            line_bytes, scale_bytes = _sizes(tensor)
            lines, scales, memory = np.split(memory, [line_bytes, line_bytes + scale_bytes])
            self._packed[tensor] = self._pack(tensor, lines, scales)
            tensor.release()

    def _pack(self, tensor: Tensor, lines: np.ndarray, scale_memory: np.ndarray) -> Held:
        assert tensor.scales
        (rows, cols), scales = tensor.shape, tensor.scales
        panels = ffi.new("tk_panels *")
        panels.format, panels.rows, panels.cols = FORMATS[tensor.effective], rows, cols
        panels.depth = round_up(cols, PANEL)
        panels.group = scales.group if scales.group < cols else panels.depth
        panels.scale_format = FORMATS[Precision.F32 if scales.divide else Precision.of(scales.values)]
        panels.lines, panels.scales = address(lines), address(scale_memory)
        source = stored_matrix(tensor)
        with self._engine.held() as engine:
            lib.tk_pack(engine, source.pointer, panels)
        return Held(panels, (lines, scale_memory))
