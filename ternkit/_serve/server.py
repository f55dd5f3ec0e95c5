"""The socket, the cache's size, and starting and stopping."""

import asyncio
import functools
import ipaddress
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from ternkit._base import about, notes, require
from ternkit._generate.language import Language
from ternkit._generate.slots import Slots, bytes_of_a_slot
from ternkit._runtime.runtime import Runtime
from ternkit._serve.app import make_app
from ternkit._serve.connections import ACCEPTED_AT_ONCE, Connection, Connections, connection_limit
from ternkit._serve.engine_thread import EngineThread
from ternkit._serve.metrics import Metrics
from ternkit._serve.served import Served

DEFAULT_CONTEXT = 4096
DEFAULT_SLOTS = 8
DEFAULT_CACHE_BYTES = 3e9
_BACKLOG = 2048  # connections that the system holds until they are accepted
_EXIT_SECONDS = 5  # for clients to read that the server is shutting down


def listen(host: str, port: int) -> socket.socket:
    require(host.isascii() and host.isprintable(), f"{host!a} is no address or host name")
    with about(f"cannot listen on {host}, port {port}"):
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # connections inherit it; a piece goes at once
    return listener


class Server(uvicorn.Server):
    def __init__(
        self,
        language: Language,
        listener: socket.socket,
        name: str,
        api_key: str | None = None,
        template: str | None = None,
        context: int | None = None,
        slots: int | None = None,
        queue: int = 64,
        aliases: Sequence[str] = (),
        origins: Sequence[str] = (),
        *,
        draft: Runtime | None = None,
        speculate: int = 0,
        inline_reasoning: bool = False,
    ) -> None:
        runtime = language.runtime
        longest = runtime.language_model.context
        context = context or min(longest, DEFAULT_CONTEXT)
        require(context <= longest, f"the context must be between 1 and the model's {longest}")
        served = Served(
            language, name, context, template, aliases=aliases, speculate=speculate, inline_reasoning=inline_reasoning
        )
        each = bytes_of_a_slot(runtime, draft, context)
        slots = slots or max(1, min(DEFAULT_SLOTS, int(DEFAULT_CACHE_BYTES / each) - 1))  # one is spare, for embeddings
        size = f"{slots} slots of {context} tokens, in up to {(slots + 1) * each / 1e6:.0f} MB of cache"
        with about(size):
            cache = Slots(runtime, context, slots, draft, spare=True)

        address, port = listener.getsockname()[:2]
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        local = ipaddress.ip_address(address).is_loopback
        if not local and not api_key:
            notes.warning("Anyone who can reach this machine can use the model; --api-key prevents that.")
        if "*" in origins and not api_key:
            notes.warning("Any web site that you visit can use the model; --api-key prevents that.")
        connections = Connections(connection_limit(slots + queue))
        key = "behind an API key" if api_key else "and no API key"
        self._listener = listener
        self._greeting = f"Serving {name} at {self.url} with {size}, {key}."
        metrics = Metrics()
        self._engine = EngineThread(cache, metrics.count)
        metrics.running.set_function(self._engine.running_jobs)
        metrics.waiting.set_function(self._engine.waiting_jobs)
        local_names = {"localhost", address} if local else set()
        app = make_app(served, self._engine, metrics, api_key, local_names, slots + queue, origins)
        config = uvicorn.Config(
            app,
            loop="asyncio",  # uvloop would accept without ACCEPTED_AT_ONCE
            http=functools.partial(Connection, connections),  # type: ignore[arg-type]
            ws="none",
            backlog=ACCEPTED_AT_ONCE,
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=_EXIT_SECONDS,
        )
        super().__init__(config)

    def serve_forever(self) -> None:
        """Serves until a signal, or until `should_exit` is set."""
        self.run([self._listener])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # These parse and tokenize. More would only share the GIL, and each keep a heap of its own.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
        await super().startup(sockets)
        self._listener.listen(_BACKLOG)  # asyncio takes one number for this and for ACCEPTED_AT_ONCE
        notes.info(self._greeting)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.to_thread(self._engine.close)  # open requests get an error, and do not hold the exit up
        await super().shutdown(sockets)
