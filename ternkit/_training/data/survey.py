"""Looks a table over for a new classifier: its labels, the kind of each column, and the scaling that they need."""

import re
from collections import Counter

import numpy as np

from ternkit._base import TernkitError, about, notes, require
from ternkit._networks import MAX_WIDTH
from ternkit._networks.layout import Column, Layout, distinct, word_of
from ternkit._training.data.delimited import Sheet, key_of
from ternkit._training.data.documents import listed
from ternkit._training.data.numbers import is_missing, number_in
from ternkit._training.data.tables import Table

MAX_CATEGORIES = 256  # of a column
_FEW_VALUES = 16  # a column of numbers and words, such as 1, 2 and 3+, may have so many and be of categories
_ENOUGH_ROWS = 20  # to tell that a column's values seldom recur
_LABEL_NAMES = ("target", "class", "y")
_INDEX_NAMES = ("", "id", "index", "unnamed: 0")
_USUAL_SIZE = 4.0  # features up to this many times larger or smaller than 1 train well as they are


def layout_of(table: Table, pixels: int | None) -> Layout | None:
    """What a new model has to remember of `table`, or None if it is plain numbers. An image's `pixels` are raw."""
    sheet = table.sheet
    with about(table.name):
        require(table.values.ndim > 1 and table.values.size, "it holds no rows of features")
        if not sheet:
            values = table.values.reshape(len(table.values), -1)
            require(values.shape[1] <= MAX_WIDTH, f"it has more than {MAX_WIDTH:,} features a row")
            columns = () if pixels else tuple(Column(fill=_mean(column)) for column in values.T)
            is_plain = not np.isnan(values).any()
            layout = Layout(columns, classes=_class_names(table.label_words(None)))
        else:
            require(table.label_column is not None or sheet.width != pixels, "it has no labels to train on")
            label = _label_column(sheet) if table.label_column is None else table.label_column
            others = [column for column in range(sheet.width) if column != label]
            classes = _class_names(table.label_words(label))
            columns = () if pixels else _columns(sheet, others, table.name)
            name = sheet.header[label] if sheet.header else ""
            is_usual = label == sheet.width - 1 or key_of(name) == "label"
            has_gaps = any(np.isnan(sheet.numbers[:, column]).any() for column in others)
            is_plain = is_usual and (bool(pixels) or not (sheet.header or has_gaps))
            layout = Layout(columns, name, None if is_usual else label, classes)
            if classes or (table.label_column is None and (sheet.header or not is_usual)):
                notes.info(f"The labels are column {sheet.name_of(label)}{': ' if classes else '.'}{listed(classes)}")
    return None if is_plain and not layout.classes else layout


def _label_column(sheet: Sheet) -> int:
    """The last column, unless it can hardly hold classes and just one other says by its name or words that it does."""
    last = sheet.width - 1
    if _holds_classes(sheet, last):
        return last
    named = [column for column, name in enumerate(sheet.header) if key_of(name) in _LABEL_NAMES]
    for candidates in (named, list(sheet.words(sheet.first_words))):
        if len(fitting := [column for column in candidates if _holds_classes(sheet, column)]) == 1:
            return fitting[0]
    if len(sheet.numbers) >= _ENOUGH_ROWS and not _has_fractions(sheet.numbers[:, last]):
        notes.warning(f"Warning: column {sheet.name_of(last)} does not look like classes; --label names another.")
    return last


def _holds_classes(sheet: Sheet, column: int) -> bool:
    numbers = sheet.numbers[:, column]
    if column in sheet.first_words:
        count = len(set(sheet.words([column])[column]))
        return count > 1 and not _seldom_recur(count, len(numbers))
    values = np.unique(numbers[np.isfinite(numbers)])
    if len(values) < 2 or _has_fractions(values) or _seldom_recur(len(values), len(numbers)):
        return False
    return len(values) <= _FEW_VALUES or values[-1] < 2 * len(values)


def _seldom_recur(values: int, rows: int) -> bool:
    return rows >= _ENOUGH_ROWS and 2 * values > rows


def _has_fractions(numbers: np.ndarray) -> bool:
    return bool((np.floor(numbers) < numbers).any())


def _class_names(labels: list[str]) -> tuple[str, ...]:
    """The classes, in order. There are none where the labels are whole numbers that can stand for themselves."""
    numbers = {word: number_in(word) for word in set(labels) if not is_missing(word)}
    known = [number for number in numbers.values() if number is not None]
    if len(known) < len(numbers) or any(re.match(r"0\d", word) for word in numbers):
        # Among words, "none" may well be a class.
        return distinct(word for word in labels if word in numbers or word.casefold() == "none")
    whole = all(number.is_integer() for number in known)
    require(whole, "labels must be whole numbers or words; --label names their column")
    return () if all(0 <= number < MAX_WIDTH for number in known) else tuple(map(word_of, sorted(set(known))))


def _columns(sheet: Sheet, chosen: list[int], name: str) -> tuple[Column, ...]:
    words = sheet.words(column for column in chosen if column in sheet.first_words)
    columns = {at: _column(sheet, at, words.get(at)) for at in chosen}
    if categorical := [at for at, column in columns.items() if column.categories]:
        notes.info(f"Read as categories: column {listed(map(sheet.name_of, categorical))}")
    if unused := [at for at, column in columns.items() if not column.used]:
        which = listed(map(sheet.name_of, unused))
        notes.warning(f"Left out of {name}, as empty, like an index, or with words that tell nothing: column {which}")
    require(len(unused) < len(chosen), "it has no column of features")
    return tuple(column for column in columns.values() if column.used or not sheet.header)


def _column(sheet: Sheet, at: int, words: list[str] | None) -> Column:
    name = sheet.header[at] if sheet.header else ""
    numbers = sheet.numbers[:, at]
    present = numbers[~np.isnan(numbers)]
    if words is None:
        is_index = sheet.header and key_of(name) in _INDEX_NAMES and len(np.unique(present)) == len(numbers)
        return Column(name, _mean(numbers), used=bool(len(present) and not is_index))
    counts = Counter(filter(None, words))
    strays = [count for word, count in counts.items() if number_in(word) is None and not is_missing(word)]
    if len(present) >= sum(strays) and (len(counts) > _FEW_VALUES or min(strays, default=1) == 1):
        mostly_numbers = len(present) >= 0.9 * (len(present) + sum(strays)) or len(numbers) < _ENOUGH_ROWS
        if mostly_numbers:
            raise TernkitError(f"{sheet.first_words[at]}; leave a missing one empty")
    if len(set(words)) < 2 or len(counts) > MAX_CATEGORIES or _seldom_recur(len(counts), len(words)):
        return Column(name, used=False)
    return Column(name, categories=distinct(filter(None, words)))


def _mean(numbers: np.ndarray) -> float:
    finite = numbers[np.isfinite(numbers)]
    return float(f"{finite.mean(dtype=np.float64):.7g}") if len(finite) else 0.0


def scaling_of(features: np.ndarray, layout: Layout | None) -> tuple[np.ndarray, np.ndarray] | None:
    """Each feature's mean and variance, or None if they train well as they are. Categories stay 0 or 1."""
    columns = layout.columns if layout else ()
    is_category = np.repeat([bool(column.categories) for column in columns], [column.width for column in columns])
    mean = features.mean(axis=0, dtype=np.float64)
    variance = np.array([column.var(dtype=np.float64) for column in features.T])
    if is_category.any():
        mean[is_category] = 0
        variance[is_category] = 1
    variance[variance == 0] = 1
    spread = np.sqrt(variance)
    are_standard = (np.abs(np.log(spread)) <= np.log(_USUAL_SIZE)).all() and (abs(mean) <= _USUAL_SIZE * spread).all()
    # Pixels share one range, and scaling would magnify the noise of those that are nearly always dark.
    highest = features.max(axis=0)
    span_it = (features.min(axis=0) == 0) & (highest >= 0.95 * highest.max())
    if are_standard or (len(highest) >= _FEW_VALUES and span_it.mean() > 0.5 and 1 <= highest.max() <= 255):
        return None
    require(variance.max() < np.finfo(np.float32).max, "a column's numbers are too large to scale in f32")
    return mean.astype(np.float32), variance.astype(np.float32)
