"""The KV cache, in the layout of cache.glsl. It grows with the longest sequence, as a CPU's untouched pages do."""

import weakref
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any

from ternkit.plugin import CacheMemory, CacheShape, Precision
from ternkit_vulkan._commands import Copy
from ternkit_vulkan._memory import Heap, Region
from ternkit_vulkan._plan import Workspace, groups

TILE = 32  # positions
_FIRST_TILES = 16
_QUAD_BYTES = {Precision.F32: 16, Precision.F16: 8, Precision.I8: 4}


@dataclass(frozen=True)
class Tracks:
    """Of one layer: as many as one binding holds."""

    first: int
    count: int
    region: Region


@dataclass
class Storage:
    """It outlives its cache and serves the next of that form, because recording takes as long as many tokens."""

    form: CacheShape  # with a capacity of 0
    tiles: int = 0  # in each track
    layers: list[list[Tracks]] = field(default_factory=list)
    replays: dict[Any, Any] = field(default_factory=dict)  # the recordings that bind `layers`

    def tracks(self, numbers: range) -> list[Region]:
        regions = []
        for parts in self.layers:
            step = parts[0].count
            size = parts[0].region.size // parts[0].count
            regions += [parts[number // step].region.cut(number % step * size, size) for number in numbers]
        return regions


class Cache(CacheMemory):
    def __init__(self, space: Workspace, shape: CacheShape, spares: deque[Storage]) -> None:
        self._space = space
        self.shape = shape
        form = replace(shape, capacity=0)
        row = groups(shape.head_dim, 4) * _QUAD_BYTES[shape.precision] + 4 * (shape.precision is Precision.I8)
        self._tile_bytes = 2 * TILE * row
        spare = spares.pop() if spares else None
        self.storage = spare if spare and spare.form == form else Storage(form)
        weakref.finalize(self, spares.append, self.storage)

    def reserve(self, length: int) -> None:
        shape = self.shape
        storage = self.storage
        if length <= storage.tiles * TILE:
            return
        tiles = min(max(groups(length, TILE), 2 * storage.tiles, _FIRST_TILES), groups(shape.capacity, TILE))
        size = tiles * self._tile_bytes
        total = shape.slots * shape.kv_heads
        heap = Heap(self._space.device)
        step = max(1, self._space.device.gpu.binding_bytes // size)
        spans = [(first, min(step, total - first)) for first in range(0, total, step)]
        layers = [[Tracks(*span, heap.take(span[1] * size)) for span in spans] for _ in range(shape.layers)]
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
