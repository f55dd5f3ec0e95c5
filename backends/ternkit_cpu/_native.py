"""The C library. tk.h describes it."""

import os
import re
from functools import cache
from importlib.resources import files
from itertools import count, takewhile
from typing import Any

import cffi
import numpy as np

from ternkit.plugin import Precision

ffi: Any = cffi.FFI()
ffi.cdef(re.sub(r"(?m)^#.*", "", files("ternkit_cpu").joinpath("tk.h").read_text("utf-8")))
_LIBRARY = files("ternkit_cpu").joinpath("tk.dll" if os.name == "nt" else "tk.so")
# Python's exit would unload the library under worker threads that are still spinning in it.
_NEVER_UNLOAD = getattr(os, "RTLD_NODELETE", 0)
# The override serves builds for other instruction sets, or with sanitizers.
lib: Any = ffi.dlopen(os.environ.get("TERNKIT_CPU_LIBRARY") or str(_LIBRARY), _NEVER_UNLOAD)

PANEL = 16  # rows of weights, or keys, that the kernels take side by side
FORMATS = {
    Precision.F32: lib.TK_F32,
    Precision.F16: lib.TK_F16,
    Precision.BF16: lib.TK_BF16,
    Precision.I8: lib.TK_I8,
    Precision.I6: lib.TK_I6,
    Precision.I5: lib.TK_I5,
    Precision.I4: lib.TK_I4,
    Precision.T1_58: lib.TK_TRITS,
}


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def address(array: np.ndarray) -> Any:
    """A `void *` that does not keep `array` alive."""
    return ffi.cast("void *", array.ctypes.data)


@cache
def tiers() -> dict[str, int]:
    """The number of each tier that this processor runs, slowest first."""
    names = takewhile(bool, map(lib.tk_tier_name, count()))
    return {ffi.string(name).decode(): tier for tier, name in enumerate(names) if lib.tk_tier_runs(tier)}
