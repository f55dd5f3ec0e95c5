"""One request's way through the server: its body in, its jobs to the engine, and their pieces out."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Sequence

from fastapi import Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ternkit._base import TernkitError, notes
from ternkit._base.isolated import SlowError, hurried
from ternkit._generate.engine import Event, Order
from ternkit._generate.grammar import SchemaError
from ternkit._generate.jobs import Piece
from ternkit._serve.answers import Answer, Json, Streamable
from ternkit._serve.engine_thread import EngineThread, ShutdownError
from ternkit._serve.metrics import Metrics
from ternkit._serve.requests import AnyRequest, ApiError, SamplingRequest, parse
from ternkit._serve.served import Served

MAX_BODY = 8 << 20  # bytes
BODY_SECONDS = 60  # a sender that has stalled must not keep its place in the queue
_STATUSES = {SchemaError: 400, ShutdownError: 503}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def error_object(error: Exception) -> tuple[int, Json]:
    """An error's status, and its body in OpenAI's shape."""
    message = str(error)
    if isinstance(error, ApiError):
        status = error.status
    elif isinstance(error, HTTPException):
        status = error.status_code
        message = error.detail
    elif isinstance(error, TernkitError):
        status = _STATUSES.get(type(error), 500)
    else:
        notes.error("A request failed.", exc_info=error)
        status = 500
        message = "the server failed; its log says why"
    kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    fields = {name: getattr(error, name, None) for name in ("param", "code")}
    return status, {"error": {"message": message, "type": kind, **fields}}


def error_response(error: Exception) -> Response:
    status, body = error_object(error)
    return JSONResponse(body, status, _HEADERS.get(status, getattr(error, "headers", None)))


class Exchange:
    """One request, from reading its body to the last byte of its answer."""

    def __init__(self, http: Request, served: Served, engine: EngineThread, metrics: Metrics) -> None:
        self._http = http
        self._served = served
        self._engine = engine
        self._metrics = metrics
        self._start = time.perf_counter()
        self._outcome = "cancelled"
        self._user = ""
        self._events = asyncio.Queue[Event]()
        self._begun: tuple[Answer, Order, asyncio.Task[None]] | None = None

    async def respond(self, kind: type[AnyRequest], make: Callable[[Served, AnyRequest], Answer]) -> Response:
        try:
            request = await asyncio.to_thread(parse, kind, await read_body(self._http, MAX_BODY))
            self._served.check_name(request.model)
            self._user = f", for {request.user!r}" if request.user else ""
            answer = await self._prepare(request, make)
            loop = asyncio.get_running_loop()
            put = self._events.put_nowait  # `self` in the lambda would make a cycle
            order = Order(answer.jobs, lambda event: loop.call_soon_threadsafe(put, event))
            self._engine.submit(order)
            self._begun = (answer, order, asyncio.create_task(self._await_disconnect()))
            if isinstance(request, SamplingRequest) and isinstance(answer, Streamable) and request.stream:
                chunks = self._stream(answer)
                return StreamingResponse(chunks, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
            return await self._whole(answer)
        except ClientDisconnect:
            return Response(status_code=499)  # which nobody reads
        except Exception as error:
            response = error_response(error)
            self._outcome = str(response.status_code)
            return response

    async def _prepare(self, request: AnyRequest, make: Callable[[Served, AnyRequest], Answer]) -> Answer:
        """Makes the jobs on another thread. A schema that is slow to compile then waits only behind its like."""
        served = self._served
        run = asyncio.get_running_loop().run_in_executor
        if not request.has_grammar:
            return await run(None, make, served, request)
        try:
            return await run(served.grammar_thread, hurried()(make), served, request)
        except SlowError:
            return await run(served.slow_grammar_thread, make, served, request)

    def close(self) -> None:
        """Counts and logs the request, however it has ended. Any job that is left stops before its next step."""
        route = self._http.scope["path"]
        seconds = time.perf_counter() - self._start
        counts = ""
        if self._begun:
            answer, order, watcher = self._begun
            self._begun = None
            order.cancelled = True
            watcher.cancel()
            usage = answer.usage()
            counts = f", {usage['prompt_tokens']} tokens in and {usage.get('completion_tokens', 0)} out"
        self._metrics.requests.labels(route, self._outcome).inc()
        self._metrics.duration.observe(seconds)
        notes.info(f"{route} {self._outcome} in {seconds:.2f} s{counts}{self._user}")

    async def _await_disconnect(self) -> None:
        await self._http.receive()  # after the body, only a disconnect can come
        self._events.put_nowait(ClientDisconnect())

    async def _pieces(self, unfinished: int) -> AsyncIterator[tuple[int, Piece]]:
        first = True
        while unfinished:
            event = await self._events.get()
            if isinstance(event, Exception):
                raise event
            if first:
                self._metrics.first_piece.observe(time.perf_counter() - self._start)
            if event[1].finish is not None:
                unfinished -= 1
            first = False
            yield event
        self._outcome = "200"

    async def _whole(self, answer: Answer) -> Response:
        parts: list[list[Piece]] = [[] for _ in answer.jobs]
        async for number, piece in self._pieces(len(parts)):
            parts[number].append(piece)
        return await asyncio.to_thread(lambda: JSONResponse(answer.whole([Piece.joined(pieces) for pieces in parts])))

    async def _stream(self, answer: Streamable) -> AsyncIterator[str]:
        try:
            if opening := answer.opening():
                yield _encoded(opening)
            async for number, piece in self._pieces(len(answer.jobs)):
                yield _encoded(answer.events(number, piece))
                await asyncio.sleep(0)  # with pieces waiting, nothing else would run, nor a disconnect be seen
        except ClientDisconnect:
            return
        except Exception as error:
            status, body = error_object(error)
            self._outcome = str(status)
            yield _encoded(answer.failure(body))
            return
        yield _encoded(answer.closing())


async def read_body(http: Request, limit: int) -> bytes:
    """A request's JSON, of up to `limit` bytes."""
    headers = http.headers
    # A page of another site can post forms and plain text here, but no JSON.
    if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError("the body must be sent with Content-Type: application/json", status=415)
    _check_size(int(headers.get("content-length", 0)), limit)
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in http.stream():
                body += part
                _check_size(len(body), limit)
    except TimeoutError:
        raise ApiError(f"the body did not arrive within {BODY_SECONDS} s", status=408) from None
    return bytes(body)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(f"the body is over the limit of {limit >> 20} MiB", None, "request_too_large", 413)


def _encoded(events: Sequence[Json | str]) -> str:
    """Server-sent events. Their JSON is ASCII, so no client finds a line break in it."""
    lines = []
    for event in events:
        if not isinstance(event, str) and "type" in event:
            lines.append(f"event: {event['type']}\n")
        lines.append(f"data: {event if isinstance(event, str) else json.dumps(event, separators=(',', ':'))}\n\n")
    return "".join(lines)
