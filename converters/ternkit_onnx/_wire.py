"""Protobuf's framing of fields. The library takes a message only whole, and a model's weights need not be in memory."""

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from ternkit.plugin import require

MAX_FILE = 2**31 - 1  # bytes: protobuf's limit
MAX_FIELDS = 1 << 19  # nodes, tensors and their parts; an export of 1,024 layers has less than half as many
DAMAGED = "truncated, damaged or not ONNX"
_VARINT = 0
_SIZED = 2
_FIXED_SIZES = {1: 8, 5: 4}


class Field(NamedTuple):
    """A field's place in the file: its tag begins at byte `start`, and its content at `body`."""

    number: int  # 0 unless it holds bytes or a message
    start: int
    body: int
    end: int


class Reader:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._count = 0

    def fields(self, position: int, end: int) -> Iterator[Field]:
        """The fields of the message between two bytes of the file."""
        while position < end:
            self._count += 1
            require(self._count <= MAX_FIELDS, f"it has more than {MAX_FIELDS:,} nodes, tensors and other fields")
            self._stream.seek(position)
            number, kind = divmod(self._varint(), 8)
            require(number and kind in (_VARINT, _SIZED, *_FIXED_SIZES), DAMAGED)
            value = _FIXED_SIZES.get(kind) or self._varint()
            body = self._stream.tell()
            field = Field(number if kind == _SIZED else 0, position, body, body + (0 if kind == _VARINT else value))
            require(field.end <= end, DAMAGED)
            yield field
            position = field.end

    def read(self, start: int, end: int) -> bytes:
        self._stream.seek(start)
        return self._stream.read(end - start)

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            require(byte := self._stream.read(1), DAMAGED)
            value |= (byte[0] & 127) << shift
            if byte[0] < 128:
                break
        return value


def field_head(number: int, length: int) -> bytes:
    """What goes before the `length` bytes of a field: a tag, then the length in base 128."""
    digits = [length >> shift & 127 | 128 for shift in range(0, max(length.bit_length(), 1), 7)]
    return bytes([number << 3 | _SIZED, *digits[:-1], digits[-1] & 127])
