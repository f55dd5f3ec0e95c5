"""Writes a safetensors file one tensor at a time; the library needs all of them in memory at once."""

import struct
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

import msgspec
import numpy as np

_DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "uint8": "U8"}
_ALIGNMENT = 8


class ShardWriter:
    """Writes one file. It leaves `room` bytes for the header, and fills them once it knows every tensor's place."""

    def __init__(self, stream: BinaryIO, *, room: int) -> None:
        self._stream = stream
        self._room = room + -room % _ALIGNMENT
        self._entries: dict[str, Any] = {}
        self._unaligned: list[tuple[str, np.ndarray]] = []  # written last, since the format allows no gaps
        self._start = stream.seek(8 + self._room)

    def add(self, name: str, values: np.ndarray) -> None:
        """Adds a tensor in f32, f16, bf16 or uint8."""
        if values.nbytes % _ALIGNMENT:
            self._unaligned.append((name, values))
        else:
            self._write(name, values.dtype, values.shape, [values])

    def add_rows(self, name: str, dtype: np.dtype[Any], shape: tuple[int, int], blocks: Iterable[np.ndarray]) -> None:
        """Adds a matrix that comes as blocks of rows, so that it need not be whole in memory."""
        if shape[0] * shape[1] * dtype.itemsize % _ALIGNMENT:
            self.add(name, np.concatenate(list(blocks)))
        else:
            self._write(name, dtype, shape, blocks)

    def _write(self, name: str, dtype: np.dtype[Any], shape: Sequence[int], blocks: Iterable[np.ndarray]) -> None:
        first = self._stream.tell() - self._start
        for block in blocks:
            self._stream.write(np.ascontiguousarray(block).view(np.uint8).data)
        place = [first, self._stream.tell() - self._start]
        self._entries[name] = {"dtype": _DTYPES[dtype.name], "shape": shape, "data_offsets": place}

    @property
    def float_types(self) -> set[str]:
        """The float types of the tensors so far, by numpy's names."""
        written = {entry["dtype"] for entry in self._entries.values()}
        names = {name for name, code in _DTYPES.items() if code in written}
        return (names | {values.dtype.name for _, values in self._unaligned}) - {"uint8"}

    def finish(self, metadata: dict[str, str]) -> None:
        """Writes the tensors that were held back, and then the header with `metadata`."""
        for name, values in sorted(self._unaligned, key=lambda item: -item[1].itemsize):
            self._write(name, values.dtype, values.shape, [values])
        header = msgspec.json.encode({"__metadata__": metadata, **self._entries})
        assert len(header) <= self._room
        self._stream.seek(0)
        self._stream.write(struct.pack("<Q", self._room) + header.ljust(self._room))
