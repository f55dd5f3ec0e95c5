"""Keeps a mapped file's bytes when another program writes over it. Only Linux allows this.

Reading a mapping past the file's new end kills the process, and before that end it gives another model's bytes. So
each file is leased (see F_SETLEASE in fcntl(2)): the kernel then holds a writer back and signals a thread of ours,
which moves the mapping to a private copy and lets the writer go on. Until then this costs no time or memory.
"""

import ctypes
import fcntl
import mmap
import os
import signal
import struct
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Protocol

import numpy as np

from ternkit._base.errors import notes

_F_SETOWN_EX = 15
_F_OWNER_TID = 0
_MAP_FIXED = 0x10
_SIGNAL = signal.SIGURG  # harmless if it strays, unlike the default SIGIO


class _Mapped(Protocol):
    path: Path
    descriptor: int
    mapping: mmap.mmap


# A lease has a descriptor of its own, and ends when that is closed. Each is listed with the call that closes it.
_leases = weakref.WeakKeyDictionary[_Mapped, tuple[int, Callable[[], object]]]()


def protect(file: _Mapped) -> None:
    """Leases a file, unless the kernel refuses: for another user's, one open for writing, and on some file systems."""
    with suppress(OSError, RuntimeError):  # the second if the system allows no more threads
        lease = os.open(f"/proc/self/fd/{file.descriptor}", os.O_RDONLY)
        close = weakref.finalize(file, os.close, lease)
        fcntl.fcntl(lease, fcntl.F_SETSIG, _SIGNAL)
        fcntl.fcntl(lease, _F_SETOWN_EX, struct.pack("ii", _F_OWNER_TID, _watcher().native_id))
        fcntl.fcntl(lease, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        _leases[file] = (lease, close)
        signal.pthread_kill(_watcher().ident or 0, _SIGNAL)  # a writer may have come before it was listed


def _leased_files() -> list[_Mapped]:
    return [file for reference in _leases.keyrefs() if (file := reference())]  # safe beside other threads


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
    for file in _leased_files():
        lease, close = _leases[file]
        with suppress(OSError):  # at exit, the lease may be closed already
            if fcntl.fcntl(lease, fcntl.F_GETLEASE) == fcntl.F_UNLCK:  # as it reads while a writer waits
                del _leases[file]
                _move_to_copy(file)
                close()


def _move_to_copy(file: _Mapped) -> None:
    """Maps a private copy in the file's place. The address and the descriptor stay, so kernels notice nothing."""
    size = len(file.mapping)
    address = ctypes.c_void_p(np.frombuffer(file.mapping, np.uint8).ctypes.data)
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    try:
        with tempfile.TemporaryFile() as copy:
            done = 0
            while sent := os.sendfile(copy.fileno(), file.descriptor, done, size - done):
                done += sent
            how = (mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED)
            if libc.mmap(address, ctypes.c_size_t(size), *how, copy.fileno(), ctypes.c_long(0)) == -1:
                raise OSError(os.strerror(ctypes.get_errno()))
            os.dup2(copy.fileno(), file.descriptor, inheritable=False)
    except OSError as error:
        notes.warning(f"Warning: {file.path} is being overwritten, and no copy could be kept: {error}")


def _lease_again() -> None:
    """Takes new leases in a forked child, which has no watcher and would keep its parent's leases alive."""
    _watcher.cache_clear()
    for file in _leased_files():
        _, close = _leases.pop(file)
        close()
        protect(file)


os.register_at_fork(after_in_child=_lease_again)
