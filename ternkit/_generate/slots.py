"""Which slot of the cache a new sequence gets, and what it finds there."""

import numpy as np

from ternkit._base import shared_length
from ternkit._runtime.cache import KVCache


class Slots:
    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        self.free = list(range(cache.shape.slots))  # the least recently used first
        self._prompt_lengths = [0] * cache.shape.slots  # of each slot's last prompt, without the reply

    def longest_match(self, prefix: np.ndarray) -> tuple[int, int]:
        """The slot, busy or free, that can supply most of `prefix`, and how many tokens it shares with it.

        Of equals, it is one that shares more, and then one that `prefix` `_continues`.
        """
        shared = [shared_length(self._cache.ids(slot), prefix) for slot in range(len(self._prompt_lengths))]

        def merit(slot: int) -> tuple[int, int, bool]:
            return self._cache.reusable(shared[slot], slot), shared[slot], self._continues(slot, shared[slot])

        best = max(range(len(shared)), key=merit)
        return best, shared[best]

    def _continues(self, slot: int, shared: int) -> bool:
        """Whether a prompt is a free slot's next turn, and takes it over. One that only begins alike gets a copy."""
        return slot in self.free and shared >= self._prompt_lengths[slot] > 0

    def take(self, prefix: np.ndarray) -> int:
        """Takes a free slot, and leaves in it as much of `prefix` as any slot can supply, and nothing else."""
        source, shared = self.longest_match(prefix)
        slot = source if self._continues(source, shared) else self.free[0]
        self._cache.keep_prefix(prefix, slot, source)
        self._prompt_lengths[slot] = len(prefix)
        self.free.remove(slot)
        return slot

    def give_back(self, slot: int) -> None:
        self.free.append(slot)
