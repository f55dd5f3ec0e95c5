"""Text files of users: UTF-8 with or without a BOM. Every kind of line end is read as a newline."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from ternkit._base import TernkitError, about, require

STDIN = Path("-")
BLOCK = 1 << 16  # characters
MAX_LINE = 1 << 23  # characters of a line that is one record, and of a file that is read whole
MAX_PIPED = 1 << 30  # bytes of a pipe that has to be read twice
_UTF16_MARKS = ("\udcff\udcfe", "\udcfe\udcff")  # as `surrogateescape` decodes them


@dataclass(frozen=True)
class Input:
    """A file or a pipe, read only as far as it is wanted."""

    path: Path
    piped: bytes | None = None

    def __str__(self) -> str:
        return "stdin" if self.path == STDIN else str(self.path)

    @property
    def suffix(self) -> str:
        return "" if self.is_folder else self.path.suffix.lower()

    @property
    def is_folder(self) -> bool:
        return self.path != STDIN and self.path.is_dir()

    def rereadable(self) -> "Input":
        """An input that can be read again. A pipe gives its bytes once, so they are kept in memory."""
        if self.path != STDIN and (self.path.is_file() or self.path.is_dir()):
            return self
        with about(self), self._open() as stream:
            piped = stream.read(MAX_PIPED + 1)
            require(len(piped) <= MAX_PIPED, f"a pipe may hold {MAX_PIPED:,} bytes here; save it as a file")
        return Input(self.path, piped)

    def blocks(self) -> Iterator[str]:
        """The text in parts of `BLOCK` characters."""
        return self._parts(lambda stream: stream.read(BLOCK))

    def lines(self) -> Iterator[str]:
        """The text's lines, each with its newline."""
        for number, line in enumerate(self._parts(lambda stream: stream.readline(MAX_LINE + 1)), 1):
            if len(line) > MAX_LINE:
                raise TernkitError(f"{self}: line {number} is longer than {MAX_LINE:,} characters")
            yield line

    def _open(self) -> AbstractContextManager[BinaryIO]:
        if self.piped is not None:
            return io.BytesIO(self.piped)
        return nullcontext(sys.stdin.buffer) if self.path == STDIN else self.path.open("rb")

    def _parts(self, read: Callable[[io.TextIOBase], str]) -> Iterator[str]:
        with about(self), self._open() as binary:
            # Bad bytes become lone surrogates, so that the message can name their line.
            stream = io.TextIOWrapper(binary, "utf-8-sig", "surrogateescape")
            line = 1
            try:
                part = read(stream)
                is_utf16 = part.startswith(_UTF16_MARKS) or "\0" in part[:2]
                require(not is_utf16, "it is UTF-16, or no text at all; save the file as UTF-8")
                while part:
                    part.encode()  # fails on those surrogates
                    yield part
                    line += part.count("\n")
                    part = read(stream)
            except UnicodeEncodeError as error:
                line += part.count("\n", 0, error.start)
                raise TernkitError(f"line {line} is not UTF-8; save the file as UTF-8") from None
            finally:
                stream.detach()  # or it would close stdin


def read_text(path: Path) -> str:
    """All of a small file, such as a template."""
    text = ""
    for block in Input(path).blocks():
        text += block
        require(len(text) <= MAX_LINE, f"{path} is longer than {MAX_LINE:,} characters")
    return text
