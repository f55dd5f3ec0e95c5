"""A classifier's data: its features and labels, from a CSV or an .npz."""

import math
import zipfile
from collections import Counter
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from ternkit._base import TernkitError, about, notes, require, require_memory
from ternkit._networks import MAX_WIDTH
from ternkit._networks.cnn import Image
from ternkit._networks.layout import UNKNOWN, Layout, places, word_of
from ternkit._runtime.runtime import image_rows
from ternkit._text.input import Input
from ternkit._training.data.delimited import Sheet, key_of
from ternkit._training.data.documents import listed
from ternkit._training.data.numbers import is_missing, number_in

SUFFIXES = (".csv", ".tsv", ".npz")
MAX_INFLATION = 200  # times the size of an .npz, for an array of more than...
MAX_INFLATED = 1 << 30  # ...these bytes. Deflate reaches 1000 on zeros.
UNLABELLED = -2  # the class of a row without a label. That of a label which the model does not know is `UNKNOWN`.
_LONGEST_HEADER = 1 << 14  # of a .npy; numpy reads none above 10,000 bytes


@dataclass(frozen=True)
class Table:
    name: str
    values: np.ndarray  # f32 (rows, ...). A CSV's has all its columns, and NaN for what is no number
    labels: np.ndarray | None = None  # of an .npz: f32, or strings
    sheet: Sheet | None = None  # of a CSV
    label_column: int | None = None  # the one that --label names, or that is named `label`

    def rows(
        self, width: int | None = None, image: Image | None = None, layout: Layout | None = None, report: bool = True
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """f32 features (rows, width) for a model with this `layout`, and int32 classes if there are labels."""
        layout = layout or Layout()
        with about(self.name):
            require(self.values.ndim > 1 and self.values.size, "it holds no rows of features")
            if self.sheet:
                columns, label = self._matched(self.sheet, width, layout, report)
                features = _features(self.sheet, columns, layout, report)
            else:
                label = None
                features = image_rows(self.values, image) if image else self.values.reshape(len(self.values), -1)
                features = layout.features_of_rows(features, report) if layout.columns else features
            found = features.shape[1]
            require(found, "it holds no rows of features")
            require(width in (None, found), f"it has {found} features a row, but the model takes {width}")
            _require_rows(np.isfinite(features).all(axis=1), "a feature is NaN, or infinite in f32")
            if label is None and self.labels is None:
                return features, None
            classes = self._classes(label, layout)
            require(len(classes) == len(features), "it does not have one label a row")
            return features, None if (classes == UNLABELLED).all() else classes

    def label_words(self, column: int | None) -> list[str]:
        """The labels as they are written, in a CSV's `column` or in an .npz."""
        if self.sheet and column is not None:
            return self.sheet.words([column])[column]
        return [] if self.labels is None else list(map(word_of, self.labels.ravel()))

    def _classes(self, column: int | None, layout: Layout) -> np.ndarray:
        if layout.classes:
            words = self.label_words(column)
            spelt = {word: word if word in layout.classes else _as_number(word) for word in set(words)}
            classes = places(map(spelt.__getitem__, words), layout.classes)
            classes[[row for row in np.flatnonzero(classes == UNKNOWN) if is_missing(words[row])]] = UNLABELLED
            return classes
        if self.sheet and column is not None:
            fault = self.sheet.first_words.get(column)
            require(not fault, f"{fault}, and this model's classes have no names")
            labels = self.values[:, column]
        else:
            assert self.labels is not None
            require(self.labels.dtype.kind == "f", "its labels are words, and this model's classes have no names")
            labels = self.labels.ravel()
        missing = np.isnan(labels)
        is_whole = (labels >= 0) & (labels < MAX_WIDTH) & (labels == np.floor(labels))
        _require_rows(is_whole | missing, f"labels must be whole numbers from 0 to {MAX_WIDTH - 1}")
        return np.where(missing, UNLABELLED, labels).astype(np.int32)

    def _matched(self, sheet: Sheet, width: int | None, layout: Layout, report: bool) -> tuple[list[int], int | None]:
        """The sheet's column for each of the model's, and that of the labels."""
        keys = list(map(key_of, sheet.header))
        wanted = [key_of(column.name) for column in layout.columns]
        label = self.label_column
        if label is not None and keys and keys[label] == "label" and "label" in wanted:  # it was a feature
            label = None
        if label is None and layout.label and keys.count(key_of(layout.label)) == 1:
            label = keys.index(key_of(layout.label))
        others = [column for column in range(sheet.width) if column != label]
        by_name = {keys[column]: column for column in others} if keys else {}
        counts = Counter(keys[column] for column in others) if keys else Counter()
        if any(wanted) and len(set(wanted)) == len(wanted) and all(counts[key] == 1 for key in wanted):
            columns = [by_name[key] for key in wanted]
            if report and (spare := sorted(set(others) - set(columns))):
                notes.info(f"Not used of {self.name}: column {listed(map(sheet.name_of, spare))}")
            return columns, label

        count = len(wanted) or width
        if label is None and len(others) != count:
            label = others.pop(min(len(others) - 1, sheet.width if layout.label_at is None else layout.label_at))
        found = [keys[column] for column in others] if keys else []
        if any(wanted) and found != wanted:
            absent = listed(repr(c.name) for c, key in zip(layout.columns, wanted, strict=True) if key not in by_name)
            fault = f"it lacks the column {absent}" if absent else "it has a column's name twice"
            in_place = all(key == theirs for key, theirs in zip(wanted, found, strict=False) if key in by_name)
            require(not keys or (in_place and len(others) == count), fault)
            if report and len(others) == count:
                notes.warning(f"Columns go by their order, as {self.name} does not have the model's names: {absent}")
        require(not wanted or len(others) == count, f"it has {len(others)} columns of features, but the model {count}")
        if report and not wanted and keys and not keys[0]:
            notes.warning(f"Warning: the first column of {self.name} has no name, like an index, but is a feature.")
        return others, label


def _features(sheet: Sheet, columns: list[int], layout: Layout, report: bool) -> np.ndarray:
    if not layout.columns:
        _require_numbers(sheet, columns)
        return sheet.numbers.take(columns, axis=1)
    pairs = list(zip(columns, layout.columns, strict=True))
    _require_numbers(sheet, [at for at, column in pairs if column.used and not column.categories])
    words = sheet.words(at for at, column in pairs if column.categories)
    return layout.features([words.get(at, sheet.numbers[:, at]) for at in columns], report)


def _require_numbers(sheet: Sheet, columns: list[int]) -> None:
    for column in columns:
        if fault := sheet.first_words.get(column):
            raise TernkitError(fault)


def _as_number(word: str) -> str:
    """A number in its shortest spelling, and any other word as it is."""
    number = number_in(word)
    return word if number is None else word_of(number)


def _require_rows(good: np.ndarray, message: str) -> None:
    require(good.all(), f"row {good.argmin() + 1} of the data: {message}")


def read_table(data: Input, label: str | int | None = None) -> Table:
    """Reads an .npz or a CSV. A pipe has no suffix, and Excel saves tabs as .txt."""
    require(data.suffix in (*SUFFIXES, ".txt", ""), f"{data}: a classifier takes a .csv, .tsv or .npz file")
    if data.suffix == ".npz":
        with about(data):
            require(label is None, "--label names a column of a CSV; an .npz has its labels in `y`")
            arrays = _read_npz(data.path)
            require("x" in arrays, "it needs an array `x` of features, and for training `y` of labels")
        return Table(str(data), arrays["x"], arrays.get("y"))
    sheet = Sheet(data)
    with about(data):
        return Table(str(data), sheet.numbers, None, sheet, _label_column(sheet, label))


def _label_column(sheet: Sheet, asked: str | int | None) -> int | None:
    """The column that is `asked` for, by its name or by its number from 1, or else any that is named `label`."""
    name = "label" if asked is None else str(asked)
    named = [column for column, written in enumerate(sheet.header) if key_of(written) == key_of(name)]
    require(len(named) < 2, f"several columns are named {name[:40]}")
    if named or asked is None:
        return named[0] if named else None
    choices = f"one of {listed(sheet.header)}, or " if sheet.header else ""
    is_number = name.isdecimal() and len(name) < 10 and 1 <= int(name) <= sheet.width
    require(is_number, f"--label {name[:40]!r} is no column; give {choices}a number from 1 to {sheet.width}")
    return int(name) - 1


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    """Reads the arrays `x` and `y` as f32, but for labels that are strings."""
    size = path.stat().st_size
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                name = member.filename.lower().removesuffix(".npy")
                if name in ("x", "y"):
                    require(name not in arrays, f"it has two arrays named {name}")
                    arrays[name] = _read_array(archive, member, size)
    except (TernkitError, MemoryError):
        raise
    except Exception as error:  # zipfile and numpy's parser raise a dozen kinds
        raise TernkitError(f"not a readable .npz: {str(error)[:200]}") from None
    words = {"y": arrays.pop("y")} if "y" in arrays and arrays["y"].dtype.kind == "U" else {}
    require(all(array.dtype.kind in "biuf" for array in arrays.values()), "its arrays must hold real numbers")
    with np.errstate(all="ignore"):  # what f32 cannot hold becomes infinite, and is refused with its row
        return {name: array.astype(np.float32, copy=False) for name, array in arrays.items()} | words


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo, archive_size: int) -> np.ndarray:
    """Reads one .npy. numpy allocates whatever a header claims, so the claim is checked first."""
    # zipfile unpacks the other methods without bounds.
    require(member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED), "it is not packed as numpy packs")
    with archive.open(member) as stream:
        start = BytesIO(stream.read(_LONGEST_HEADER))
        read_header = npy.read_array_header_1_0 if npy.read_magic(start) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(start)
        needed = abs(math.prod(shape)) * max(dtype.itemsize, 4)
        require(
            needed <= max(MAX_INFLATED, MAX_INFLATION * archive_size),
            f"its array of shape {shape} is over {MAX_INFLATION} times the file's size; if that is so, use numpy.savez",
        )
        require_memory(needed, "use fewer rows")
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False)
