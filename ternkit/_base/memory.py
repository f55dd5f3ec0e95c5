"""Refusing work that cannot fit, before the system kills it, and giving back what is free."""

import ctypes
from contextlib import suppress

from ternkit._base.amounts import file_size
from ternkit._base.errors import require

_ROOMY_SHARE = 0.75  # of the machine's memory; the system and other programs need the rest


def fits_easily(needed: int) -> bool:
    import psutil

    return needed <= _ROOMY_SHARE * psutil.virtual_memory().total


def require_memory(needed: int, advice: str) -> None:
    import psutil

    present = psutil.virtual_memory().total
    shortage = f"this needs at least {file_size(needed)}, but the machine has {file_size(present)}"
    require(needed <= present, f"{shortage}; {advice}")


def return_free_memory() -> None:
    """Gives the system the gaps that many small allocations have left."""
    with suppress(AttributeError, TypeError):  # only glibc keeps them, and has this function
        ctypes.CDLL(None).malloc_trim(0)
