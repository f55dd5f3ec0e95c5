"""Numbers as people write them in tables: with either decimal mark, thousands, a currency, or a word for none."""

import math
import re
from array import array

import numpy as np

from ternkit._base import require

_MISSING = re.compile(r"|n/?a|nan|null|none|<na>|[?.\u2013\u2014]|-+|#n/a|#name\?|#[a-z/0]+!", re.IGNORECASE)
_ORNAMENTS = re.compile(r"[$€£¥]\s*|\s*[$€£¥%]$|(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
# With a decimal mark as well, or with several of them, a mark can only be between thousands.
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(?:(?:\1\d{3})+|(?:\1\d{3})*(?!\1)[.,]\d*)")
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x2212: ord("-")}  # full width, and the minus
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell.strip()))


def _plain(cell: str) -> str:
    """A number without its currency, per cent sign or marks of thousands."""
    text = _ORNAMENTS.sub("", cell.strip() if cell.isascii() else cell.strip().translate(_TO_ASCII))
    grouped = _THOUSANDS.fullmatch(text)
    return text.replace(grouped[1], "") if grouped else text


def number_in(cell: str) -> float | None:
    """A cell's number, with a lone mark taken as the decimal one. None for a word, and for a missing number."""
    try:
        number = float(_plain(cell).replace(",", "."))
    except ValueError:
        return None
    return None if math.isnan(number) else number


class Numbers:
    """Gathers a file's numbers. Whether `1,234` has a decimal mark or thousands is told by all the others."""

    def __init__(self, name: str, separator: str) -> None:
        self._name = name
        self._values = array("f")
        self._may_group = ",." if separator == ";" else ","  # semicolons come from where a point groups thousands
        self._decimal: dict[str, str] = {}  # by mark, the first number in which it is surely the decimal one
        self._doubtful: dict[str, tuple[str, array[int]]] = {}  # the first in which it may not be, and where all are
        self.words: dict[int, str] = {}  # by column, the first cell that is neither a number nor missing

    def add(self, line: int, cells: list[str]) -> None:
        """Adds a row, with NaN for each cell that is no number."""
        joined = "".join(cells)
        marks_are_known = "," not in joined and ("." in self._decimal or "." not in joined)
        start = len(self._values)
        while (column := len(self._values) - start) < len(cells):
            if marks_are_known:
                try:
                    self._values.extend(map(float, cells[column:]))
                    return
                except ValueError:  # those before the cell have been added
                    column = len(self._values) - start
            self._values.append(self._number(line, column, cells[column]))

    def _number(self, line: int, column: int, cell: str) -> float:
        text = _plain(cell)
        try:
            number = float(text.replace(",", "."))
        except ValueError:
            if column not in self.words and not is_missing(cell):
                self.words[column] = f"line {line}, column {column + 1}: {cell[:40]!r} is not a number"
            return math.nan
        mark = "," if "," in text else "."
        if mark in text and mark not in self._decimal:
            example = f"{cell[:40]!r} in line {line}"
            if mark in self._may_group and _EITHER.fullmatch(cell.strip(" $€£¥%")):
                self._doubtful.setdefault(mark, (example, array("q")))[1].append(len(self._values))
            else:
                self._decimal[mark] = example
        return number

    def finish(self, width: int) -> np.ndarray:
        """f32 (rows, width)."""
        values = np.frombuffer(self._values, np.float32)
        doubtful = {mark: found for mark, found in self._doubtful.items() if mark not in self._decimal}
        examples = " and ".join([*self._decimal.values(), *(example for example, _ in doubtful.values())])
        remedy = "write decimal points, no thousands, and commas between"
        differ = f"{self._name}: {examples} have different decimal marks; {remedy}"
        require(len(self._decimal) < 2, differ)
        for _, where in doubtful.values():
            require(self._decimal, f"{self._name}: {examples} may be a decimal or thousands; {remedy}")
            # The other mark is the decimal one, so this groups thousands, in columns that have no fractions.
            indices = np.frombuffer(where, np.int64)
            values[indices] = np.round(values[indices] * 1000)
            columns = values.reshape(-1, width)[:, np.unique(indices % width)]
            require(not (np.floor(columns) < columns).any(), differ)
        return values.reshape(-1, width)
