"""The KV cache, in the layout of `tk_cache`. Only the positions in use become resident."""

import math

import numpy as np

from ternkit.plugin import CacheMemory, CacheShape, Precision
from ternkit_cpu._memory import allocate
from ternkit_cpu._native import FORMATS, PANEL, address, ffi, round_up


class Cache(CacheMemory):
    def __init__(self, shape: CacheShape) -> None:
        capacity = round_up(shape.capacity, PANEL)
        rounded = shape.precision is Precision.I8
        dtype = np.dtype(np.int8) if rounded else shape.precision.dtype

        def by_head(kind: np.dtype, *sizes: int) -> np.ndarray:
            whole = (shape.layers, shape.slots, shape.kv_heads, *sizes)
            (memory,) = allocate([math.prod(whole) * kind.itemsize], "the KV cache; ask for fewer tokens", sparse=True)
            return memory.view(kind).reshape(whole)

        self._keys = by_head(dtype, capacity // PANEL, shape.head_dim, PANEL)
        self._values = by_head(dtype, -(-shape.head_dim // PANEL), capacity, PANEL)
        self._scales = [by_head(np.dtype(np.float32), capacity) for _ in ("keys", "values") if rounded]
        arrays = [self._keys, self._values, *self._scales]
        self.pointer = ffi.new("tk_cache *", [FORMATS[shape.precision], shape.slots, capacity, *map(address, arrays)])

    def copy(self, source: int, target: int, length: int) -> None:
        blocks = -(-length // PANEL)
        self._keys[:, target, :, :blocks] = self._keys[:, source, :, :blocks]
        self._values[:, target, :, :, :length] = self._values[:, source, :, :, :length]
        for scales in self._scales:
            scales[:, target, :, :length] = scales[:, source, :, :length]
