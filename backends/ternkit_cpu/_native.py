"""The C library, and an engine of it that Python threads can share."""

import mmap
import os
import re
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.resources import files
from itertools import count, takewhile
from typing import Any

import cffi
import numpy as np

from ternkit.plugin import Precision, TernkitError, require

ffi: Any = cffi.FFI()
ffi.cdef(re.sub(r"(?m)^#.*", "", files("ternkit_cpu").joinpath("tk.h").read_text("utf-8")))
_LIBRARY = files("ternkit_cpu").joinpath("tk.dll" if os.name == "nt" else "tk.so")
# The override serves builds for other instruction sets, or with sanitizers.
lib: Any = ffi.dlopen(os.environ.get("TERNKIT_CPU_LIBRARY") or str(_LIBRARY))

PANEL = 16
FORMATS = {
    Precision.F32: lib.TK_F32,
    Precision.F16: lib.TK_F16,
    Precision.BF16: lib.TK_BF16,
    Precision.I8: lib.TK_I8,
    Precision.I4: lib.TK_I4,
    Precision.T1_58: lib.TK_TRITS,
}
_HUGE_PAGE = 2 << 20


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def address(array: np.ndarray) -> Any:
    """A `void *` that does not keep `array` alive."""
    return ffi.cast("void *", array.ctypes.data)


def zeroed_bytes(size: int, huge: bool) -> np.ndarray:
    """Page-aligned memory that costs nothing until it is touched. `huge` suits what will be touched all over."""
    slack = _HUGE_PAGE if huge and size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE") else 0
    try:
        # Private, so that a fork shares nothing. Windows has no fork.
        mapping = mmap.mmap(-1, max(size + slack, 1), access=mmap.ACCESS_WRITE if os.name == "nt" else mmap.ACCESS_COPY)
    except (OSError, OverflowError):
        raise TernkitError(f"out of memory: cannot allocate {size / 1e9:.1f} GB") from None
    memory = np.frombuffer(mapping, np.uint8)
    if slack:
        with suppress(OSError):  # a kernel built without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)
        memory = memory[-memory.ctypes.data % _HUGE_PAGE :]
    return memory[:size]


@cache
def tiers() -> dict[str, int]:
    """The number of each tier that this processor runs, slowest first."""
    names = takewhile(bool, map(lib.tk_tier_name, count()))
    return {ffi.string(name).decode(): tier for tier, name in enumerate(names) if lib.tk_tier_runs(tier)}


class Engine:
    def __init__(self, tier: str, threads: int) -> None:
        self.tier, self.threads = tier, threads
        self._start()

    def _start(self) -> None:
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._handle = lib.tk_open(tiers()[self.tier], self.threads)
        require(self._handle, f"cannot start {self.threads} threads; ask for fewer")
        weakref.finalize(self, _close, self._handle, self._pid).atexit = False

    @contextmanager
    def held(self) -> Iterator[Any]:
        """The `tk_engine`, for one caller at a time."""
        if self._pid != os.getpid():  # threads do not survive a fork
            self._start()
        with self._lock:
            yield self._handle


def _close(handle: Any, owner: int) -> None:
    if owner == os.getpid():
        lib.tk_close(handle)
