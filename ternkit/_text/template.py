"""Chat templates, within limits.

A template is a stranger's program. Jinja's sandbox keeps it from files and modules, but one operation, such as a power,
a padding or the hash of a nested tuple, can take any time and memory, and no thread can be stopped inside it.
So templates are compiled and rendered in another process, `renderer.py`, which can be.
"""

import functools
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ternkit._errors import TernkitError, require

MAX_SOURCE = 1 << 18  # characters
MAX_OUTPUT = 1 << 23  # characters
MAX_SECONDS = 10  # to compile, or to render once
MAX_MEMORY = 512 << 20  # bytes
_WATCH_SECONDS = 0.01  # in which a process can fill some tens of megabytes

Message = Mapping[str, Any]  # role and content, and any tool calls; all as JSON could hold it


class TemplateLimitError(TernkitError):
    """The template has passed a limit, so it must not be given to a library that has none."""

    def __init__(self, excess: str) -> None:
        super().__init__(f"the chat template {excess}")


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        if len(source) > MAX_SOURCE:
            raise TemplateLimitError(f"has more than {MAX_SOURCE:,} characters")
        self._source, self._special_tokens = source, special_tokens
        self._run(None, "is invalid")

    def render(self, messages: Sequence[Message], reply: bool = True, tools: Sequence[object] | None = None) -> str:
        """With `reply`, the text ends where the assistant's next turn begins."""
        variables = {"messages": messages, "add_generation_prompt": reply, "tools": tools, "documents": None}
        return self._run({**self._special_tokens, **variables}, "failed")

    def _run(self, variables: Mapping[str, object] | None, failure: str) -> str:
        request = {"source": self._source, "variables": variables, "characters": MAX_OUTPUT, "seconds": MAX_SECONDS}
        answer = _renderer(os.getpid()).ask(json.dumps(request))
        if "limit" in answer:
            raise TemplateLimitError(answer["limit"])
        if "error" in answer:  # the template's own words, which may hold line breaks and a terminal's escapes
            cause = "".join(character if character.isprintable() else " " for character in answer["error"])
            raise TernkitError(f"the chat template {failure}: {cause}")
        return answer["text"]


class _Renderer:
    """One process serves all templates and threads, in turn. It ends when its input closes, and is replaced if lost."""

    def __init__(self) -> None:
        self._turn, self._busy = threading.Lock(), threading.Event()
        self._child: _Child | None = None
        threading.Thread(target=self._watch, name="ternkit-templates", daemon=True).start()

    def ask(self, request: str) -> dict[str, str]:
        with self._turn:
            if self._child and not self._child.alive:
                self._child.close()
                self._child = None
            self._child = self._child or _Child()
            self._busy.set()
            try:
                return self._child.ask(request)
            finally:
                self._busy.clear()

    def _watch(self) -> None:
        """Only Linux can cap a process's memory by one call, so it is looked at instead."""
        while self._busy.wait():
            time.sleep(_WATCH_SECONDS)
            if self._child:
                self._child.check_memory()


@functools.cache
def _renderer(owner: int) -> _Renderer:
    """By the id of the process that asks, so that a fork gets its own."""
    return _Renderer()


class _Child:
    def __init__(self) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("renderer.py"))]
        self._pipes = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, encoding="ascii"
        )
        assert self._pipes.stdin and self._pipes.stdout
        self._input, self._output, self._swollen = self._pipes.stdin, self._pipes.stdout, False
        greeting = self._output.readline().strip()
        require(greeting.isdigit(), f"chat templates need `{' '.join(command)}`, which does not start")
        self._process = psutil.Process(int(greeting))  # on Windows, what we started may be only a launcher

    @property
    def alive(self) -> bool:
        return not self._swollen and self._pipes.poll() is None

    def ask(self, request: str) -> dict[str, str]:
        start, line = time.monotonic(), ""
        try:
            with suppress(OSError):  # it has ended
                print(request, file=self._input, flush=True)
                line = self._output.readline()
        finally:
            if not line.endswith("\n"):  # after Ctrl-C too, or the next question would get this answer
                self.close()
        if self._swollen:
            raise TemplateLimitError(f"takes more than {MAX_MEMORY >> 20} MiB of memory")
        if not line.endswith("\n"):
            late = time.monotonic() - start >= MAX_SECONDS
            raise TemplateLimitError(f"takes more than {MAX_SECONDS} s" if late else "has crashed its process")
        return json.loads(line)

    def check_memory(self) -> None:
        with suppress(psutil.Error):
            if self._process.memory_info().rss > MAX_MEMORY:
                self._swollen = True
                self._process.kill()

    def close(self) -> None:
        with suppress(psutil.Error, OSError), self._pipes:
            self._process.kill()
