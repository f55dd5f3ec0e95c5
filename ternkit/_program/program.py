"""A program is a flat list of ops over named buffers; a step is one set of inputs for it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ternkit._program.ops import Buffer, Op
from ternkit._tensors import Tensor


@dataclass(frozen=True, eq=False)
class Program:
    """Ops in the order in which they run, with the weights that they name."""

    ops: tuple[Op, ...]
    weights: Mapping[str, Tensor]
    inputs: tuple[Buffer, ...]  # filled from the step
    output: Buffer
    chunk: int = 0  # if not 0, consecutive ops on selected rows may take this many rows at a time


@dataclass(frozen=True)
class Step:
    """The tokens of one run of a program, as int32 arrays. Those of one sequence are in the order of position."""

    ids: np.ndarray
    slots: np.ndarray  # each token's sequence, as a slot of the cache
    positions: np.ndarray
    rows: np.ndarray  # the tokens that need a result, ascending
    inputs: tuple[np.ndarray, ...] = ()  # f32 (tokens, width) for each of the program's inputs

    @classmethod
    def of_sequence(cls, ids: np.ndarray, start: int, outputs: int, slot: int = 0) -> "Step":
        """A step that continues one sequence at position `start`, and asks for its last `outputs` rows."""
        order = np.arange(len(ids), dtype=np.int32)
        slots = np.full(len(ids), slot, np.int32)
        return cls(np.ascontiguousarray(ids, np.int32), slots, order + start, order[len(ids) - outputs :])

    @classmethod
    def of_sequences(cls, sequences: Sequence[np.ndarray]) -> "Step":
        """A step of whole sequences, each in a slot of its own, that asks for their last rows."""
        lengths = [len(ids) for ids in sequences]
        slots = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
        return cls(np.concatenate(sequences, dtype=np.int32), slots, positions, np.cumsum(lengths, dtype=np.int32) - 1)

    def part(self, start: int, end: int) -> "Step":
        """Its tokens from `start` up to `end`, as a step of their own."""
        cut = slice(start, end)
        rows = self.rows[(self.rows >= start) & (self.rows < end)] - start
        return Step(self.ids[cut], self.slots[cut], self.positions[cut], rows, tuple(x[cut] for x in self.inputs))

    @classmethod
    def of_rows(cls, *inputs: np.ndarray) -> "Step":
        """A step of float inputs and no tokens, all of whose rows need a result."""
        order = np.arange(len(inputs[0]), dtype=np.int32)
        zeros = np.zeros_like(order)
        return cls(zeros, zeros, order, order, tuple(np.ascontiguousarray(x, np.float32) for x in inputs))


def with_buffers(op: Op, new: Callable[[Buffer], Buffer]) -> Op:
    """A copy of `op` that reads `new(buffer)` in place of each buffer."""
    return replace(op, **{name: new(old) for name in op._reads or () if (old := getattr(op, name))})


def with_weights(op: Op, new: Callable[[str], Any]) -> Op:
    """A copy of `op` that reads the weight called `new(name)` in place of each that it reads."""
    return replace(op, **{name: new(old) for name in op._weights if (old := getattr(op, name))})
