"""Files mapped into memory, and kept whole when another program writes over them.

Reading a mapping past a file's new end kills the process, and before that end it gives another model's bytes. So on
Linux each file is leased (see F_SETLEASE in fcntl(2)): the kernel then holds a writer back, and signals a thread of
ours, which moves the mapping to a private copy and lets the writer go on. Until then this costs no time or memory.
"""

import ctypes
import mmap
import os
import signal
import struct
import sys
import tempfile
import threading
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from ternkit._base.errors import notes, require


class MappedFile:
    """A read-only mapping, and a descriptor for reads that should leave no page resident."""

    def __init__(self, path: Path) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, _close, self.descriptor)
        require(os.fstat(self.descriptor).st_size, "the file is empty")
        self.mapping = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
        if sys.platform == "linux":
            _lease(self)

    def read(self, offset: int, size: int) -> bytes:
        """Leaves no page resident, except on Windows."""
        return self.mapping[offset : offset + size] if os.name == "nt" else os.pread(self.descriptor, size, offset)

    def release(self, offset: int, size: int) -> None:
        """Drops pages from memory. They come back if they are read again."""
        if os.name != "nt":  # which has no madvise
            start = offset - offset % mmap.PAGESIZE
            self.mapping.madvise(mmap.MADV_DONTNEED, start, offset + size - start)


def _close(descriptor: int) -> None:
    if sys.platform == "linux":
        _end_lease(descriptor)  # which the mapping's own descriptor would keep alive
    os.close(descriptor)


if sys.platform == "linux":
    import fcntl

    _F_SETOWN_EX, _F_OWNER_TID, _MAP_FIXED = 15, 0, 0x10
    _SIGNAL = signal.SIGURG  # harmless if it strays, unlike the default SIGIO
    _leased: weakref.WeakValueDictionary[int, MappedFile] = weakref.WeakValueDictionary()  # by descriptor

    def _lease(file: MappedFile) -> None:
        """The kernel refuses for another user's file, for one that is open for writing, and on some file systems."""
        with suppress(OSError, RuntimeError):  # the second if the system allows no more threads
            fcntl.fcntl(file.descriptor, fcntl.F_SETSIG, _SIGNAL)
            fcntl.fcntl(file.descriptor, _F_SETOWN_EX, struct.pack("ii", _F_OWNER_TID, _watcher().native_id))
            fcntl.fcntl(file.descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            _leased[file.descriptor] = file
            if _is_wanted(file):  # before it was listed
                signal.pthread_kill(_watcher().ident or 0, _SIGNAL)

    def _end_lease(descriptor: int) -> None:
        with suppress(OSError):  # if there is none
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    def _is_wanted(file: MappedFile) -> bool:
        return fcntl.fcntl(file.descriptor, fcntl.F_GETLEASE) == fcntl.F_UNLCK

    def _leased_files() -> list[MappedFile]:
        return [file for reference in _leased.valuerefs() if (file := reference())]  # safe beside other threads

    @cache
    def _watcher() -> threading.Thread:
        thread = threading.Thread(target=_watch, name="ternkit-leases", daemon=True)
        thread.start()
        return thread

    def _watch() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # the others are the main thread's
        while True:
            _yield_to_writers()
            signal.sigwait([_SIGNAL])

    def _yield_to_writers() -> None:
        for file in filter(_is_wanted, _leased_files()):
            _leased.pop(file.descriptor, None)
            original = os.dup(file.descriptor)
            try:
                _move_to_copy(file)
            except OSError as error:
                notes.warning(f"Warning: {file.path} is being overwritten, and no copy could be kept: {error}")
            finally:
                _close(original)

    def _move_to_copy(file: MappedFile) -> None:
        """The address and the descriptor's number stay, so running kernels notice nothing."""
        size, done = len(file.mapping), 0
        with tempfile.TemporaryFile() as copy:
            while sent := os.sendfile(copy.fileno(), file.descriptor, done, size - done):
                done += sent
            address = ctypes.c_void_p(np.frombuffer(file.mapping, np.uint8).ctypes.data)
            how = (mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED)
            libc = ctypes.CDLL(None, use_errno=True)
            libc.mmap.restype = ctypes.c_ssize_t
            if libc.mmap(address, ctypes.c_size_t(size), *how, copy.fileno(), ctypes.c_long(0)) == -1:
                raise OSError(os.strerror(ctypes.get_errno()))
            os.dup2(copy.fileno(), file.descriptor, inheritable=False)

    def _lease_again() -> None:
        """A forked child has no watcher, and shares its parent's leases until it opens the files itself."""
        _watcher.cache_clear()
        for file in _leased_files():
            del _leased[file.descriptor]
            with suppress(OSError), open(f"/proc/self/fd/{file.descriptor}", "rb") as own:  # noqa: PTH123
                os.dup2(own.fileno(), file.descriptor, inheritable=False)
                _lease(file)

    os.register_at_fork(after_in_child=_lease_again)
