"""Writes a safetensors file one tensor at a time; the library needs all of them in memory at once."""

import struct
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

import msgspec
import numpy as np

_DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "uint8": "U8"}
_ALIGNMENT = 8


class ShardWriter:
    """Leaves `room` bytes for the header and fills them last, once it knows every tensor's type and place."""

    def __init__(self, stream: BinaryIO, *, room: int) -> None:
        self._stream = stream
        self._room = room + -room % _ALIGNMENT
        self._entries: dict[str, Any] = {}
        self._odd: list[tuple[str, np.ndarray]] = []  # the format allows no gaps, so these would misalign the rest
        self._start = stream.seek(8 + self._room)

    def add(self, name: str, values: np.ndarray) -> None:
        if values.nbytes % _ALIGNMENT:
            self._odd.append((name, values))
        else:
            self._write(name, values.dtype, values.shape, [values])

    def add_rows(self, name: str, dtype: np.dtype[Any], shape: tuple[int, int], blocks: Iterable[np.ndarray]) -> None:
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
        """Of the tensors so far, by numpy's names."""
        written = {entry["dtype"] for entry in self._entries.values()}
        names = {name for name, code in _DTYPES.items() if code in written} | {x.dtype.name for _, x in self._odd}
        return names - {"uint8"}

    def finish(self, metadata: dict[str, str]) -> None:
        for name, values in sorted(self._odd, key=lambda item: -item[1].itemsize):
            self._write(name, values.dtype, values.shape, [values])
        header = msgspec.json.encode({"__metadata__": metadata, **self._entries})
        assert len(header) <= self._room
        self._stream.seek(0)
        self._stream.write(struct.pack("<Q", self._room) + header.ljust(self._room))
