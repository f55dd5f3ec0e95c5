"""Model files, mapped into memory."""

import mmap
import os
import sys
import weakref
from pathlib import Path

from ternkit._base.errors import require

if sys.platform == "linux":
    from ternkit._base import leases

_LARGEST_PAGE = 2 << 20  # reading one byte may map all of such a page


class MappedFile:
    """A read-only mapping, and a descriptor for reads that should leave no page resident."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        require(os.fstat(self.descriptor).st_size, "the file is empty")
        self.mapping = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
        if sys.platform == "linux":
            leases.protect(self)

    def read(self, offset: int, size: int) -> bytes:
        """A copy of some bytes. It leaves no page resident, except on Windows."""
        return self.mapping[offset : offset + size] if os.name == "nt" else os.pread(self.descriptor, size, offset)

    def release(self, start: int, end: int) -> None:
        """Drops the pages of some bytes from memory. They come back if they are read again."""
        if os.name != "nt":  # which has no madvise
            start -= start % _LARGEST_PAGE
            end += -end % _LARGEST_PAGE
            self.mapping.madvise(mmap.MADV_DONTNEED, start, end - start)
