"""A `tk_engine` that Python's threads, and forked processes, can share."""

import os
import threading
import weakref
from typing import Any

from ternkit.plugin import require
from ternkit_cpu._native import lib, tiers


class Pool:
    """One process's worker threads, which stop when this is collected.

    Hold `lock` to use `handle`, or memory that steps write. It is a bare lock because Ctrl-C can leave a context
    manager that is written in Python half entered.
    """

    def __init__(self, tier: str, threads: int) -> None:
        self.lock = threading.Lock()
        self.handle = lib.tk_open(tiers()[tier], threads)
        require(self.handle, f"cannot start {threads} threads; ask for fewer")
        weakref.finalize(self, _close, self.handle, os.getpid()).atexit = False


def _close(handle: Any, process: int) -> None:
    if process == os.getpid():  # a child of fork has no threads to join
        lib.tk_close(handle)


class Engine:
    def __init__(self, tier: str, threads: int) -> None:
        self.tier = tier
        self.threads = threads
        self._pools = {os.getpid(): Pool(tier, threads)}

    @property
    def pool(self) -> Pool:
        """This process's pool. A child starts its own: a fork copies no thread, and may copy a lock that is held."""
        process = os.getpid()
        if process not in self._pools:
            self._pools.setdefault(process, Pool(self.tier, self.threads))  # another thread may have been first
        return self._pools[process]
