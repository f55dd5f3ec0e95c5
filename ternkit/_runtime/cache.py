"""The KV cache: a backend's memory, and which token each position of each slot holds."""

import numpy as np

from ternkit._base import require, shared_length
from ternkit._program import Backend, CacheShape, Step


class KVCache:
    def __init__(self, backend: Backend, shape: CacheShape) -> None:
        self.shape = shape
        self.memory = backend.allocate_cache(shape)
        self._ids = np.empty((shape.slots, shape.capacity), np.int32)
        self._lengths = [0] * shape.slots

    def ids(self, slot: int = 0) -> np.ndarray:
        return self._ids[slot, : self._lengths[slot]]

    def truncate(self, length: int, slot: int = 0) -> None:
        self._lengths[slot] = min(length, self._lengths[slot])

    def keep_prefix(self, ids: np.ndarray, slot: int = 0) -> int:
        """Truncates a slot to what it shares with `ids`, and returns that length."""
        self.truncate(shared_length(self.ids(slot), ids), slot)
        return self._lengths[slot]

    def copy(self, source: int, target: int, length: int | None = None) -> None:
        """Replaces a slot with all of another, or with its first `length` tokens."""
        ids = self.ids(source)[:length]
        self.memory.copy(source, target, len(ids))
        self._ids[target, : len(ids)] = ids
        self._lengths[target] = len(ids)

    def check(self, step: Step) -> None:
        """Raises TernkitError unless every token of `step` takes the next free position of its slot."""
        lengths = self._lengths.copy()
        for slot, position in zip(step.slots.tolist(), step.positions.tolist(), strict=True):
            require(0 <= slot < len(lengths) and position == lengths[slot], "a step does not continue its sequences")
            lengths[slot] += 1
        require(max(lengths) <= self.shape.capacity, f"the cache holds only {self.shape.capacity} tokens a sequence")

    def record(self, step: Step) -> None:
        """Appends a step's ids. It is called once the step has run, so that an interrupted one leaves nothing."""
        self._ids[step.slots, step.positions] = step.ids
        for slot in step.slots.tolist():
            self._lengths[slot] += 1
