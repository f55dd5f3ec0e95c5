"""The cache, in the layout of `tk_cache`. Only the parts in use become resident."""

import math

import numpy as np

from ternkit.plugin import CacheMemory, CacheShape, Precision
from ternkit_cpu._memory import allocate
from ternkit_cpu._native import FORMATS, PANEL, address, ffi, round_up


def _array(dtype: np.dtype, *shape: int) -> np.ndarray:
    (memory,) = allocate([math.prod(shape) * dtype.itemsize], "the KV cache; ask for fewer tokens", sparse=True)
    return memory.view(dtype).reshape(shape)


class _KeysAndValues:
    """A `tk_kv`."""

    def __init__(self, shape: CacheShape, layers: int, slots: int, capacity: int) -> None:
        capacity = round_up(capacity, PANEL)
        rounded = shape.precision is Precision.I8
        dtype = np.dtype(np.int8) if rounded else shape.precision.dtype
        heads = (layers, slots, shape.kv_heads)
        self._keys = _array(dtype, *heads, capacity // PANEL, shape.head_dim, PANEL)
        self._values = _array(dtype, *heads, -(-shape.head_dim // PANEL), capacity, PANEL)
        self._scales = [_array(np.dtype(np.float32), *heads, capacity) for _ in ("keys", "values") if rounded]
        arrays = [self._keys, self._values, *self._scales]
        self.fields = [FORMATS[shape.precision], slots, capacity, *map(address, arrays)]

    def copy(self, source: int, target: int, length: int) -> None:
        blocks = -(-length // PANEL)
        self._keys[:, target, :, :blocks] = self._keys[:, source, :, :blocks]
        self._values[:, target, :, :, :length] = self._values[:, source, :, :, :length]
        for scales in self._scales:
            scales[:, target, :, :length] = scales[:, source, :, :length]


class Cache(CacheMemory):
    def __init__(self, shape: CacheShape) -> None:
        states = shape.slots + shape.snapshots
        self._whole = _KeysAndValues(shape, shape.layers, shape.slots, shape.capacity)
        self._rings = _KeysAndValues(shape, shape.window_layers, states, shape.ring)
        self._recurrent = _array(np.dtype(np.float32), states, shape.recurrent)
        fields = [self._whole.fields, self._rings.fields, address(self._recurrent), shape.recurrent]
        self.pointer = ffi.new("tk_cache *", fields)

    def copy(self, source: int, target: int, length: int) -> None:
        self._whole.copy(source, target, length)

    def copy_state(self, source: int, target: int, length: int) -> None:
        self._rings.copy(source, target, length)
        self._recurrent[target] = self._recurrent[source]
