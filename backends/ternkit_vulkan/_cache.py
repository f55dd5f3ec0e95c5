"""The KV cache, in the layout of cache.glsl. It grows with the longest sequence, as a CPU's untouched pages do."""

from dataclasses import dataclass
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


class Cache(CacheMemory):
    def __init__(self, space: Workspace, shape: CacheShape) -> None:
        self._space, self.shape, self.tiles = space, shape, 0
        row = groups(shape.head_dim, 4) * _QUAD_BYTES[shape.precision] + 4 * (shape.precision is Precision.I8)
        self._tile_bytes = 2 * TILE * row
        self.layers: list[list[Tracks]] = []
        self.replays: dict[Any, Any] = {}  # the recordings that bind this memory, which go when it does

    def reserve(self, length: int) -> None:
        if length <= self.tiles * TILE:
            return
        shape, heap = self.shape, Heap(self._space.device)
        tiles = min(max(groups(length, TILE), 2 * self.tiles, _FIRST_TILES), groups(shape.capacity, TILE))
        size, total = tiles * self._tile_bytes, shape.slots * shape.kv_heads
        step = max(1, self._space.device.gpu.binding_bytes // size)
        spans = [(first, min(step, total - first)) for first in range(0, total, step)]
        layers = [[Tracks(*span, heap.take(span[1] * size)) for span in spans] for _ in range(shape.layers)]
        if self.layers:
            old, new = self._tracks(self.layers, range(total)), self._tracks(layers, range(total))
            self._space.copy([*map(Copy, old, new)])
        self.layers, self.tiles = layers, tiles
        self.replays.clear()

    @staticmethod
    def _tracks(layers: list[list[Tracks]], numbers: range) -> list[Region]:
        regions = []
        for parts in layers:
            step, size = parts[0].count, parts[0].region.size // parts[0].count
            regions += [parts[number // step].region.cut(number % step * size, size) for number in numbers]
        return regions

    def copy(self, source: int, target: int, length: int) -> None:
        if not length or source == target:
            return
        heads, size = self.shape.kv_heads, groups(length, TILE) * self._tile_bytes
        with self._space.device.held():
            self.reserve(length)
            old, new = (self._tracks(self.layers, range(slot * heads, (slot + 1) * heads)) for slot in (source, target))
            self._space.copy([Copy(track.cut(0, size), to) for track, to in zip(old, new, strict=True)])
