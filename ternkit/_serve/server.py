"""The socket, the cache's size, and starting and stopping."""

import asyncio
import ipaddress
import socket
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from ternkit._base import about, notes, require
from ternkit._generate.engine import Engine
from ternkit._generate.language import Language
from ternkit._runtime.cache import slot_bytes
from ternkit._serve.app import make_app
from ternkit._serve.metrics import Metrics
from ternkit._serve.served import Served

DEFAULT_CONTEXT = 4096
DEFAULT_SLOTS = 8
DEFAULT_CACHE_BYTES = 3e9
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
    ) -> None:
        runtime = language.runtime
        longest = runtime.language_model.context
        context = context or min(longest, DEFAULT_CONTEXT)
        require(context <= longest, f"the context must be between 1 and the model's {longest}")
        served = Served(language, name, context, template)
        each = slot_bytes(runtime.cache_shape(context))
        slots = slots or max(1, min(DEFAULT_SLOTS, int(DEFAULT_CACHE_BYTES / each)))
        size = f"{slots} slots of {context} tokens, in up to {slots * each / 1e6:.0f} MB of cache"
        with about(size):
            cache = runtime.new_cache(context, slots)

        address, port = listener.getsockname()[:2]
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        local = ipaddress.ip_address(address).is_loopback
        if not local and not api_key:
            notes.warning("Anyone who can reach this machine can use the model; --api-key prevents that.")
        key = "behind an API key" if api_key else "and no API key"
        self._listener = listener
        self._greeting = f"Serving {name} at {self.url} with {size}, {key}."
        metrics = Metrics()
        self._engine = Engine(runtime, cache, metrics.count)
        metrics.running.set_function(self._engine.running_jobs)
        metrics.waiting.set_function(self._engine.waiting_jobs)
        local_names = {"localhost", address} if local else set()
        app = make_app(served, self._engine, metrics, api_key, local_names, slots + queue)
        config = uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=_EXIT_SECONDS)
        super().__init__(config)

    def serve_forever(self) -> None:
        """Serves until a signal, or until `should_exit` is set."""
        self.run([self._listener])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # These parse, tokenize and compile grammars. More would only share the GIL, and each keep a heap of its own.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
        await super().startup(sockets)
        notes.info(self._greeting)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.to_thread(self._engine.close)  # open requests get an error, and do not hold the exit up
        await super().shutdown(sockets)
