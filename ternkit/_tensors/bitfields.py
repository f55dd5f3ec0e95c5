"""Integers of mixed widths in one word of up to 64 bits."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from ternkit._base import TernkitError, lazy, require

_INTEGERS = [np.dtype(f"{kind}{size}") for size in (1, 2, 4, 8) for kind in "iu"]


@dataclass(frozen=True)
class BitField:
    """An integer of `bits` bits, stored in two's complement if `signed`, and else as its value plus `zero`."""

    bits: int
    signed: bool = False
    zero: int = 0

    def __post_init__(self) -> None:
        require(1 <= self.bits <= 64, f"a field has 1 to 64 bits, not {self.bits}")
        zeros = 1 if self.signed or self.bits == 64 else 1 << self.bits
        require(0 <= self.zero < zeros, f"{self.zero} cannot stand for zero in {self}")

    @property
    def lowest(self) -> int:
        return -(1 << self.bits - 1) if self.signed else -self.zero

    @property
    def highest(self) -> int:
        return self.lowest + (1 << self.bits) - 1


@dataclass(frozen=True)
class Layout:
    fields: tuple[BitField, ...]
    offsets: tuple[int, ...]  # of each field's lowest bit

    def __post_init__(self) -> None:
        require(self.fields and len(self.fields) == len(self.offsets), "a layout needs fields, and an offset for each")
        require(min(self.offsets) >= 0 and self.bits <= 64, "fields must lie within 64 bits")
        spans = sorted((offset, offset + field.bits) for field, offset in zip(self.fields, self.offsets, strict=True))
        require(all(end <= start for (_, end), (start, _) in pairwise(spans)), "fields must not overlap")

    @classmethod
    def of(cls, fields: Sequence[BitField], first_highest: bool = False) -> "Layout":
        """A layout with the fields side by side, without gaps, down to bit 0."""
        order = -1 if first_highest else 1
        offsets = [*accumulate((field.bits for field in fields[::order]), initial=0)][:-1]
        return cls(tuple(fields), tuple(offsets[::order]))

    @property
    def bits(self) -> int:
        return max(offset + field.bits for field, offset in zip(self.fields, self.offsets, strict=True))

    def pack(self, values: np.ndarray) -> np.ndarray:
        """(..., fields) integers to (...) words, of the smallest unsigned type."""
        fits = values.dtype.kind in "iu" and values.shape[-1:] == (len(self.fields),)
        require(fits, f"a word takes {len(self.fields)} integers, not {values.dtype} {values.shape}")
        rows = values.reshape(-1, len(self.fields))
        kind = np.min_scalar_type((1 << self.bits) - 1)
        words = np.zeros(len(rows), kind)
        for number, (field, offset) in enumerate(zip(self.fields, self.offsets, strict=True)):
            column = rows[:, number].copy()  # contiguous, which makes all that follows many times faster
            for value in (int(column.min(initial=0)), int(column.max(initial=0))):
                if not field.lowest <= value <= field.highest:
                    raise TernkitError(f"{value} does not fit field {number}: {field.lowest} to {field.highest}")
            codes = column.astype(kind, copy=False)  # a negative value wraps around
            codes += field.zero
            codes &= (1 << field.bits) - 1
            codes *= 1 << offset  # numpy does not vectorise shifts of bytes
            words |= codes
        return words.reshape(values.shape[:-1])

    def unpack(self, words: np.ndarray) -> np.ndarray:
        """(...) words to (..., fields) integers, of the smallest type that holds every field's."""
        fits = words.dtype.kind in "iu" and words.min(initial=0) >= 0 and int(words.max(initial=0)) >> self.bits == 0
        require(fits, f"words must be unsigned integers of {self.bits} bits")
        lowest = min(field.lowest for field in self.fields)
        highest = max(field.highest for field in self.fields)
        kind = next(kind for kind in _INTEGERS if np.iinfo(kind).min <= lowest and highest <= np.iinfo(kind).max)
        flat = words.ravel().astype(np.uint64)
        values = np.empty((words.size, len(self.fields)), kind)
        for number, (field, offset) in enumerate(zip(self.fields, self.offsets, strict=True)):
            codes = flat >> offset & (1 << field.bits) - 1
            sign = -field.lowest if field.signed else 0  # flipping this bit makes two's complement a code with a zero
            values[:, number] = ((codes ^ sign) - (sign + field.zero)).astype(kind)
        return values.reshape(*words.shape, len(self.fields))


@dataclass(frozen=True)
class View:
    """An integer as pieces of `width` bits, lowest first. The last may be narrower, and has the sign if there is one.

    Unsigned pieces have `zero` taken off.
    """

    whole: BitField
    width: int
    zero: int = 0

    @lazy
    def pieces(self) -> Layout:
        piece = BitField(self.width, zero=self.zero)
        count, rest = divmod(self.whole.bits - 1, self.width)
        last = BitField(rest + 1, self.whole.signed, 0 if self.whole.signed else self.zero)
        return Layout.of([piece] * count + [last])

    def split(self, values: np.ndarray) -> np.ndarray:
        return self.pieces.unpack(Layout.of([self.whole]).pack(values[..., None]))

    def concatenate(self, pieces: np.ndarray) -> np.ndarray:
        words = self.pieces.pack(pieces)
        return Layout.of([self.whole]).unpack(words)[..., 0] if self.whole.lowest else words
