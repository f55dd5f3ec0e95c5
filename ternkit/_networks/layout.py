"""What a classifier remembers of the table that it was made for, and how raw columns become its features."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from ternkit._base import TernkitError, notes, require

UNKNOWN = -1  # the place of a word that is not listed


class Column(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A column of numbers, which is one feature, or of `categories`, which is a feature of 0 or 1 for each."""

    name: str = ""
    fill: Annotated[float, msgspec.Meta(ge=-3.4e38, le=3.4e38)] = 0.0  # stands for a missing number
    categories: tuple[str, ...] = ()
    used: bool = True  # a table without a header has to keep the place of a column that is left out

    @property
    def width(self) -> int:
        return (len(self.categories) or 1) * self.used


class Layout(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    columns: tuple[Column, ...] = ()  # none: the features are raw
    label: str = ""  # the name of the labels' column
    # That column's place among the others, unless it was the last or is called `label`.
    label_at: Annotated[int, msgspec.Meta(ge=0)] | None = None
    classes: tuple[str, ...] = ()  # none: a class is called by its number

    def features(self, cells: Sequence[np.ndarray | Sequence[str]], report: bool = True) -> np.ndarray:
        """f32 (rows, features), from each column's words, or from its numbers with NaN for a missing one."""
        features = np.zeros((len(cells[0]), sum(column.width for column in self.columns)), np.float32)
        at = 0
        filled = 0
        unknown: list[str] = []
        for column, values in zip(self.columns, cells, strict=True):
            if column.categories:
                found = places(values, column.categories)
                known = np.flatnonzero(found != UNKNOWN)
                features[known, at + found[known]] = 1
                unknown += [word for word, place in zip(values, found, strict=True) if word and place == UNKNOWN]
            elif column.used:
                missing = np.isnan(values)
                features[:, at] = np.where(missing, column.fill, values)
                filled += missing.sum()
            at += column.width
        if report and filled:
            notes.warning(f"{filled:,} numbers are missing, and each is taken as its column's mean in training.")
        if report and unknown:
            notes.warning(f"{len(unknown):,} categories, such as {unknown[0][:40]!r}, are new, and count as missing.")
        return features

    def features_of_rows(self, rows: Any, report: bool = True) -> np.ndarray:
        """Like `features`, from raw rows with the stored order of columns. A data frame's names count if it has all."""
        names = [column.name for column in self.columns]
        if set(names) <= set(getattr(rows, "columns", ())):
            rows = rows[names]
        x = rows if isinstance(rows, np.ndarray) else np.array(rows, object)
        fits = x.ndim == 2 and x.shape[1] == len(names)
        require(fits, f"features must have shape (batch, {len(names)}), not {x.shape}")
        cells: list[np.ndarray | list[str]] = []
        for number, (column, values) in enumerate(zip(self.columns, x.T, strict=True), 1):
            if column.categories or not column.used:
                cells.append(list(map(word_of, values)))
                continue
            try:
                require(x.dtype.kind in "biufOU", "features must be numbers")
                with np.errstate(over="ignore"):  # what f32 cannot hold becomes infinite, and is refused later
                    cells.append(values.astype(np.float32))
            except (TypeError, ValueError, OverflowError):
                raise TernkitError(f"column {column.name or number!r} must hold numbers") from None
        return self.features(cells, report)


def have_same_meaning(first: Layout | None, second: Layout | None) -> bool:
    """Whether two models' features and classes stand for the same, as far as both have names for them."""
    ours, theirs = (layout or Layout() for layout in (first, second))
    a, b = ([(c.name, c.categories) for c in layout.columns if c.used] for layout in (ours, theirs))
    are_named = all(any(name or categories for name, categories in columns) for columns in (a, b))
    return ours.classes == theirs.classes and (a == b or not are_named)


def word_of(cell: object) -> str:
    """A category or a label as it is stored: on one line, with accents composed. A missing one is empty."""
    if isinstance(cell, float | np.floating):
        return "" if np.isnan(cell) else str(cell).removesuffix(".0")
    return "" if cell is None else unicodedata.normalize("NFC", " ".join(str(cell).split()))


def _folded(word: str) -> str:
    """A word without the differences of typing: letter case, full width, and a full stop."""
    return unicodedata.normalize("NFKC", word).casefold().removesuffix(".")


def distinct(words: Iterable[str]) -> tuple[str, ...]:
    """The different words in order, each as it is most often typed. Single letters, as `a` and `A`, stay apart."""
    spellings: dict[str, str] = {}
    for word, _ in Counter(words).most_common():
        spellings.setdefault(_folded(word) if len(word) > 1 else word, word)
    return tuple(sorted(spellings.values()))


def places(words: Iterable[str], listed: Sequence[str]) -> np.ndarray:
    """Where each word is listed, in this spelling or else in another, or `UNKNOWN`."""
    exact = {word: place for place, word in enumerate(listed)}
    folded = {_folded(word): place for word, place in exact.items()}
    return np.array([exact[w] if w in exact else folded.get(_folded(w), UNKNOWN) for w in words], np.int32)
