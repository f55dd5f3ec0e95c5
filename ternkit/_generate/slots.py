"""Which slot of the cache a new sequence gets, and what it finds there."""

import numpy as np

from ternkit._base import shared_length
from ternkit._generate.guesses import Draft
from ternkit._runtime.cache import slot_bytes
from ternkit._runtime.runtime import Runtime


def bytes_of_a_slot(runtime: Runtime, draft: Runtime | None, capacity: int) -> int:
    return sum(slot_bytes(each.cache_shape(capacity)) for each in (runtime, draft) if each)


class Slots:
    """A cache of `count` sequences of `capacity` tokens, and a draft model's cache for each.

    Nothing follows an embedding, so it takes only a slot that holds no reply. A `spare` slot, which no reply takes,
    makes sure that there is one.
    """

    def __init__(
        self, runtime: Runtime, capacity: int, count: int, draft: Runtime | None = None, spare: bool = False
    ) -> None:
        self.runtime = runtime
        self.count = count
        self.reused = True  # False if no prompt will follow, so that snapshots of a state would only take memory
        self.cache = runtime.new_cache(capacity, count + spare)
        vocabulary = runtime.language_model.vocabulary
        self.drafts = [Draft(draft, capacity, vocabulary) if draft else None for _ in range(count)]
        self._ends = [0] * (count + spare)  # when each was last given back
        self._busy: set[int] = set()
        self._replies: set[int] = set()  # those that hold one
        self._prompt_lengths = [0] * (count + spare)  # of each slot's last prompt, without the reply

    def free(self, for_reply: bool) -> list[int]:
        """The slots that a reply or an embedding may take. Those without a reply come first, and then the oldest."""
        allowed = set(range(self.count)) if for_reply else set(range(len(self._ends))) - self._replies
        return sorted(allowed - self._busy, key=lambda slot: (slot in self._replies, self._ends[slot], slot))

    def longest_match(self, prefix: np.ndarray) -> tuple[int, int]:
        """The slot, busy or free, that can supply most of `prefix`, and how many tokens it shares with it.

        Of equals, it is one that shares more, and then one that `prefix` `_continues`.
        """
        shared = [shared_length(self.cache.ids(slot), prefix) for slot in range(len(self._ends))]

        def merit(slot: int) -> tuple[int, int, bool]:
            return self.cache.reusable(shared[slot], slot), shared[slot], self._continues(slot, shared[slot])

        best = max(range(len(shared)), key=merit)
        return best, shared[best]

    def _continues(self, slot: int, shared: int) -> bool:
        """Whether a prompt is a free slot's next turn, and takes it over. One that only begins alike gets a copy."""
        return slot not in self._busy and shared >= self._prompt_lengths[slot] > 0

    def take(self, prefix: np.ndarray, for_reply: bool) -> int:
        """Takes a free slot, and leaves in it as much of `prefix` as any slot can supply, and nothing else."""
        free = self.free(for_reply)
        source, shared = self.longest_match(prefix)
        slot = source if source in free and self._continues(source, shared) else free[0]
        if self.reused:
            self.cache.keep_prefix(prefix, slot, source)
        else:
            self.cache.copy(source, slot, shared)
        self._prompt_lengths[slot] = len(prefix)
        self._busy.add(slot)
        if for_reply:
            self._replies.add(slot)
        return slot

    def give_back(self, slot: int) -> None:
        self._ends[slot] = max(self._ends) + 1
        self._busy.remove(slot)

    def give_back_all(self) -> None:
        for slot in sorted(self._busy):
            self.give_back(slot)
