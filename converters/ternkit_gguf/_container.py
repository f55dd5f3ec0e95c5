"""A GGUF file's metadata and tensor directory, checked once on opening.

The `gguf` library's reader rejects the forks' tensor types, trusts every count, and takes seconds on a vocabulary.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ternkit.plugin import TernkitError, about, require
from ternkit_gguf._location import MAGIC, part_names

_MAX_HEADER = 256 << 20  # bytes
_MAX_ENTRIES = 1 << 16  # keys, or tensors
_MAX_ITEMS = 1 << 22  # of all arrays together; Gemma's tokenizer has 1.3 million
_MAX_NAME = 1024  # bytes
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Entry:
    """Where a tensor lies."""

    path: Path
    shape: tuple[int, ...]  # rows first, the reverse of the file's order
    type: int
    start: int
    room: int  # bytes up to the next tensor, or to the end of the file
    alignment: int
    is_last: bool

    def read(self, size: int) -> np.ndarray:
        data = np.fromfile(self.path, np.uint8, size, offset=self.start)
        require(len(data) == size, "the file shrank while it was read")
        return data


@dataclass(frozen=True)
class Container:
    metadata: dict[str, Any]
    entries: dict[str, Entry]


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._end, self.position, self._items = data, min(len(data), _MAX_HEADER), 0, 0

    def take(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count
        if self.position > self._end:
            require(self.position > len(self._data), f"its metadata is larger than {_MAX_HEADER >> 20} MiB")
            raise TernkitError(f"truncated or damaged: its header runs past its {len(self._data)} bytes")
        return self._data[start : self.position]

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(f"<{code}")))

    def string(self) -> str:
        return self.take(_LENGTH.unpack(self.take(8))[0]).decode(errors="replace")

    def name(self) -> str:
        name = self.string()
        require(0 < len(name) <= _MAX_NAME and name.isprintable(), "damaged: a key or a tensor has no readable name")
        return name

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        if kind != _ARRAY:
            (value,) = self._values(kind, 1)
            # The shortest decimal, so that an epsilon of 1e-5 comes back as that.
            return float(str(np.float32(value))) if kind == _FLOAT32 else value
        (kind,), (count,) = self.numbers("I"), self.numbers("Q")
        self._items += count
        require(self._items <= _MAX_ITEMS, f"damaged, or its arrays hold more than {_MAX_ITEMS} items")
        return self._values(kind, count)

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        require(kind in _NUMBERS, f"damaged: a value has the type {kind}")
        return list(self.numbers(_NUMBERS[kind], count))


def open_container(path: Path) -> Container:
    """Of a file, or of all the parts that `llama-gguf-split` made of one."""
    found = _open_part(path)
    count = found.metadata.get("split.count", 1)
    if count in (0, 1):
        return found
    names, parts = part_names(path.name), []
    require(len(names) == count, "it is part of a split model, but its name does not say which")
    for name in names:
        with about(f"part {name}"):
            parts.append(found if name == path.name else _open_part(path.with_name(name)))
    entries = {name: entry for part in parts for name, entry in part.entries.items()}
    require(len(entries) == sum(len(part.entries) for part in parts), "two of its parts hold the same tensor")
    return Container(parts[0].metadata, entries)


def _open_part(path: Path) -> Container:
    with path.open("rb") as stream:
        start = stream.read(8)
        require(start != b"version ", "it is a Git LFS pointer, not the model; run `git lfs pull`")
        require(start, "the file is empty")
        require(start[:4] == MAGIC, "not a GGUF file")
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _parse(_Cursor(data), path, len(data))


def _parse(cursor: _Cursor, path: Path, size: int) -> Container:
    _, version = cursor.numbers("I", 2)
    require(version not in (2 << 24, 3 << 24), "it is big-endian; convert it with `gguf-convert-endian`")
    require(version in (2, 3), f"GGUF version {version} is not supported, only 2 and 3")
    tensors, keys = cursor.numbers("Q", 2)
    require(max(tensors, keys) <= _MAX_ENTRIES, f"damaged: it claims {tensors} tensors and {keys} keys")

    metadata: dict[str, Any] = {}
    for _ in range(keys):
        key = cursor.name()
        require(key not in metadata, f"damaged: it has the key {key} twice")
        metadata[key] = cursor.value()

    directory: dict[str, tuple[tuple[int, ...], int, int]] = {}
    for _ in range(tensors):
        name, (rank,) = cursor.name(), cursor.numbers("I")
        require(name not in directory, f"damaged: it has the tensor {name} twice")
        require(1 <= rank <= 4, f"damaged: tensor {name} has {rank} dimensions")
        directory[name] = cursor.numbers("Q", rank)[::-1], cursor.numbers("I")[0], cursor.numbers("Q")[0]

    alignment = metadata.get("general.alignment", 32)
    require(
        isinstance(alignment, int) and alignment > 0 and alignment.bit_count() == 1,
        "damaged: general.alignment is no power of two",
    )
    base = cursor.position + -cursor.position % alignment
    names = sorted(directory, key=lambda name: directory[name][2])
    starts = [base + directory[name][2] for name in names]
    entries = {}
    for name, start, end in zip(names, starts, [*starts[1:], size], strict=False):
        shape, kind, offset = directory[name]
        require(math.prod(shape) and offset % alignment == 0, f"damaged: tensor {name} is empty or misaligned")
        require(start < size, f"truncated: it ends at byte {size}, before tensor {name}; download it again")
        entries[name] = Entry(path, shape, kind, start, end - start, alignment, name == names[-1])
    return Container(metadata, entries)
