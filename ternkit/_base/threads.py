"""How many threads to use, and a cached property that is safe with threads and forks."""

import math
import os
from collections.abc import Callable
from numbers import Integral
from pathlib import Path
from typing import Any, Generic, TypeVar

from ternkit._base.errors import require

MAX_THREADS = 1024
_T = TypeVar("_T")


class lazy(Generic[_T]):
    """`functools.cached_property` without its lock of Python 3.11, on which the child of a fork can wait for ever.

    Threads that race may each compute a value, but all get the same one.
    """

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> _T:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


def thread_count(requested: int | None) -> int:
    if requested is None and hasattr(os, "sched_getaffinity"):
        return usable_cores(os.sched_getaffinity(0), Path("/"))
    if requested is None:  # macOS and Windows
        import psutil

        return psutil.cpu_count(logical=False) or 1
    allowed = isinstance(requested, Integral) and 1 <= requested <= MAX_THREADS
    require(allowed, f"threads must be a whole number between 1 and {MAX_THREADS}, not {requested!r}")
    return int(requested)


def usable_cores(cpus: set[int], root: Path) -> int:
    """The physical cores among `cpus`, within the container's quota. A core's second thread only slows the first."""
    topology = root / "sys/devices/system/cpu"
    cores = {_text(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus}
    return max(1, int(min(len(cores), _quota(root))))


def _quota(root: Path) -> float:
    """CPUs' worth of time that control groups allow: the least of version 1's and of version 2's hierarchy."""
    groups = root / "sys/fs/cgroup"
    own = Path(_text(root / "proc/self/cgroup").rpartition("0::/")[2].partition("\n")[0])
    limits = [_text(groups / folder / "cpu.max").split() for folder in (own, *own.parents)]
    limits.append([_text(groups / "cpu" / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")])
    return min((int(limit[0]) / int(limit[1]) for limit in limits if limit and limit[0].isdigit()), default=math.inf)


def _text(path: Path) -> str:
    return path.read_text().strip() if os.access(path, os.R_OK) else ""
