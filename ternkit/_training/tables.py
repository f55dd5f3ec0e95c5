"""Reading a classifier's data: CSV and .npz."""

import csv
import io
import zipfile
import zlib
from pathlib import Path

import numpy as np

from ternkit._errors import TernkitError, about, require
from ternkit._files.text import read_text
from ternkit._networks.specs import MAX_WIDTH, CnnSpec, Image, MlpSpec
from ternkit._runtime import image_rows

Table = tuple[np.ndarray, np.ndarray | None]  # f32 features (rows, width), and int32 labels if there are any


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".npz")


def read_for(path: Path, spec: MlpSpec) -> Table:
    return read_table(path, spec.widths[0], spec.image if isinstance(spec, CnnSpec) else None)


def read_table(path: Path, width: int | None = None, image: Image | None = None) -> Table:
    """A CSV's labels are its column `label`, or else its last unless it has just `width` columns."""
    require(is_table(path), f"{path}: a classifier takes a .csv or .npz file")
    text = read_text(path) if path.suffix.lower() == ".csv" else None
    with about(path):
        features, labels = _read_npz(path) if text is None else _read_csv(text, width)
        require(features.ndim > 1 and features.size and features.dtype.kind in "biuf", "it holds no rows of features")
        features = image_rows(features, image) if image else features.reshape(len(features), -1)
        require(
            width in (None, features.shape[1]),
            f"it has {features.shape[1]} features a row, but the model takes {width}",
        )
        require((np.abs(features) <= np.finfo(np.float32).max).all(), "a feature is NaN or infinite")
        if labels is None:
            return features.astype(np.float32), None
        require(
            labels.size == len(features) and labels.dtype.kind in "biuf", "it does not have one numeric label a row"
        )
        whole = (labels >= 0) & (labels < MAX_WIDTH) & (labels == np.floor(labels))
        require(whole.all(), f"labels must be whole numbers from 0 to {MAX_WIDTH - 1}")
        return features.astype(np.float32), labels.ravel().astype(np.int32)


def _read_npz(path: Path) -> Table:
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
            arrays = {name.lower(): np.asarray(archive[name]) for name in archive if name.lower() in ("x", "y")}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise TernkitError(f"not a readable .npz: {error}") from None
    require("x" in arrays, "it needs an array `x` of features, and for training `y` of labels")
    return arrays["x"], arrays.get("y")


def _read_csv(text: str, width: int | None) -> Table:
    reader, rows, header = csv.reader(io.StringIO(text), skipinitialspace=True), list[np.ndarray](), list[str]()
    try:
        for cells in filter(lambda cells: "".join(cells).strip(), reader):
            if not rows and not header and not any(map(_is_number, cells)):
                header = [cell.strip().lower() for cell in cells]
                continue
            rows.append(np.array(cells, float))
            require(
                len(cells) == len(header or rows[0]),
                f"line {reader.line_num} has {len(cells)} columns, unlike the first",
            )
    except (ValueError, csv.Error) as error:
        raise TernkitError(f"line {reader.line_num} is not numbers separated by commas: {str(error)[:80]}") from None
    values = np.array(rows)
    if not rows or ("label" not in header and values.shape[1] == width):
        return values, None
    column = header.index("label") if "label" in header else -1
    return np.delete(values, column, axis=1), values[:, column]


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True
