"""A `tk_engine` that Python's threads, and forked processes, can share."""

import os
import threading
import weakref
from typing import Any

from ternkit.plugin import require
from ternkit_cpu._native import lib, tiers


class Pool:
    """One process's worker threads. Hold `lock` to use `handle`, or memory that steps write.

    It is a bare lock because Ctrl-C can leave a context manager that is written in Python half entered.
    """

    def __init__(self, tier: str, threads: int) -> None:
        self.lock = threading.Lock()
        self.handle = lib.tk_open(tiers()[tier], threads)
        require(self.handle, f"cannot start {threads} threads; ask for fewer")
        weakref.finalize(self, _close, self.handle, os.getpid()).atexit = False


def _close(handle: Any, owner: int) -> None:
    if owner == os.getpid():
        lib.tk_close(handle)


class Engine:
    def __init__(self, tier: str, threads: int) -> None:
        self.tier = tier
        self.threads = threads
        self._pools = {os.getpid(): Pool(tier, threads)}

    @property
    def pool(self) -> Pool:
        """A fork copies no thread, and may copy a lock that is held. So a child starts a pool of its own."""
        process = os.getpid()
        return self._pools.get(process) or self._pools.setdefault(process, Pool(self.tier, self.threads))
