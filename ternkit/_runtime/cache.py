"""The cache: a backend's memory, which tokens each slot holds, and to which of them a slot can return.

Keys and values only grow, so they can be cut anywhere. A *state* cannot: a recurrent one is overwritten by every
token, and a window's ring once it is full. So each slot keeps a few snapshots of its state. To go back it restores the
latest that is early enough, and the caller feeds the tokens from there again, which gives the same bits.
"""

from dataclasses import dataclass, replace

import numpy as np

from ternkit._base import require, shared_length
from ternkit._program import Backend, CacheShape, Step
from ternkit._tensors import row_bytes

SNAPSHOTS = 4  # of each slot: one from before a step of guesses, and three from prompts
# A chat template may rewrite the last tokens of a prompt once the reply has joined it, as Qwen's drops `<think>`.
_REWRITTEN = 16


def slot_bytes(shape: CacheShape) -> int:
    """The most bytes that one slot takes, with its snapshots."""
    position = 2 * shape.kv_heads * row_bytes(shape.precision, shape.head_dim)
    state = shape.window_layers * shape.ring * position + 4 * shape.recurrent
    return shape.layers * shape.capacity * position + (1 + _snapshots_for(shape)) * state


def _snapshots_for(shape: CacheShape) -> int:
    """How many snapshots a slot needs. A ring that never wraps is like plain keys and values."""
    return SNAPSHOTS if shape.recurrent or 0 < shape.ring < shape.capacity else 0


@dataclass(eq=False)
class _State:
    """A slot's state, or a snapshot of it."""

    number: int  # in the backend's memory
    length: int = 0  # it has seen so many of the slot's tokens
    written: int = 0  # and positions up to here, which is further after a cut or an interrupted step


class KVCache:
    def __init__(self, backend: Backend, shape: CacheShape) -> None:
        count = _snapshots_for(shape)
        self.shape = replace(shape, snapshots=shape.slots * count)
        self.memory = backend.allocate_cache(self.shape)
        self._ids = np.empty((shape.slots, shape.capacity), np.int32)
        self._states = [_State(slot) for slot in range(shape.slots)]
        # A slot's first snapshot is for guesses. The others are in the order of their last use.
        numbers = np.arange(self.shape.snapshots).reshape(shape.slots, count) + shape.slots
        self._snapshots = [[_State(number) for number in row] for row in numbers.tolist()]
        self._marks: list[set[int]] = [set() for _ in range(shape.slots)]  # lengths at which to take one

    @property
    def takes_snapshots(self) -> bool:
        """False if every slot can be cut back to any length."""
        return bool(self.shape.snapshots)

    def ids(self, slot: int = 0) -> np.ndarray:
        return self._ids[slot, : self._states[slot].length]

    def _reach(self, state: _State, length: int) -> int:
        """The most tokens, up to `length`, from which `state` can go on."""
        shape = self.shape
        length = min(length, state.length)
        if shape.recurrent:
            return length if length == state.written else 0
        overwritten = state.written - shape.ring if shape.ring else 0  # so many of the first positions are gone
        return length if max(0, length + 1 - shape.window) >= overwritten else 0

    def _nearest(self, length: int, slot: int) -> tuple[_State, int]:
        """The state of a slot that gets nearest to `length`, and its reach. Of equals, it is the one in use."""
        states = (self._states[slot], *self._snapshots[slot])
        return max(((state, self._reach(state, length)) for state in states), key=lambda pair: pair[1])

    def reusable(self, length: int, slot: int = 0) -> int:
        """How many of a slot's first `length` tokens `truncate` or `copy` would keep."""
        return self._nearest(length, slot)[1]

    def truncate(self, length: int, slot: int = 0) -> None:
        """Goes back to `length` tokens or, where a state does not allow that, to the nearest snapshot before."""
        self.copy(slot, slot, length)

    def copy(self, source: int, target: int, length: int | None = None) -> None:
        """Replaces a slot with all of another, or with as many of its first `length` tokens as are `reusable`."""
        origin, length = self._nearest(self.shape.capacity if length is None else length, source)
        state = self._states[target]
        for snapshot in self._snapshots[target]:
            snapshot.length = min(snapshot.length, length) if source == target else 0
        self._marks[target].clear()
        if source != target and length:
            state.length = 0  # in case the copy fails
            self.memory.copy(source, target, length)
            self._ids[target, :length] = self._ids[source, :length]
        if not length:
            state.length = state.written = 0
        elif origin is not state and (self.shape.recurrent or self.shape.ring):
            self._copy_state(origin, state)
        state.length = length

    def _copy_state(self, source: _State, target: _State) -> None:
        target.length = 0  # in case the copy is interrupted
        self.memory.copy_state(source.number, target.number, source.written)
        target.written = source.written
        target.length = source.length

    def keep_prefix(self, ids: np.ndarray, slot: int = 0, source: int | None = None) -> int:
        """Leaves in a slot as much of `ids` as it, or the slot `source`, can supply, and returns that length.

        The caller then feeds the rest. On the way, snapshots are taken where later prompts are likely to branch off:
        where this one did, just before its end, and at its end.
        """
        source = slot if source is None else source
        shared = shared_length(self.ids(source), ids)
        self.copy(source, slot, shared)
        for length in (shared, len(ids) - _REWRITTEN, len(ids)):
            self.mark(length, slot)
        return len(self.ids(slot))

    def mark(self, length: int, slot: int = 0) -> None:
        """Asks for a snapshot when the slot has `length` tokens, unless it is past them already."""
        if self.takes_snapshots and length >= max(1, len(self.ids(slot))):
            self._marks[slot].add(length)
            self._snapshot_if_marked(slot)

    def until_mark(self, slot: int = 0) -> int:
        """The most tokens that the next step should give a slot, so as not to pass a mark."""
        held = len(self.ids(slot))
        return min((mark - held for mark in self._marks[slot] if mark > held), default=self.shape.capacity)

    def _snapshot_if_marked(self, slot: int) -> None:
        state = self._states[slot]
        if state.length not in self._marks[slot]:
            return
        self._marks[slot].remove(state.length)
        guess, *others = self._snapshots[slot]
        same = [each for each in others if self._reach(each, state.length) == state.length]
        empty = [each for each in others if not self._reach(each, each.length)]
        snapshot = (same or empty or others)[0]
        if not same:
            self._copy_state(state, snapshot)
        others.remove(snapshot)
        self._snapshots[slot] = [guess, *others, snapshot]

    def before_guesses(self, slot: int = 0) -> None:
        """Makes sure that a slot can return to its present length after the next step. A ring has room for that."""
        if self.shape.recurrent:
            self._copy_state(self._states[slot], self._snapshots[slot][0])

    def begin(self, step: Step) -> None:
        """Raises TernkitError unless every token of `step` takes the next free position of its slot."""
        shape = self.shape
        lengths: dict[int, int] = {}
        for slot, position in zip(step.slots.tolist(), step.positions.tolist(), strict=True):
            continues = 0 <= slot < shape.slots and position == lengths.get(slot, self._states[slot].length)
            require(continues, "a step does not continue its sequences")
            lengths[slot] = position + 1
        for slot, length in lengths.items():
            state = self._states[slot]
            require(length <= shape.capacity, f"the cache holds only {shape.capacity} tokens a sequence")
            require(self._reach(state, state.length) == state.length, "an interrupted step has spoilt the sequence")
            fits = not shape.ring or length - max(0, state.length + 1 - shape.window) <= shape.ring
            require(fits, "a step has more tokens than the window's cache has room for")
        for slot, length in lengths.items():
            self._states[slot].written = max(self._states[slot].written, length)

    def record(self, step: Step) -> None:
        """Appends a step's ids. It is called once the step has run, so that an interrupted one adds none."""
        self._ids[step.slots, step.positions] = step.ids
        lengths = dict(zip(step.slots.tolist(), (step.positions + 1).tolist(), strict=True))
        for slot, length in lengths.items():
            self._states[slot].length = length
            self._snapshot_if_marked(slot)
