"""The routes, and who may use them."""

import asyncio
import re
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Annotated

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ternkit._serve.answers import Json
from ternkit._serve.chat import ChatCompletion
from ternkit._serve.chat_page import Renderer, page_file
from ternkit._serve.completions import Completion
from ternkit._serve.embeddings import Embeddings
from ternkit._serve.engine_thread import EngineThread
from ternkit._serve.exchange import Exchange, error_response
from ternkit._serve.metrics import Metrics
from ternkit._serve.requests import ApiError, ChatRequest, CompletionRequest, EmbeddingRequest
from ternkit._serve.responses import ResponsesAnswer
from ternkit._serve.responses_input import ResponsesRequest
from ternkit._serve.served import Served

READ_SECONDS = 60  # a client that has stopped reading must not keep its place in the queue


def _host(http: Request) -> str:
    """The request's Host header, without its port or the brackets of IPv6."""
    return re.sub(r":[0-9]*$", "", http.headers.get("host", "")).strip("[]").lower()


def make_app(
    served: Served,
    engine: EngineThread,
    metrics: Metrics,
    api_key: str | None,
    local_names: set[str],
    max_open: int,
    origins: Sequence[str] = (),
) -> ASGIApp:
    """The application. Without a key, requests must be addressed to one of `local_names`, if there are any.

    Browsers let the pages of `origins` call it.
    """
    app = FastAPI(openapi_url=None)  # its pages load scripts from the network
    card = {"object": "model", "created": int(time.time()), "owned_by": "ternkit"}
    renderer = Renderer()
    open_requests = asyncio.Semaphore(max_open)

    async def guard(http: Request) -> None:
        if api_key:
            scheme, _, given = http.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode(), api_key.encode()):
                raise ApiError("the API key is missing or wrong", None, "invalid_api_key", 401)
        elif local_names and _host(http) not in local_names:  # any site can point a name of its own at us
            raise ApiError("without --api-key, this server answers only as localhost", None, "unknown_host", 403)

    async def admit(http: Request) -> AsyncIterator[Exchange]:
        if open_requests.locked():
            metrics.requests.labels(http.scope["path"], "429").inc()
            raise ApiError(f"the queue is full, with {max_open} requests open; try again", None, "queue_full", 429)
        async with open_requests:
            exchange = Exchange(http, served, engine, metrics)
            try:
                yield exchange
            finally:  # once the response has been sent or given up
                exchange.close()

    api = APIRouter(dependencies=[Depends(guard)])

    @api.post("/v1/chat/completions")
    async def chat(exchange: Annotated[Exchange, Depends(admit)]) -> Response:
        return await exchange.respond(ChatRequest, ChatCompletion)

    @api.post("/v1/responses")
    async def respond(exchange: Annotated[Exchange, Depends(admit)]) -> Response:
        return await exchange.respond(ResponsesRequest, ResponsesAnswer)

    @api.post("/v1/completions")
    async def complete(exchange: Annotated[Exchange, Depends(admit)]) -> Response:
        return await exchange.respond(CompletionRequest, Completion)

    @api.post("/v1/embeddings")
    async def embed(exchange: Annotated[Exchange, Depends(admit)]) -> Response:
        return await exchange.respond(EmbeddingRequest, Embeddings)

    @api.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [{"id": name} | card for name in served.names]}

    @api.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        served.check_name(name)
        return {"id": name} | card

    @api.get("/metrics")
    async def report() -> Response:
        return Response(prometheus_client.generate_latest(metrics.registry), media_type="text/plain; version=0.0.4")

    @api.post("/page/markdown")
    async def markdown(http: Request) -> Json:
        return await renderer.render(http)

    app.include_router(api)

    @app.get("/health")
    async def health() -> Json:
        if not engine.healthy:
            raise ApiError("the model's thread has stopped", status=503)
        return {"status": "ok"}

    @app.get("/")
    @app.get("/chat.css")
    @app.get("/chat.js")
    @app.get("/page/{name}")
    async def page(http: Request) -> Response:
        return page_file(http.scope["path"].rpartition("/")[2] or "index.html")

    @app.exception_handler(ApiError)
    @app.exception_handler(HTTPException)
    async def refuse(http: Request, error: Exception) -> Response:
        return error_response(error)

    if origins:
        methods = ["GET", "POST"]
        app.add_middleware(CORSMiddleware, origins, methods, allow_headers=["*"], expose_headers=["Retry-After"])
    return _without_stragglers(app)


def _without_stragglers(app: ASGIApp) -> ASGIApp:
    """Gives up on a client that does not read, and on those that are left when the server exits."""

    async def run(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(READ_SECONDS):
                await send(message)

        with suppress(TimeoutError, ClientDisconnect, asyncio.CancelledError):  # uvicorn then closes the connection
            await app(scope, receive, send_in_time)

    return run
