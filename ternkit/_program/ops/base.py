"""What an op is, and how one is declared."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, TypeVar, dataclass_transform


@dataclass(frozen=True, eq=False)
class Buffer:
    """An op's result or a program's input: `width` f32 columns, and a row for each token or `selected` token."""

    name: str
    width: int
    selected: bool = False


@dataclass(frozen=True, eq=False)
class Op:
    """One instruction of a program. Each subclass adds its operands as fields."""

    out: Buffer

    # The names of fields, which `_op` sets.
    _reads: ClassVar[list[str] | None] = None
    _weights: ClassVar[list[str]] = []
    _writes: ClassVar[list[str]] = []

    @property
    def reads(self) -> list[Buffer]:
        """The buffers that it reads, in the order of its fields."""
        if self._reads is None:  # a plugin's own op, which is a plain dataclass
            return [value for name, value in vars(self).items() if isinstance(value, Buffer) and name != "out"]
        return [buffer for name in self._reads if (buffer := getattr(self, name))]

    @property
    def weights_read(self) -> list[str]:
        """The names of the weights that it reads and leaves as they are."""
        return self._names_in(self._weights)

    @property
    def weights_written(self) -> list[str]:
        """The names of the weights that it changes in place."""
        return self._names_in(self._writes)

    def _names_in(self, fields: list[str]) -> list[str]:
        names: list[str | None] = []
        for field in fields:
            value = getattr(self, field)
            names += value if isinstance(value, tuple) else [value]
        return [name for name in names if name]


_Op = TypeVar("_Op", bound=Op)


@dataclass_transform(eq_default=False, frozen_default=True)
def _op(reads: str = "", weights: str = "", writes: str = "") -> Callable[[type[_Op]], type[_Op]]:
    """Declares an op: which of its fields hold buffers that it reads, weights that it reads, and weights it changes."""

    def declare(kind: type[_Op]) -> type[_Op]:
        kind._reads = reads.split()
        kind._weights = weights.split()
        kind._writes = writes.split()
        return dataclass(frozen=True, eq=False)(kind)

    return declare
