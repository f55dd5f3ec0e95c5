"""Rows of numbers as programs and spreadsheets write them: CSV with any usual separator and decimal mark."""

import csv
import re
from array import array
from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from ternkit._base import TernkitError, notes, require
from ternkit._text.input import Input

_LINES_SAMPLED = 32  # to find the separator
_Row = tuple[int, list[str]]  # a line's number, and its cells


def read_numbers(data: Input) -> tuple[list[str], np.ndarray]:
    """Reads the header's names, if any, in lower case, and the numbers as f32 (rows, columns)."""
    separator, rows = _rows(data)
    first = next(rows, None)
    if not first:
        raise TernkitError(f"{data}: it holds no rows")
    names = [cell.strip().lower() for cell in first[1]]
    header = names if "label" in names or not any(map(_is_number, names)) else []
    if header and not header[0]:
        notes.warning(f"Warning: the first column of {data} has no name, like an index, but is read as a feature.")
    if len(names) > 3 and names == list(map(str, range(len(names)))):
        notes.warning(f"Warning: the first row of {data} looks like the columns' numbers, but is read as data.")

    values = array("f")
    marks = _DecimalMarks(data, separator)
    for line, cells in rows if header else chain([first], rows):
        if len(cells) != len(names):
            raise TernkitError(f"{data}: line {line} has {len(cells)} columns, but line {first[0]} has {len(names)}")
        try:
            values.extend(map(float, marks.as_points(line, cells)))
        except ValueError:
            column, cell = next((i, cell) for i, cell in enumerate(cells, 1) if not _is_number(cell))
            raise TernkitError(f"{data}: line {line}, column {column}: {cell[:40]!r} is not a number") from None
    marks.require_unambiguous()
    return header, np.frombuffer(values, np.float32).reshape(-1, len(names))


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True


def _rows(data: Input) -> tuple[str, Iterator[_Row]]:
    """The separator, and the rows that are not blank."""
    lines = data.lines()
    start = list(islice(lines, _LINES_SAMPLED))
    if start and (declared := re.fullmatch(r'"?sep=([^\w"\n])"?\W*', start[0], re.IGNORECASE)):
        separator = declared[1]
        start[0] = ""
    else:  # not from a header, whose names may hold any separator
        filled = [line for line in start if re.search(r"\w", line)]
        separator = _separator(filled[:2][-1] if filled else "")
    return separator, _cells(data, chain(start, lines), separator)


def _separator(row: str) -> str:
    """Guesses the separator. A comma may be a decimal mark, or have blanks after it, so the others come first."""
    if found := re.search(r"[;|]", row) or re.search(r"(?<=[^,\s])\t(?=\s*[^,\s])", row):
        return found[0]
    return " " if "," not in row and len(row.split()) > 1 else ","


def _cells(data: Input, lines: Iterator[str], separator: str) -> Iterator[_Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise TernkitError(f"{data}: line {reader.line_num}: {error}") from None


class _DecimalMarks:
    """Tells decimal commas and points from those between thousands, by the numbers of the whole file."""

    _GROUPED = re.compile(r"\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*")

    def __init__(self, data: Input, separator: str) -> None:
        self._data = data
        self._first: dict[str, str] = {}  # the first number with each mark
        # Semicolons come from where a point groups thousands.
        self._in_doubt = {",", "."} if separator == ";" else {","}

    def as_points(self, line: int, cells: list[str]) -> list[str]:
        joined = "".join(cells)
        for mark in ",.":
            if mark in joined and (mark in self._in_doubt or mark not in self._first):
                marked = [cell for cell in cells if mark in cell]
                self._first.setdefault(mark, f"{marked[0][:40]!r} in line {line}")
                if not all(map(self._GROUPED.fullmatch, marked)):
                    self._in_doubt.discard(mark)
        return [cell.replace(",", ".") for cell in cells] if "," in joined else cells

    def require_unambiguous(self) -> None:
        examples = " and ".join(self._first.values())
        remedy = "write decimal points, no thousands, and commas between"
        require(len(self._first) < 2, f"{self._data}: {examples} have different decimal marks; {remedy}")
        ambiguous = self._in_doubt.intersection(self._first)
        require(not ambiguous, f"{self._data}: {examples} may be a decimal or thousands; {remedy}")
