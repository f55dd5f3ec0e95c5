"""A GGUF file's metadata and tensor directory, checked once on opening.

The `gguf` library's reader rejects the forks' tensor types, trusts every count, and takes seconds on a vocabulary.
"""

import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ternkit.plugin import TernkitError, about, require
from ternkit_gguf._location import MAGIC, part_names

MAX_HEADER = 256 << 20  # bytes
MAX_ENTRIES = 1 << 16  # keys, or tensors
MAX_ITEMS = 1 << 22  # of all arrays together; Gemma's tokenizer has 1.3 million
MAX_NAME = 1024  # characters of a key or of a tensor's name
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_FLOAT32 = 6
_STRING = 8
_ARRAY = 9


@dataclass(frozen=True)
class Entry:
    """Where a tensor lies."""

    path: Path
    stamp: tuple[int, int, int]  # the file's inode, size and mtime when its header was read
    shape: tuple[int, ...]  # rows first, the reverse of the file's order; a vector is one row
    type: int
    start: int
    room: int  # bytes up to the next tensor, or to the end of the file
    alignment: int
    is_last: bool

    def read(self, size: int) -> np.ndarray:
        with self.path.open("rb") as stream:
            data = np.fromfile(stream, np.uint8, size, offset=self.start)
            require(_stamp(stream) == self.stamp, "the file changed while it was read")
        return data


@dataclass(frozen=True)
class Container:
    metadata: dict[str, Any]
    entries: dict[str, Entry]


def trimmed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A shape in as few dimensions as it needs, but at least two. To ggml, those left out in front have length 1."""
    shape = (1, 1, *shape)
    while len(shape) > 2 and shape[0] == 1:
        shape = shape[1:]
    return shape


def _stamp(stream: BinaryIO) -> tuple[int, int, int]:
    status = os.fstat(stream.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


class Header:
    """Reads a file up to its tensors' data."""

    def __init__(self, stream: BinaryIO, size: int) -> None:
        self._stream = stream
        self._size = size
        self._items = 0
        self.end = 0
        _, version = self._numbers("I", 2)
        require(version not in (2 << 24, 3 << 24), "it is big-endian; convert it with `gguf-convert-endian`")
        require(version in (2, 3), f"GGUF version {version} is not supported, only 2 and 3")
        tensors, keys = self._numbers("Q", 2)
        too_many = f"it claims {tensors} tensors and {keys} keys, and the limit is {MAX_ENTRIES:,} of each"
        require(max(tensors, keys) <= MAX_ENTRIES, too_many)

        self.metadata: dict[str, Any] = {}
        for _ in range(keys):
            key = self._name()
            require(key not in self.metadata, f"damaged: it has the key {key} twice")
            self.metadata[key] = self._value()

        self.tensors: dict[str, tuple[tuple[int, ...], int, int]] = {}  # shape, type and offset
        for _ in range(tensors):
            name = self._name()
            require(name not in self.tensors, f"damaged: it has the tensor {name} twice")
            self.tensors[name] = self._shape(name), self._number("I"), self._number("Q")

    def _take(self, count: int) -> bytes:
        self.end += count
        if self.end <= min(self._size, MAX_HEADER) and len(data := self._stream.read(count)) == count:
            return data
        require(not MAX_HEADER < self.end <= self._size, f"its metadata is larger than {MAX_HEADER >> 20} MiB")
        raise TernkitError(f"truncated or damaged: its header runs past its {self._size} bytes")

    def _numbers(self, code: str, count: int) -> list[Any]:
        return list(struct.unpack(f"<{count}{code}", self._take(count * struct.calcsize(f"<{code}"))))

    def _number(self, code: str) -> int:
        return self._numbers(code, 1)[0]

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _name(self) -> str:
        name = self._string()
        require(0 < len(name) <= MAX_NAME and name.isprintable(), "damaged: a key or a tensor has no readable name")
        return name

    def _shape(self, name: str) -> tuple[int, ...]:
        """Reads a shape, rows first."""
        rank = self._number("I")
        require(rank <= 4, f"damaged: tensor {name} has {rank} dimensions")
        lengths = self._numbers("Q", rank)
        require(all(lengths), f"damaged: tensor {name} is empty")
        return trimmed(tuple(reversed(lengths)))

    def _value(self) -> Any:
        kind = self._number("I")
        if kind != _ARRAY:
            (value,) = self._values(kind, 1)
            # The shortest decimal, so that an epsilon of 1e-5 comes back as that.
            return float(str(np.float32(value))) if kind == _FLOAT32 else value
        kind = self._number("I")
        count = self._number("Q")
        self._items += count
        require(self._items <= MAX_ITEMS, f"damaged, or its arrays hold more than {MAX_ITEMS:,} items")
        return self._values(kind, count)

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        require(kind != _ARRAY, "it has an array of arrays, which neither ternkit nor llama.cpp reads")
        require(kind in _NUMBERS, f"damaged: a value has the type {kind}")
        return self._numbers(_NUMBERS[kind], count)


def open_container(path: Path) -> Container:
    """Opens a file, or all the parts that `llama-gguf-split` made of one."""
    found = _open_part(path)
    count = found.metadata.get("split.count", 1)
    if count in (0, 1):
        return found
    names = part_names(path.name)
    require(len(names) == count and path.name in names, "it is part of a split model, but its name does not say which")
    metadata: dict[str, Any] = {}
    entries: dict[str, Entry] = {}
    for number, name in enumerate(names):
        with about(f"part {name}"):
            part = found if name == path.name else _open_part(path.with_name(name))
            place = part.metadata.get("split.no", number), part.metadata.get("split.count", count)
            require(place == (number, count), "its keys and its name give it different places")
            require(entries.keys().isdisjoint(part.entries), "an earlier part holds one of its tensors")
        metadata = metadata or part.metadata  # the first part's
        entries |= part.entries
    require(metadata.get("split.tensors.count", len(entries)) == len(entries), "its parts are not of one model")
    return Container(metadata, entries)


def _open_part(path: Path) -> Container:
    with path.open("rb") as stream:
        start = stream.read(8)
        stamp = _stamp(stream)
        require(start != b"version ", "it is a Git LFS pointer, not the model; run `git lfs pull`")
        require(start, "the file is empty")
        require(start.startswith(MAGIC), "not a GGUF file")
        size = stream.seek(0, os.SEEK_END)
        stream.seek(0)
        header = Header(stream, size)

    alignment = header.metadata.get("general.alignment", 32)
    is_power_of_two = type(alignment) is int and alignment > 0 and alignment.bit_count() == 1
    require(is_power_of_two, "damaged: general.alignment is no power of two")
    base = header.end + -header.end % alignment
    in_order = sorted((base + offset, name) for name, (_, _, offset) in header.tensors.items())
    ends = [start for start, _ in in_order[1:]] + [size]
    entries = {}
    for (first, name), end in zip(in_order, ends, strict=False):
        shape, kind, _ = header.tensors[name]
        require(first % alignment == 0, f"damaged: tensor {name} is misaligned")
        require(first < size, f"truncated: it ends at byte {size}, before tensor {name}; download it again")
        entries[name] = Entry(path, stamp, shape, kind, first, end - first, alignment, end == size)
    return Container(header.metadata, entries)
