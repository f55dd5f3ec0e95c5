"""A bound on the server's connections, so that idle ones cannot use up its file descriptors."""

import asyncio
import sys
from typing import Any

import psutil
from uvicorn.protocols.http.h11_impl import H11Protocol

from ternkit._base import notes, require

MAX_IDLE = 1024  # connections beyond those of the requests that may be open
ACCEPTED_AT_ONCE = 16  # in a turn of the event loop; those that they displace are closed some turns later
_SPARE_FILES = 8 * ACCEPTED_AT_ONCE  # for those, and for the page's files and the pipes of child processes


def connection_limit(open_requests: int) -> int:
    """How many connections to keep. It raises the process's limit on open files as far as they need and it may."""
    wanted = open_requests + MAX_IDLE
    if sys.platform == "win32":  # which has no such limit
        return wanted
    import resource

    others = psutil.Process().num_fds() + _SPARE_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = wanted + others if hard == resource.RLIM_INFINITY else min(wanted + others, hard)
    require(files > others, f"the server needs a limit of more than {others} open files; raise it with `ulimit -n`")
    if soft != resource.RLIM_INFINITY and soft < files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    if files - others <= open_requests:
        notes.warning(f"The limit of {hard} open files leaves {files - others} connections, too few for the queue.")
    return files - others


class Connections:
    """The open connections. One too many displaces the one that has been idle the longest."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._open: dict[Connection, None] = {}  # by when each was made or last answered
        self._warned = False

    def add(self, connection: "Connection") -> None:
        """Adds a connection, or moves it to the end."""
        self.discard(connection)
        self._open[connection] = None
        if len(self._open) <= self._limit:
            return
        oldest = next(other for other in self._open if other.idle)  # the new one, if all others are busy
        self.discard(oldest)
        oldest.transport.abort()  # `close` would wait for a client that does not read
        if not self._warned:
            self._warned = True
            notes.warning(f"There are {self._limit} connections, so each further one closes the longest idle.")

    def discard(self, connection: "Connection") -> None:
        self._open.pop(connection, None)


class Connection(H11Protocol):
    """uvicorn's HTTP connection, which alone would wait for ever for a request."""

    def __init__(self, peers: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._peers = peers

    @property
    def idle(self) -> bool:
        """Whether no request is being answered. The headers of one may be on their way."""
        return self.cycle is None or self.cycle.response_complete

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._peers.add(self)

    def on_response_complete(self) -> None:
        if not self.transport.is_closing():
            self._peers.add(self)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._peers.discard(self)
        super().connection_lost(exc)
