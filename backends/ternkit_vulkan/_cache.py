"""The cache: keys and values in the layout of cache.glsl, recurrent states, and snapshots.

Each takes memory only once it is needed, as a CPU's untouched pages do.
"""

import weakref
from collections import deque
from collections.abc import Hashable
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
    """As many tracks of one layer as a binding holds.

    A track is one key-value head of one slot or, in a recurrent layer, one slot's state.
    """

    first: int
    count: int
    region: Region


Layer = list[Tracks]


def _track(layer: Layer, number: int) -> Region:
    per_part = layer[0].count
    size = layer[0].region.size // per_part
    return layer[number // per_part].region.cut(number % per_part * size, size)


@dataclass
class KeysAndValues:
    """The layers that have a window, or those that have none."""

    tiles: int = 0  # in each track
    layers: list[Layer] = field(default_factory=list)

    def tracks(self, numbers: range) -> list[Region]:
        return [_track(layer, number) for layer in self.layers for number in numbers]


@dataclass
class Storage:
    """A cache's memory. It goes on to serve the next of that form, because recording takes as long as many tokens."""

    form: CacheShape  # without the sizes that only bound its growth
    heap: Heap  # of the recurrent states
    whole: KeysAndValues = field(default_factory=KeysAndValues)
    rings: KeysAndValues = field(default_factory=KeysAndValues)
    recurrent: dict[tuple[int, int], Layer] = field(default_factory=dict)  # by an op's `state`, and its bytes
    snapshots: dict[int, dict[Hashable, Region]] = field(default_factory=dict)  # each as `Cache._pieces` has a slot
    replays: dict[Any, Any] = field(default_factory=dict)  # the recordings that bind the layers


class Cache(CacheMemory):
    def __init__(self, space: Workspace, shape: CacheShape, spares: deque[Storage]) -> None:
        self._space = space
        self.shape = shape
        form = replace(shape, capacity=0, ring=0, snapshots=0)
        scale_bytes = 4 if shape.precision is Precision.I8 else 0
        self._tile_bytes = 2 * TILE * (groups(shape.head_dim, 4) * _QUAD_BYTES[shape.precision] + scale_bytes)
        spare = spares.pop() if spares else None
        self.storage = spare if spare and spare.form == form else Storage(form, Heap(space.device))
        weakref.finalize(self, spares.append, self.storage)  # for the next cache

    def reserve(self, length: int) -> None:
        """Makes room for the keys and values of sequences of `length` tokens."""
        shape = self.shape
        self._grow(self.storage.whole, shape.layers, length, shape.capacity)
        self._grow(self.storage.rings, shape.window_layers, length, shape.ring)

    def _grow(self, kept: KeysAndValues, layers: int, length: int, most: int) -> None:
        """Doubles tracks up to `most` positions. A ring wraps only once it has them all, so growth moves no tile."""
        if not layers or min(length, most) <= kept.tiles * TILE:
            return
        tiles = min(max(groups(length, TILE), 2 * kept.tiles, _FIRST_TILES), groups(most, TILE))
        total = self.shape.slots * self.shape.kv_heads
        heap = Heap(self._space.device)
        grown = KeysAndValues(tiles, [self._new_layer(heap, total, tiles * self._tile_bytes) for _ in range(layers)])
        if kept.layers:
            self._space.copy([*map(Copy, kept.tracks(range(total)), grown.tracks(range(total)))])
        self.storage.replays.clear()
        kept.layers = grown.layers
        kept.tiles = tiles

    def _new_layer(self, heap: Heap, tracks: int, size: int) -> Layer:
        parts = spans(tracks, self._space.device.gpu.binding_bytes // size)
        return [Tracks(first, count, heap.take(count * size)) for first, count in parts]

    def recurrent(self, state: int, size: int) -> Layer:
        """The memory, of `size` bytes a slot, of the op that owns a sequence's floats from `state` on."""
        storage = self.storage
        if (state, size) not in storage.recurrent:
            storage.recurrent[state, size] = self._new_layer(storage.heap, self.shape.slots, size)
        return storage.recurrent[state, size]

    def _heads_of(self, slot: int) -> range:
        return range(slot * self.shape.kv_heads, (slot + 1) * self.shape.kv_heads)

    def copy(self, source: int, target: int, length: int) -> None:
        if not length or source == target or not self.shape.layers:
            return
        size = groups(length, TILE) * self._tile_bytes
        with self._space.device.held():
            self.reserve(length)
            old, new = (self.storage.whole.tracks(self._heads_of(slot)) for slot in (source, target))
            self._space.copy([Copy(track.cut(0, size), to) for track, to in zip(old, new, strict=True)])

    def _pieces(self, number: int) -> dict[Hashable, Region]:
        """The state of a slot or a snapshot: the tracks of its rings by number, and then its recurrent layers."""
        storage = self.storage
        if number >= self.shape.slots:
            return storage.snapshots.setdefault(number, {})
        pieces: dict[Hashable, Region] = dict(enumerate(storage.rings.tracks(self._heads_of(number))))
        return pieces | {key: _track(layer, number) for key, layer in storage.recurrent.items()}

    def copy_state(self, source: int, target: int, length: int) -> None:
        if not length or source == target:
            return
        written = groups(length, TILE) * self._tile_bytes  # of a ring that has not wrapped
        with self._space.device.held():
            old = self._pieces(source)
            new = self._pieces(target)
            heap = Heap(self._space.device)
            copies = []
            for key, piece in old.items():
                if key not in new or new[key].size < piece.size:  # a new snapshot, or one from before a ring grew
                    new[key] = heap.take(piece.size)
                size = min(piece.size, written) if isinstance(key, int) else piece.size
                copies.append(Copy(piece.cut(0, size), new[key]))
            self._space.copy(copies)
