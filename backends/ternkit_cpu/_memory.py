"""Memory for the kernels, straight from the system."""

import mmap
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

import numpy as np

from ternkit.plugin import TernkitError
from ternkit_cpu._native import round_up

_LINE = 64
_HUGE_PAGE = 2 << 20


def allocate(sizes: Sequence[int], purpose: str, sparse: bool = False) -> list[np.ndarray]:
    """Arrays of `sizes` bytes, each starting on a cache line. They cost nothing until they are touched.

    They get huge pages unless they are `sparse`: touched only here and there.
    """
    # An odd number of lines keeps neighbours from starting in the same cache set.
    *starts, total = accumulate((round_up(size, 2 * _LINE) + _LINE for size in sizes), initial=0)
    alignment = _HUGE_PAGE if total >= _HUGE_PAGE and not sparse else _LINE
    try:
        # Private, so that a fork shares nothing. Windows has no fork.
        mapping = mmap.mmap(-1, total + alignment, access=mmap.ACCESS_WRITE if os.name == "nt" else mmap.ACCESS_COPY)
    except (OSError, OverflowError):
        raise TernkitError(f"out of memory: cannot allocate {total / 1e6:,.0f} MB for {purpose}") from None
    with suppress(AttributeError, OSError):  # only Linux takes this advice, and only if built with huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE if alignment == _HUGE_PAGE else mmap.MADV_NOHUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    memory = memory[-memory.ctypes.data % alignment :]
    return [memory[start : start + size] for start, size in zip(starts, sizes, strict=True)]
