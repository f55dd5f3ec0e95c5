"""The CRC32 table after the tokenizer, and v8's SHA-256 footer."""

import hashlib
import struct
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

from zlib_ng.zlib_ng import crc32

from ternkit._base import MappedFile, TernkitError, require

MAX_ENTRIES = 1 << 18  # tensors and optimiser moments in one file
_MARK = b"TKCS"
_ROW = struct.Struct("<QI")  # where a section ends, and its CRC32
_FOOTER_MARK = b"NNEND"
_FOOTER_BYTES = 32 + len(_FOOTER_MARK)
_READ_BYTES = 256 << 10  # stays in cache between the read and the checksum


class SectionWriter:
    """Writes a file's sections, and then the checksums of them all."""

    def __init__(self, stream: BinaryIO, footer: bool) -> None:
        self.position = 0
        self._stream = stream
        self._rows = bytearray()
        self._digest = hashlib.sha256() if footer else None

    def _write(self, data: bytes | memoryview) -> None:
        self.position += self._stream.write(data)
        if self._digest:
            self._digest.update(data)

    def section(self, parts: Iterable[bytes | memoryview]) -> None:
        crc = 0
        for part in parts:
            self._write(part)
            crc = crc32(part, crc)
        self._rows += _ROW.pack(self.position, crc)

    def finish(self) -> None:
        self._write(_MARK + self._rows + struct.pack("<I", len(self._rows) // _ROW.size) + _MARK)
        if self._digest:
            self._stream.write(self._digest.digest() + _FOOTER_MARK)


def _chunks(file: MappedFile, start: int, end: int) -> Iterator[bytes]:
    return (file.read(at, min(_READ_BYTES, end - at)) for at in range(start, end, _READ_BYTES))


def verify_footer(file: MappedFile) -> int:
    """Checks the SHA-256 footer, and returns where it begins."""
    end = len(file.mapping) - _FOOTER_BYTES
    require(end > 0 and file.mapping[end + 32 :] == _FOOTER_MARK, "truncated or damaged: its footer is missing")
    digest = hashlib.sha256()
    for chunk in _chunks(file, 0, end):
        digest.update(chunk)
    require(digest.digest() == file.mapping[end : end + 32], "damaged: its SHA-256 digest does not match")
    return end


def _table_bytes(sections: int) -> int:
    return 2 * len(_MARK) + sections * _ROW.size + 4


def verify_sections(file: MappedFile, end: int, threads: int) -> int | None:
    """Checks the table that stops at `end` and returns where it begins; None if there is no table."""
    data = file.mapping
    if end < _table_bytes(0) or data[end - 4 : end] != _MARK:
        return None
    (count,) = struct.unpack("<I", data[end - 8 : end - 4])
    start = end - _table_bytes(count)
    broken = "truncated or damaged: its table of checksums is broken"
    require(count and start > 0 and data[start : start + 4] == _MARK, broken)
    require(count - 2 <= MAX_ENTRIES, f"it has {count - 2:,} tensors, and the limit is {MAX_ENTRIES:,}")
    rows = list(_ROW.iter_unpack(data[start + 4 : end - 8]))
    bounds = [0, *(section_end for section_end, _ in rows)]
    require(bounds == sorted(bounds) and bounds[-1] == start, broken)

    names = {count - 1: "the tokenizer", 0: "the header"}
    unchecked = iter(range(count))  # each thread takes the next section

    def check() -> None:
        for index in unchecked:
            crc = 0
            for chunk in _chunks(file, bounds[index], bounds[index + 1]):
                crc = crc32(chunk, crc)
            what = names.get(index, f"tensor {index}")
            require(crc == rows[index][1], f"damaged: the checksum of {what} does not match; fetch or convert it again")

    with ThreadPoolExecutor(threads) as pool:
        try:
            others = [pool.submit(check) for _ in range(min(threads, count) - 1)]
        except RuntimeError:
            raise TernkitError(f"cannot start {threads} threads; ask for fewer") from None
        check()
    for other in others:
        other.result()
    return start


def refuse_cut_off_table(data: memoryview, position: int, entries: int) -> None:
    """Raises TernkitError if a file without a table has part of one after its tokenizer, which ends at `position`.

    Other programs may append what they like, but not the start of a table, or anything of just a table's size.
    The tokenizer's length may be damaged too, so the start is also sought where the file's end puts it.
    """
    after = data[position:]
    size = _table_bytes(entries + 2)
    begins = len(after) > 0 and _MARK.startswith(after[:4].tobytes())
    cut_off = begins or len(after) == size or data[-size:][:4] == _MARK
    require(not cut_off, "truncated or damaged: its checksums are cut off")
