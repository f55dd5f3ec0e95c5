"""neuralnet.cpp's key-value records, and bounds-checked reading of little-endian bytes."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ternkit._base.errors import require

MAX_SECTION = 64 << 20  # bytes of a spec, a training state or a tokenizer
MAX_FIELDS = 4096
_NUMBER, _STRING, _ARRAY = range(3)
_V2_KEY = "kvrec_version"

Field = int | str | bytes | Sequence[int]


class Cursor:
    def __init__(self, data: bytes | memoryview, position: int = 0) -> None:
        self.data = memoryview(data)
        self.position = position

    def take(self, count: int) -> memoryview:
        end = self.position + count
        require(end <= len(self.data), f"truncated or damaged: it ends at byte {len(self.data)} but needs {end}")
        self.position = end
        return self.data[end - count : end]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def sized(self, length: str) -> memoryview:
        """Reads a length in the struct format `length`, and then that many bytes."""
        return self.take(self.unpack(length)[0])

    def section(self, name: str) -> bytes:
        data = self.sized("Q")
        _check_section(name, len(data))
        return bytes(data)


def sized(length: str, data: bytes) -> bytes:
    return struct.pack(f"<{length}", len(data)) + data


def section(name: str, data: bytes) -> bytes:
    """`data` behind its 64-bit length, as `Cursor.section` reads it."""
    _check_section(name, len(data))
    return sized("Q", data)


def _check_section(name: str, size: int) -> None:
    require(size <= MAX_SECTION, f"the model's {name} takes {size:,} bytes, and the limit is {MAX_SECTION >> 20} MiB")


class Record:
    """Typed fields by key. Of duplicates, the first with the wanted type wins; another type counts as missing."""

    def __init__(self, image: bytes, start: int = 0) -> None:
        self._fields: dict[tuple[bytes, int], bytes] = {}
        cursor = Cursor(image, start)
        (count,) = cursor.unpack("I")
        require(count <= MAX_FIELDS, f"damaged: a record claims {count:,} fields, and the limit is {MAX_FIELDS:,}")
        for index in range(count):
            key = bytes(cursor.sized("I"))
            (kind,) = cursor.unpack("B")
            self._fields.setdefault((key, kind), bytes(cursor.sized("I")))
            if index == 0 and key == _V2_KEY.encode():
                require(self.number(_V2_KEY) == 2, f"record version {self.number(_V2_KEY)} is not supported")
                self._read_addressed(cursor, count - 1)
                break

    def _read_addressed(self, cursor: Cursor, count: int) -> None:
        directory = [(bytes(cursor.sized("I")), cursor.unpack("BQ")) for _ in range(count)]
        for key, (kind, address) in directory:
            require(address == cursor.position, "damaged: a record's values are not where it says")
            self._fields.setdefault((key, kind), bytes(cursor.sized("Q")))

    def number(self, key: str, default: int = 0) -> int:
        value = self._fields.get((key.encode(), _NUMBER))
        return default if value is None else Cursor(value).unpack("Q")[0]

    def blob(self, key: str) -> bytes:
        return self._fields.get((key.encode(), _STRING), b"")

    def string(self, key: str) -> str:
        """A field as a short name, cut to a length that a message may quote."""
        return self.blob(key)[:80].decode(errors="replace")

    def array(self, key: str) -> list[int]:
        value = self._fields.get((key.encode(), _ARRAY), b"")
        require(len(value) % 8 == 0, f"damaged: {key} is no array of 64-bit numbers")
        return np.frombuffer(value, "<u8").tolist()


def _encoded(key: str, value: Field) -> tuple[bytes, bytes]:
    """A field's key with its type, and its value."""
    name = sized("I", key.encode())
    if isinstance(value, int):
        return name + bytes([_NUMBER]), struct.pack("<Q", value)
    if isinstance(value, str | bytes):
        return name + bytes([_STRING]), value.encode() if isinstance(value, str) else value
    return name + bytes([_ARRAY]), struct.pack(f"<{len(value)}Q", *value)


def write_record(fields: Mapping[str, Field]) -> bytes:
    encoded = (_encoded(key, value) for key, value in fields.items())
    return struct.pack("<I", len(fields)) + b"".join(head + sized("I", data) for head, data in encoded)


def write_addressed_record(fields: Mapping[str, Field], start: int) -> bytes:
    """A record of version 2, whose directory holds each value's address. It will begin at byte `start`."""
    encoded = [_encoded(key, value) for key, value in fields.items()]
    key, version = _encoded(_V2_KEY, 2)
    directory = struct.pack("<I", len(fields) + 1) + key + sized("I", version)
    address = start + len(directory) + sum(len(head) + 8 for head, _ in encoded)
    for head, data in encoded:
        directory += head + struct.pack("<Q", address)
        address += 8 + len(data)
    return directory + b"".join(sized("Q", data) for _, data in encoded)
