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
        """Bytes that follow their own length."""
        return self.take(self.unpack(length)[0])

    def section(self, name: str) -> bytes:
        data = self.sized("Q")
        _check_section(name, len(data))
        return bytes(data)


def sized(length: str, data: bytes) -> bytes:
    return struct.pack(f"<{length}", len(data)) + data


def section(name: str, data: bytes) -> bytes:
    """What `Cursor.section` reads."""
    _check_section(name, len(data))
    return sized("Q", data)


def _check_section(name: str, size: int) -> None:
    require(size <= MAX_SECTION, f"the model's {name} takes {size:,} bytes, and the limit is {MAX_SECTION >> 20} MiB")


class Record:
    """Of duplicate keys, the first with the wanted type wins; a key of another type counts as missing."""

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
        """For a short name, which a message may quote."""
        return self.blob(key)[:80].decode(errors="replace")

    def array(self, key: str) -> list[int]:
        value = self._fields.get((key.encode(), _ARRAY), b"")
        require(len(value) % 8 == 0, f"damaged: {key} is no array of 64-bit numbers")
        return np.frombuffer(value, "<u8").tolist()


def _encoded(key: str, value: Field) -> tuple[bytes, bytes]:
    """A field's key with its type, and its value."""
    if isinstance(value, int):
        kind = _NUMBER
        data = struct.pack("<Q", value)
    elif isinstance(value, str | bytes):
        kind = _STRING
        data = value.encode() if isinstance(value, str) else value
    else:
        kind = _ARRAY
        data = struct.pack(f"<{len(value)}Q", *value)
    return sized("I", key.encode()) + bytes([kind]), data


def write_record(fields: Mapping[str, Field]) -> bytes:
    encoded = (_encoded(key, value) for key, value in fields.items())
    return struct.pack("<I", len(fields)) + b"".join(head + sized("I", data) for head, data in encoded)


def write_addressed_record(fields: Mapping[str, Field], start: int) -> bytes:
    """Version 2, for an image in which the record begins at `start`."""
    encoded = [_encoded(key, value) for key, value in fields.items()]
    key, version = _encoded(_V2_KEY, 2)
    directory = struct.pack("<I", len(fields) + 1) + key + sized("I", version)
    address = start + len(directory) + sum(len(head) + 8 for head, _ in encoded)
    for head, data in encoded:
        directory += head + struct.pack("<Q", address)
        address += 8 + len(data)
    return directory + b"".join(sized("Q", data) for _, data in encoded)
