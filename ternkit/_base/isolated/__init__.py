"""Work on a stranger's template or schema, within limits of time and memory.

One operation in it, such as a power, a padding or an intersection of patterns, can take any amount of both, and no
thread can be stopped in the middle of one. So it is done in a child process, which can be.
"""

import functools
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Literal

import psutil

from ternkit._base.errors import TernkitError, require

MAX_SECONDS = 10
HURRIED_SECONDS = 0.25
MAX_MEMORY = 512 << 20  # bytes
_WATCH_SECONDS = 0.01  # in which a process can fill some tens of megabytes

Job = Literal["render", "try_grammar", "markdown"]  # the modules beside this one
_hurried = ContextVar("hurried", default=False)


class LimitError(TernkitError):
    """A template or a schema has passed a limit, so it must not be given to a library that has none."""


class SlowError(Exception):
    """A schema needs more time than `hurried` allows. Its work can be asked for again, outside that."""


@contextmanager
def hurried() -> Iterator[None]:
    """Inside this, a schema gets `HURRIED_SECONDS`, in a process of its own that slow schemas never hold for longer."""
    token = _hurried.set(True)
    try:
        yield
    finally:
        _hurried.reset(token)


def ask(job: Job, subject: str, **arguments: object) -> dict[str, str]:
    """Runs the job's `answer` in its child process. The arguments travel as JSON; a refusal begins with `subject`."""
    hurry = job == "try_grammar" and _hurried.get()
    worker = _worker(job, os.getpid(), hurry=True) if hurry else _worker(job, os.getpid())
    try:
        request = json.dumps([HURRIED_SECONDS if hurry else MAX_SECONDS, arguments])
    except (TypeError, ValueError, RecursionError) as error:
        raise TernkitError(f"{subject} takes only what JSON can hold: {error}") from None
    result = worker.ask(request)
    if "limit" in result:
        raise SlowError if hurry else LimitError(f"{subject} {result['limit']}")
    return result


class _Worker:
    """One process does a job for all threads, in turn. It ends when its input closes, and is replaced if lost."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._lock = threading.Lock()
        self._busy = threading.Event()
        self._child: _Child | None = None
        try:
            threading.Thread(target=self._watch, name=f"ternkit-{job}", daemon=True).start()
        except RuntimeError:
            raise TernkitError("cannot start a thread to watch the template or schema; use fewer threads") from None

    def ask(self, request: str) -> dict[str, str]:
        with self._lock:
            if self._child and not self._child.alive:
                self._child.close()
                self._child = None
            self._child = self._child or _Child(self._job)
            self._busy.set()
            try:
                return self._child.ask(request)
            finally:
                self._busy.clear()

    def _watch(self) -> None:
        """Polls the child's memory while it works, since only Linux can cap a process's memory by one call."""
        while self._busy.wait():
            time.sleep(_WATCH_SECONDS)
            if self._child:
                self._child.check_memory()


@functools.cache
def _worker(job: Job, owner: int, hurry: bool = False) -> _Worker:
    """The job's worker, or that for those in a `hurry`. `owner` is the asker's process id, so a fork gets its own."""
    return _Worker(job)


class _Child:
    def __init__(self, job: Job) -> None:
        command = [sys.executable, "-P", *(str(Path(__file__).with_stem(name)) for name in ("worker", job))]
        self._pipes = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, encoding="ascii"
        )
        assert self._pipes.stdin and self._pipes.stdout
        self._input = self._pipes.stdin
        self._output = self._pipes.stdout
        self._oversize = False
        greeting = self._output.readline().strip()
        require(greeting.isdigit(), f"the process `{' '.join(command)}` does not start; run it to see why")
        self._process = psutil.Process(int(greeting))  # on Windows, what we started may be only a launcher

    @property
    def alive(self) -> bool:
        """Whether it can take a request. `poll` alone misses a killed process until its last thread has ended."""
        with suppress(psutil.NoSuchProcess):
            return not self._oversize and self._pipes.poll() is None and self._process.status() != psutil.STATUS_ZOMBIE
        return False

    def ask(self, request: str) -> dict[str, str]:
        start = time.monotonic()
        line = ""
        try:
            with suppress(OSError):  # it has ended
                print(request, file=self._input, flush=True)
                line = self._output.readline()
        finally:
            if not line.endswith("\n"):  # after Ctrl-C too, or the next question would get this answer
                self.close()
        if self._oversize:
            return {"limit": f"takes more than {MAX_MEMORY >> 20} MiB of memory"}
        if not line.endswith("\n"):
            late = time.monotonic() - start >= MAX_SECONDS
            return {"limit": f"takes more than {MAX_SECONDS} s" if late else "has crashed its process"}
        return json.loads(line)

    def check_memory(self) -> None:
        with suppress(psutil.Error):
            if self._process.memory_info().rss > MAX_MEMORY:
                self._oversize = True
                self._process.kill()

    def close(self) -> None:
        with suppress(psutil.Error, OSError), self._pipes:
            self._process.kill()
