"""A classifier's data: its features and labels, from a CSV or an .npz."""

import math
import zipfile
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from ternkit._base import TernkitError, about, require, require_memory
from ternkit._networks import MAX_WIDTH
from ternkit._networks.cnn import Image
from ternkit._runtime.runtime import image_rows
from ternkit._text.input import Input
from ternkit._training.data.delimited import read_numbers

SUFFIXES = (".csv", ".tsv", ".npz")
MAX_INFLATION = 200  # times the size of an .npz, for an array of more than...
MAX_INFLATED = 1 << 30  # ...these bytes. Deflate reaches 1000 on zeros.
_LONGEST_HEADER = 1 << 14  # of a .npy; numpy reads none above 10,000 bytes


@dataclass(frozen=True)
class Table:
    name: str
    values: np.ndarray  # f32 (rows, ...)
    labels: np.ndarray | None
    may_end_in_labels: bool = False  # a CSV that names no column `label`

    def rows(self, width: int | None = None, image: Image | None = None) -> tuple[np.ndarray, np.ndarray | None]:
        """f32 features (rows, width), and int32 labels if there are any."""
        features = self.values
        labels = self.labels
        if self.may_end_in_labels and features.shape[1] != width:
            labels = self.values[:, -1]
            features = self.values[:, :-1]
        with about(self.name):
            require(features.ndim > 1 and features.size, "it holds no rows of features")
            features = image_rows(features, image) if image else features.reshape(len(features), -1)
            found = features.shape[1]
            require(width in (None, found), f"it has {found} features a row, but the model takes {width}")
            _require_rows(np.isfinite(features).all(axis=1), "a feature is NaN, or infinite in f32")
            if labels is None:
                return features, None
            require(labels.size == len(features), "it does not have one label a row")
            labels = labels.ravel()
            is_whole = (labels >= 0) & (labels < MAX_WIDTH) & (labels == np.floor(labels))
            _require_rows(is_whole, f"labels must be whole numbers from 0 to {MAX_WIDTH - 1}")
            return features, labels.astype(np.int32)

    def require_labels(self, labels: np.ndarray | None) -> np.ndarray:
        if labels is None:
            raise TernkitError(f"{self.name} has no labels to train on")
        return labels


def _require_rows(good: np.ndarray, message: str) -> None:
    require(good.all(), f"row {good.argmin() + 1} of the data: {message}")


def read_table(data: Input) -> Table:
    """Reads an .npz or a CSV. A pipe has no suffix, and Excel saves tabs as .txt."""
    require(data.suffix in (*SUFFIXES, ".txt", ""), f"{data}: a classifier takes a .csv, .tsv or .npz file")
    if data.suffix == ".npz":
        with about(data):
            arrays = _read_npz(data.path)
            require("x" in arrays, "it needs an array `x` of features, and for training `y` of labels")
        return Table(str(data), arrays["x"], arrays.get("y"))
    header, values = read_numbers(data)
    require(header.count("label") < 2, f"{data}: several columns are named label")
    if "label" not in header:
        return Table(str(data), values, None, may_end_in_labels=True)
    column = header.index("label")
    return Table(str(data), np.delete(values, column, axis=1), values[:, column].copy())


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    """Reads the arrays `x` and `y` as f32."""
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
    require(all(array.dtype.kind in "biuf" for array in arrays.values()), "its arrays must hold real numbers")
    with np.errstate(all="ignore"):  # what f32 cannot hold becomes infinite, and is refused with its row
        return {name: array.astype(np.float32, copy=False) for name, array in arrays.items()}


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
