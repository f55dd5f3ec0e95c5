"""Reading safetensors files. The library holds a header's types, shapes and offsets to the file's size."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ternkit._base import TernkitError, about, require

MAX_HEADERS = 32 << 20  # bytes, in all of a model's files together
MAX_TENSORS = 100_000
_FLOATS = ("F32", "F16", "BF16")
_DTYPES = (*_FLOATS, "U8", "U32")


class Shards:
    """The tensors of one or more safetensors files, read one at a time."""

    def __init__(self, paths: Iterable[Path]) -> None:
        import safetensors

        self.metadata: dict[str, str] = {}
        self._files: dict[str, tuple[Path, Any]] = {}  # by tensor: its file, and a handle on that
        headers = 0
        for path in paths:
            with _reading(path.name):
                headers += _header_size(path)
                require(headers <= MAX_HEADERS, f"safetensors headers may take {MAX_HEADERS >> 20} MiB at most")
                # Mapped pages would count as resident until the whole conversion ends.
                handle = safetensors.safe_open(path, "numpy", backend="pread")
            names = handle.keys()
            require(len(self._files) + len(names) <= MAX_TENSORS, f"it has more than {MAX_TENSORS:,} tensors")
            for name in names:
                require(name not in self._files, f"tensor {name} is in two shards")
                self._files[name] = path, handle
            self.metadata |= handle.metadata() or {}
        self.names = self._files.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        """A tensor's shape, from the header alone."""
        return tuple(self._files[name][1].get_slice(name).get_shape())

    def holds_floats(self, name: str) -> bool:
        """Whether a tensor is f32, f16 or bf16."""
        return self._files[name][1].get_slice(name).get_dtype() in _FLOATS

    def read(self, name: str, *, rows: slice | None = None) -> np.ndarray:
        """Reads a tensor, or only some `rows` of its first axis. It must have 3 axes at most, and not be empty."""
        import safetensors

        path, handle = self._files[name]
        dtype = handle.get_slice(name).get_dtype()
        shape = self.shape(name)
        require(dtype in _DTYPES, f"values of type {dtype} are not supported, only {', '.join(_DTYPES)}")
        supported = len(shape) <= 3 and all(shape) and (shape or rows is None)
        require(supported, f"values of shape {shape} are not supported")
        with _reading(path.name):
            if rows is None:
                return handle.get_tensor(name)
            # The open handle would read the whole tensor to cut it. A mapping's pages go when it is closed.
            with safetensors.safe_open(path, "numpy") as mapped:
                return mapped.get_slice(name)[slice(*rows.indices(shape[0]))]


def _header_size(path: Path) -> int:
    with path.open("rb") as stream:
        start = stream.read(32)
    require(not start.startswith(b"version https://git-lfs"), "it is a Git LFS pointer; run `git lfs pull`")
    size = int.from_bytes(start[:8], "little")
    require(size < path.stat().st_size, "truncated or damaged (it ends inside its header); download it again")
    return size


@contextmanager
def _reading(file: str) -> Iterator[None]:
    import safetensors

    with about(file):
        try:
            yield
        except safetensors.SafetensorError as error:
            raise TernkitError(f"truncated or damaged ({error}); download it again") from None
