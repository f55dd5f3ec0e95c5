"""Which slot of the cache a new sequence gets, and what it finds there."""

import numpy as np

from ternkit._runtime.cache import KVCache, shared_length


class Slots:
    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        self.free = list(range(cache.shape.slots))  # the longest unused first
        self._asked = [0] * cache.shape.slots  # how much of a slot is its last prompt, and not the reply

    def longest_match(self, prefix: np.ndarray) -> tuple[int, int]:
        """A slot, busy or free, and how much of `prefix` it holds. Of equals, one that can be continued in place."""
        lengths = [shared_length(self._cache.ids(slot), prefix) for slot in range(len(self._asked))]
        best = max(range(len(lengths)), key=lambda slot: (lengths[slot], self._continues(slot, lengths[slot])))
        return best, lengths[best]

    def _continues(self, slot: int, shared: int) -> bool:
        """A conversation's next turn takes over its slot. One that only begins alike gets a copy, so both stay."""
        return slot in self.free and shared >= self._asked[slot] > 0

    def take(self, prefix: np.ndarray) -> int:
        """A free slot that holds as much of `prefix` as any did, and nothing else."""
        source, shared = self.longest_match(prefix)
        slot = source if self._continues(source, shared) else self.free[0]
        if slot != source and shared:
            self._cache.copy(source, slot, shared)
        self._cache.truncate(shared, slot)
        self._asked[slot] = len(prefix)
        self.free.remove(slot)
        return slot

    def give_back(self, slot: int) -> None:
        self.free.append(slot)
