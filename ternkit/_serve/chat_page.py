"""The server's side of the chat page: its files, and the rendering of its replies."""

import asyncio
from importlib.resources import files

from fastapi import Request
from fastapi.responses import Response
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from ternkit._base.isolated import ask
from ternkit._serve.exchange import read_body
from ternkit._serve.requests import ApiError, Body, parse
from ternkit._serve.served import blaming

MAX_BODY = 1 << 20  # bytes
MAX_WAITING = 32  # texts; a page sends one at a time
_FILES = {
    "index.html": "text/html",
    "chat.css": "text/css",
    "chat.js": "text/javascript",
    "client.js": "text/javascript",
    "markdown.js": "text/javascript",
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def page_file(name: str) -> Response:
    if name not in _FILES:
        raise HTTPException(404)
    return Response((files(__package__) / "page" / name).read_bytes(), media_type=_FILES[name], headers=_HEADERS)


class _Text(Body):
    text: str


class Renderer:
    """Renders Markdown in a child process, where a long text takes no time from the thread that runs the model."""

    def __init__(self) -> None:
        self._waiting = asyncio.Semaphore(MAX_WAITING)
        self._turn = asyncio.Lock()  # the child has one text at a time, so one thread is enough to wait for it

    async def render(self, http: Request) -> dict[str, str]:
        if self._waiting.locked():
            raise ApiError("too many texts wait to be rendered; try again", None, "queue_full", 429)
        async with self._waiting:
            request = parse(_Text, await read_body(http, MAX_BODY))
            async with self._turn:
                with blaming("text"):
                    return await run_in_threadpool(ask, "markdown", "rendering it", text=request.text)
