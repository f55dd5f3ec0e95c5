"""What a long conversion has finished so far, kept beside its destination so that the same command can resume."""

import glob
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from ternkit._base import TernkitError, notes, os_errors
from ternkit._files.atomic import replacing
from ternkit._tensors import Precision, Scales, Tensor

Arrays = Mapping[str, np.ndarray]

_SUFFIX = ".unfinished"
_DIGITS = 12  # of the key, in the folder's name
_SCALES = Precision.BF16.dtype  # which numpy cannot store by name


class Saved:
    """Named sets of arrays in a folder, which is made when the first is saved."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._last_snapshot = time.monotonic()

    def path(self, name: str) -> Path:
        with os_errors(self.folder):
            self.folder.mkdir(exist_ok=True)
        return self.folder / name

    def holds_work(self) -> bool:
        return any(self.folder.glob("*.npz"))

    def __contains__(self, name: str) -> bool:
        return (self.folder / f"{name}.npz").exists()

    def __getitem__(self, name: str) -> Arrays:
        return self.restore(name, {})

    def restore(self, name: str, targets: Arrays) -> Arrays:
        """Copies arrays into the `targets` of the same names, one at a time, and returns the others."""
        try:
            with (self.folder / f"{name}.npz").open("rb") as stream, np.load(stream) as arrays:
                for key, target in targets.items():
                    target[:] = arrays[key]
                return {key: arrays[key] for key in arrays if key not in targets}
        except (OSError, ValueError, KeyError, EOFError, BadZipFile):
            raise TernkitError(f"{self.folder} is damaged; delete it, and the conversion starts again") from None

    def __setitem__(self, name: str, arrays: Arrays) -> None:
        with replacing(self.path(f"{name}.npz")) as stream:
            np.savez(stream, allow_pickle=False, **arrays)

    def once(self, name: str, compute: Callable[[], Arrays]) -> Arrays:
        """The arrays of that name, which are computed only if no earlier run has saved them."""
        if name not in self:
            self[name] = compute()
        return self[name]

    def snapshot(self, name: str, seconds: float, state: Callable[[], Arrays]) -> None:
        """Saves the `state` of a long step, if `seconds` have passed since the last snapshot."""
        if time.monotonic() - self._last_snapshot >= seconds:
            self[name] = state()
            self._last_snapshot = time.monotonic()

    def keep_tensor(self, name: str, tensor: Tensor) -> None:
        assert tensor.scales and tensor.scales.values.dtype == _SCALES
        sizes = np.array([*tensor.shape, tensor.scales.group])
        scales = tensor.scales.values.view(np.uint16)
        self[name] = {"precision": np.array(tensor.precision), "sizes": sizes, "data": tensor.data, "scales": scales}

    def tensor(self, name: str) -> Tensor:
        arrays = self[name]
        rows, cols, group = arrays["sizes"].tolist()
        scales = Scales(arrays["scales"].view(_SCALES), group)
        return Tensor(Precision(arrays["precision"].item()), (rows, cols), arrays["data"], scales)


@contextmanager
def saving(destination: Path, key: str) -> Iterator[Saved]:
    """Yields what has been saved under `key`, a digest of all that decides the result.

    Success removes all that any conversion to `destination` has saved.
    """
    destination = destination.resolve()
    saved = Saved(destination.with_name(f"{destination.name}.{key[:_DIGITS]}{_SUFFIX}"))
    if saved.holds_work():
        notes.info(f"Resuming from {saved.folder}.")
    try:
        yield saved
    finally:
        if not saved.holds_work():
            shutil.rmtree(saved.folder, ignore_errors=True)
    for folder in destination.parent.glob(f"{glob.escape(destination.name)}.{'[0-9a-f]' * _DIGITS}{_SUFFIX}"):
        shutil.rmtree(folder, ignore_errors=True)
