"""CSV as programs and spreadsheets write it: with any usual separator, and perhaps a header and a title above that."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice

from ternkit._base import TernkitError, notes, progress_bar, require
from ternkit._networks.layout import word_of
from ternkit._text.input import Input
from ternkit._training.data.numbers import Numbers, is_missing, number_in

_ROWS_SAMPLED = 64  # to find the separator and the header
_Row = tuple[int, list[str]]  # a line's number, and its cells


def key_of(name: str) -> str:
    """A column's name as it is compared: without letter case, and with any blanks and underscores as one space."""
    return word_of(name.replace("_", " ")).casefold()


class Sheet:
    """A CSV's `header`, which may be empty, and its `numbers` as f32 (rows, columns) with NaN for all other cells.

    Words would take many times the memory, so the file is read again for the columns whose `words` are wanted.
    """

    def __init__(self, data: Input) -> None:
        self._data = data.rereadable()
        self._words: dict[int, list[str]] = {}
        size = self._data.path.stat().st_size if self._data.piped is None else len(self._data.piped)
        with progress_bar("Reading", size) as advance:
            separator, rows = _rows(self._data, advance)
            sample = list(islice(rows, _ROWS_SAMPLED))
            require(sample, f"{data}: it holds no rows")
            start, header, self.width = _heading([cells for _, cells in sample])
            require(start < len(sample), f"{data}: it holds no rows of features")
            self._start = start
            first_line, first = sample[start if header is None else header]
            self.header = [] if header is None else [word_of(cell) for cell in first[: self.width]]
            numbers = Numbers(str(data), separator)
            for line, cells in chain(sample[start:], rows):
                if len(cells) != self.width and not _length(cells) <= self.width < len(cells):
                    expected = "the others have" if line == first_line else f"line {first_line} has"
                    raise TernkitError(f"{data}: line {line} has {len(cells)} columns, but {expected} {self.width}")
                numbers.add(line, cells[: self.width])
        self.numbers = numbers.finish(self.width)
        self.first_words = numbers.words  # by column, a message about its first cell that is no number

        if skipped := [str(line) for at, (line, _) in enumerate(sample[:start]) if at != header]:
            notes.info(f"Left out of {data}, as a title or units: line {', '.join(skipped)}")
        if self.width > 3 and header is None and sample[start][1] == list(map(str, range(self.width))):
            notes.warning(f"Warning: the first row of {data} looks like the columns' numbers, but is read as data.")

    def words(self, columns: Iterable[int]) -> dict[int, list[str]]:
        """The cells of these columns."""
        columns = list(columns)
        if new := {column: list[str]() for column in columns if column not in self._words}:
            shared = lru_cache(1 << 16)(word_of)  # so that a word that recurs is one object
            for _, cells in islice(_rows(self._data)[1], self._start, None):
                for column, words in new.items():
                    words.append(shared(cells[column]) if column < len(cells) else "")
            is_same = all(len(words) == len(self.numbers) for words in new.values())
            require(is_same, f"{self._data} has changed while it was being read")
            self._words |= new
        return {column: self._words[column] for column in columns}

    def name_of(self, column: int) -> str:
        """For messages."""
        return repr(self.header[column][:40]) if self.header and self.header[column] else str(column + 1)


def _rows(data: Input, advance: Callable[[float], None] = lambda size: None) -> tuple[str, Iterator[_Row]]:
    """The separator, and the rows that are not blank."""
    lines = data.lines()
    start = list(islice(lines, _ROWS_SAMPLED))
    if start and (declared := re.fullmatch(r'"?sep=([^\w"\n])"?\W*', start[0], re.IGNORECASE)):
        separator = declared[1]
        start[0] = ""
    else:  # not from the first lines: a title or a header may hold any separator
        filled = [line for line in start if re.search(r"\w", line)] or [""]
        separator = Counter(map(_separator, reversed(filled[len(filled) // 2 :]))).most_common(1)[0][0]

    def counted() -> Iterator[str]:
        for line in chain(start, lines):
            advance(len(line))
            yield "" if line.startswith("```") else line  # Markdown's fence, which is copied with a table

    return separator, _cells(data, counted(), separator)


def _separator(row: str) -> str:
    """Guesses the separator. A comma may be a decimal mark, or have blanks after it, so the others come first."""
    row = re.sub(r'"[^"]*"', "x", row)
    if found := re.search(r"[;|]", row) or re.search(r"(?<=[^,\s])\t(?=\s*[^,\s])", row):
        return found[0]
    return " " if "," not in row and len(row.split()) > 1 else ","


def _cells(data: Input, lines: Iterator[str], separator: str) -> Iterator[_Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            if _length(cells):
                yield reader.line_num, cells
    except csv.Error as error:
        raise TernkitError(f"{data}: line {reader.line_num}: {error}") from None


def _length(cells: list[str]) -> int:
    """Without the empty cells at the right."""
    length = len(cells)
    while length and not cells[length - 1].strip():
        length -= 1
    return length


def _heading(rows: list[list[str]]) -> tuple[int, int | None, int]:
    """From a table's first rows: where its data starts, which row before that is its header, and its width."""
    body = rows[len(rows) // 2 :]
    width = max(Counter(map(_length, body)).items(), key=lambda item: item[::-1])[0]  # the commonest
    header = None
    most = width // 2  # names; a title has no more
    start = 0
    while start < len(rows) and _is_heading(rows[start], rows[start + 1 :], width, header is not None):
        names = len({cell.strip() for cell in rows[start]} - {""})
        if names > most and len(rows[start]) >= width:
            header = start
            most = names
        start += 1
    if header is not None:
        return start, header, max(_length(rows[header]), min(width, len(rows[header])))
    return start, None, max([width, *map(_length, rows[start : start + 1])])


def _is_heading(row: list[str], below: list[list[str]], width: int, has_header: bool) -> bool:
    """Whether a row at the top is a title, a header or a row of units, and so no data."""
    numbers = [number for number in map(number_in, row) if number is not None]
    words = {at: cell.strip() for at, cell in enumerate(row) if number_in(cell) is None and not is_missing(cell)}
    recurring = [at for at, word in words.items() if any(word == cell.strip() for cell in _column(below, at))]
    if not numbers:
        if has_header:  # units, unless the whole table is of words
            return not recurring and any(number_in(cell) is not None for cell in chain(*below[:1]))
        return 2 * len(recurring) < len(words)
    if has_header or recurring or not words:
        return False
    if len(row) < width or _length(row) <= width // 2 or "label" in map(key_of, words.values()):
        return True
    # Names may be numbers, such as years, or those that pandas gives.
    over_numbers = any(_are_numbers(_column(below, at)) for at in words)
    rising = len(numbers) > 1 and numbers == [numbers[0] + step for step in range(len(numbers))]
    return rising and (over_numbers or (numbers[0] == 0 and len(numbers) > 2))


def _column(rows: list[list[str]], at: int) -> list[str]:
    return [row[at] for row in rows if at < len(row) and not is_missing(row[at])]


def _are_numbers(cells: list[str]) -> bool:
    return bool(cells) and all(number_in(cell) is not None for cell in cells)
