"""Training data as numbered examples, and the order in which a run meets them."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from ternkit._base import require
from ternkit._program import Step

_MOST_HELD_OUT = 4096  # tokens or rows
_MOST_CONVERSATIONS_HELD_OUT = 32

Part = tuple[np.ndarray, np.ndarray]  # a sequence's ids, and whether each counts as a target


@dataclass(frozen=True)
class Batch:
    step: Step
    classes: np.ndarray  # (tokens, k): what should follow each token, or each example's label
    weights: np.ndarray  # (tokens, k): a row adds up to 1, or to 0 if it does not count

    def with_targets(self, total: float) -> Step:
        """The step with one more input (tokens, 2k): the classes, then the weights divided by `total`."""
        targets = np.concatenate([self.classes, self.weights / total], axis=1).astype(np.float32)
        return replace(self.step, inputs=(*self.step.inputs, targets))


class Examples(ABC):
    """Training data as numbered examples, from which batches are made."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __str__(self) -> str:
        """What the data was taken for, and how much of it there is."""

    @abstractmethod
    def batch(self, numbers: Sequence[int], shifts: Sequence[float]) -> Batch:
        """The examples with these `numbers`. `shifts`, from 0 to 1, move the cuts of a text from epoch to epoch."""

    @abstractmethod
    def split(self) -> tuple["Examples", "Examples | None"]:
        """The examples to train on and, if there are enough, those held out."""

    @abstractmethod
    def _arrays(self) -> list[np.ndarray]: ...

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays())

    def digest(self) -> str:
        digest = hashlib.sha256()
        for array in self._arrays():
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def in_order(self, size: int) -> list[Batch]:
        return [self.batch(range(at, min(at + size, len(self))), [0] * size) for at in range(0, len(self), size)]

    def shuffled(self, seed: int, position: int, size: int) -> Batch:
        """The batch at `position` in an endless series of epochs. That and the seed are a run's whole random state."""
        numbers = []
        shifts = []
        for at in range(position, position + size):
            epoch, place = divmod(at, len(self))
            order, shift = _epoch(seed, epoch, len(self))
            numbers.append(order[place])
            shifts.append(shift)
        return self.batch(numbers, shifts)


@lru_cache(2)
def _epoch(seed: int, epoch: int, count: int) -> tuple[np.ndarray, float]:
    """The order of the examples, and the shift of a text's cuts."""
    random = np.random.default_rng([seed, epoch])
    return random.permutation(count), random.random()


def sequences(parts: Sequence[Part]) -> Batch:
    """A next-token batch."""
    lengths = [len(ids) - 1 for ids, _ in parts]
    positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
    slots = np.arange(len(parts), dtype=np.int32).repeat(lengths)
    rows = np.arange(len(positions), dtype=np.int32)
    step = Step(np.concatenate([ids[:-1] for ids, _ in parts]), slots, positions, rows)
    classes = np.concatenate([ids[1:] for ids, _ in parts])
    weights = np.concatenate([counted[1:] for _, counted in parts]).astype(np.float32)
    return Batch(step, classes[:, None], weights[:, None])


@dataclass
class Windows(Examples):
    """A text's ids, cut into examples of `context` tokens."""

    ids: np.ndarray
    context: int
    shifting: bool = True  # spares a window, so that the cuts can move

    def __post_init__(self) -> None:
        require(len(self.ids) > 1, "the text has fewer than two tokens")

    def __len__(self) -> int:
        return max(1, (len(self.ids) - 1) // self.context - int(self.shifting))

    def __str__(self) -> str:
        return f"{len(self.ids):,} tokens of plain text"

    def batch(self, numbers: Sequence[int], shifts: Sequence[float]) -> Batch:
        slack = max(0, len(self.ids) - len(self) * self.context)
        starts = [number * self.context + int(shift * slack) for number, shift in zip(numbers, shifts, strict=False)]
        windows = (self.ids[start : start + self.context + 1] for start in starts)
        return sequences([(ids, np.ones(len(ids))) for ids in windows])

    def split(self) -> tuple[Examples, Examples | None]:
        held = min(len(self.ids) // 20, max(_MOST_HELD_OUT, self.context) + 1)
        if held < 2:
            return self, None
        return Windows(self.ids[:-held], self.context), Windows(self.ids[-held:], self.context, shifting=False)

    def _arrays(self) -> list[np.ndarray]:
        return [self.ids]


def hold_out(count: int, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The numbers to keep, and to hold out: a random tenth, the same in every run."""
    order = np.random.default_rng(0).permutation(count)
    held = min(count // 10, most)
    return order[held:], order[:held]


@dataclass
class Conversations(Examples):
    parts: list[Part]
    sizes: Sequence[int] = ()  # how many of the parts each conversation has; without them, one

    def __post_init__(self) -> None:
        self.sizes = self.sizes or [1] * len(self.parts)

    def __len__(self) -> int:
        return len(self.parts)

    def __str__(self) -> str:
        return f"{len(self.sizes):,} conversations" + (f" as {len(self):,} examples" * (len(self) > len(self.sizes)))

    def batch(self, numbers: Sequence[int], shifts: Sequence[float]) -> Batch:
        return sequences([self.parts[number] for number in numbers])

    def split(self) -> tuple[Examples, Examples | None]:
        """A conversation's parts stay together, because each repeats the replies of those before it."""
        starts = np.cumsum([0, *self.sizes])
        kept, held = (
            Conversations(
                [part for i in chosen for part in self.parts[starts[i] : starts[i + 1]]],
                [self.sizes[i] for i in chosen],
            )
            for chosen in hold_out(len(self.sizes), _MOST_CONVERSATIONS_HELD_OUT)
        )
        return kept, held or None

    def _arrays(self) -> list[np.ndarray]:
        return [array for part in self.parts for array in part]


@dataclass
class Rows(Examples):
    features: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __str__(self) -> str:
        return f"{len(self):,} rows of {self.features.shape[1]:,} features"

    def batch(self, numbers: Sequence[int], shifts: Sequence[float]) -> Batch:
        chosen = list(numbers)
        return Batch(Step.of_rows(self.features[chosen]), self.labels[chosen, None], np.ones((len(chosen), 1)))

    def split(self) -> tuple[Examples, Examples | None]:
        kept, held = hold_out(len(self), _MOST_HELD_OUT)
        return Rows(self.features[kept], self.labels[kept]), Rows(self.features[held], self.labels[held]) or None

    def _arrays(self) -> list[np.ndarray]:
        return [self.features, self.labels]
