"""The KV cache, in the layout of cache.glsl. It grows with the longest sequence, as a CPU's untouched pages do."""

import weakref
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any

from ternkit.plugin import CacheMemory, CacheShape, Precision
from ternkit_vulkan._commands import Copy
from ternkit_vulkan._memory import Heap, Region
from ternkit_vulkan._plan import Workspace, groups, spans

TILE = 32  # positions
_FIRST_TILES = 16
_QUAD_BYTES = {Precision.F32: 16, Precision.F16: 8, Precision.I8: 4}


@dataclass(frozen=True)
class Tracks:
    """As many tracks of one layer as a binding holds. A track is one key-value head of one slot."""

    first: int
    count: int
    region: Region


@dataclass
class Storage:
    """A cache's memory. It goes on to serve the next of that form, because recording takes as long as many tokens."""

    form: CacheShape  # with a capacity of 0
    tiles: int = 0  # in each track
    layers: list[list[Tracks]] = field(default_factory=list)
    replays: dict[Any, Any] = field(default_factory=dict)  # the recordings that bind `layers`

    def tracks(self, numbers: range) -> list[Region]:
        regions = []
        for parts in self.layers:
            per_part = parts[0].count
            size = parts[0].region.size // per_part
            regions += [parts[number // per_part].region.cut(number % per_part * size, size) for number in numbers]
        return regions


class Cache(CacheMemory):
    def __init__(self, space: Workspace, shape: CacheShape, spares: deque[Storage]) -> None:
        self._space = space
        self.shape = shape
        form = replace(shape, capacity=0)
        scale_bytes = 4 if shape.precision is Precision.I8 else 0
        self._tile_bytes = 2 * TILE * (groups(shape.head_dim, 4) * _QUAD_BYTES[shape.precision] + scale_bytes)
        spare = spares.pop() if spares else None
        self.storage = spare if spare and spare.form == form else Storage(form)
        weakref.finalize(self, spares.append, self.storage)  # for the next cache

    def reserve(self, length: int) -> None:
        shape = self.shape
        storage = self.storage
        if length <= storage.tiles * TILE:
            return
        tiles = min(max(groups(length, TILE), 2 * storage.tiles, _FIRST_TILES), groups(shape.capacity, TILE))
        size = tiles * self._tile_bytes
        total = shape.slots * shape.kv_heads
        heap = Heap(self._space.device)
        parts = spans(total, self._space.device.gpu.binding_bytes // size)
        layers = [[Tracks(first, n, heap.take(n * size)) for first, n in parts] for _ in range(shape.layers)]
        if storage.layers:
            old = storage.tracks(range(total))
            new = replace(storage, layers=layers).tracks(range(total))
            self._space.copy([*map(Copy, old, new)])
        storage.replays.clear()
        storage.layers = layers
        storage.tiles = tiles

    def copy(self, source: int, target: int, length: int) -> None:
        if not length or source == target:
            return
        heads = self.shape.kv_heads
        size = groups(length, TILE) * self._tile_bytes
        with self._space.device.held():
            self.reserve(length)
            old, new = (self.storage.tracks(range(slot * heads, (slot + 1) * heads)) for slot in (source, target))
            self._space.copy([Copy(track.cut(0, size), to) for track, to in zip(old, new, strict=True)])
