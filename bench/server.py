"""The server's speed with one client and with eight, beside `generate`; and its memory; and idle connections."""

import http.client
import json
import random
import resource
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import click
from prometheus_client.parser import text_string_to_metric_families

import ternkit
from common import TERNKIT, Figures, Targets, interleave

CLIENTS = 8
WORDS = "the river rises in hills north and reaches sea after long years of timber salt grain".split()  # noqa: SIM905


@contextmanager
def server(*arguments: str, log: list[str] | None = None, program: Sequence[str] = TERNKIT) -> Iterator[str]:
    """Gives its address. Its further lines are added to `log`."""
    command = [*program, "serve", *arguments, "--port", "0", "--threads", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            greeting = next(line for line in process.stderr if line.startswith("Serving"))
            lines = [] if log is None else log
            threading.Thread(target=lines.extend, args=[process.stderr], daemon=True).start()  # or the pipe would fill
            yield greeting.partition("http://")[2].split()[0]
        finally:
            process.terminate()
            process.wait()


@contextmanager
def ask(address: str, route: str, body: dict[str, Any] | None = None) -> Iterator[http.client.HTTPResponse]:
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request(
            "POST" if body else "GET", route, json.dumps(body) if body else None, {"Content-Type": "application/json"}
        )
        yield connection.getresponse()


@click.group()
def main() -> None:
    pass


@main.command()
@click.argument("path")
@click.option("--tokens", default=64)
@click.option("--release", help="The `ternkit` command of edc69cc, installed apart.")
@click.option("--rounds", default=11)
def speed(path: str, tokens: int, release: str | None, rounds: int) -> None:
    """Tokens a second from the request to its end, streamed. No prompt shares a prefix with another."""
    model = ternkit.load(path, threads=2)
    targets = Targets()
    rng = random.Random(0)

    def prompt() -> list[int]:
        return rng.choices(range(1000), k=16)

    def library() -> Figures:
        ids = prompt()
        start = time.perf_counter()
        text = "".join(model.generate(ids, tokens, temperature=0.7, seed=0))
        seconds = time.perf_counter() - start
        # A piece of text may be several tokens, and a stop token may come early. The server counts them.
        made, served = client(address, ids)
        assert served == text, "the server's text is not that of generate"
        return {"tok_s": made / seconds}

    def client(address: str, ids: list[int]) -> tuple[int, str]:
        body = {"prompt": ids, "max_tokens": tokens, "temperature": 0.7, "seed": 0}
        with ask(
            address, "/v1/completions", body | {"stream": True, "stream_options": {"include_usage": True}}
        ) as reply:
            events = [json.loads(line.removeprefix(b"data: ")) for line in reply if line.startswith(b"data: {")]
        text = "".join(choice["text"] for event in events for choice in event["choices"])
        return events[-1]["usage"]["completion_tokens"], text

    def clients(address: str, count: int) -> Figures:
        start = time.perf_counter()
        made = sum(made for made, _ in pool.map(client, [address] * count, [prompt() for _ in range(count)]))
        return {"tok_s": made / (time.perf_counter() - start)}

    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(CLIENTS))
        address = stack.enter_context(server(path, "--slots", str(CLIENTS)))
        contenders: dict[str, Callable[[], Figures]] = {
            "generate": library,
            "1 client": partial(clients, address, 1),
            "8 clients": partial(clients, address, CLIENTS),
        }
        if release:
            contenders["release, 1 client"] = partial(clients, stack.enter_context(server(path, program=[release])), 1)
        for contender in contenders.values():
            contender()  # the first steps touch memory
        speeds = {name: figures["tok_s"] for name, figures in interleave(contenders, rounds).items()}
    targets.at_least("8 clients over 1", speeds["8 clients"] / speeds["1 client"], 1.7)
    targets.at_least("1 client over generate", speeds["1 client"] / speeds["generate"], 0.95)
    if release:
        targets.at_least("8 clients over the release's 1", speeds["8 clients"] / speeds["release, 1 client"], 3)
    targets.finish()


def _mixed_request(address: str, number: int) -> None:
    """Chats, schemas that are all different, tool calls, logprobs, embeddings, refusals and disconnects."""
    rng = random.Random(number)
    text = " ".join(rng.choices(WORDS, k=rng.randint(1, 6)))
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 4}
    schema = {"type": "object", "properties": {f"field{number}": {"type": "string"}}}
    kinds: list[tuple[str, dict[str, Any], int | None]] = [
        ("chat/completions", chat, 200),
        ("chat/completions", chat | {"stream": True, "logprobs": True, "top_logprobs": 5}, 200),
        (
            "chat/completions",
            chat | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
            200,
        ),
        (
            "chat/completions",
            chat | {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}]},
            200,
        ),
        ("completions", {"prompt": text, "max_tokens": 4, "n": 2}, 200),
        ("embeddings", {"input": [text, text[::-1]]}, 200),
        ("completions", {"prompt": text, "suffix": text}, 400),
        ("completions", {"prompt": text, "max_tokens": 1000, "stream": True}, None),
    ]
    route, body, status = kinds[number % len(kinds)]
    with ask(address, f"/v1/{route}", body) as reply:
        content = reply.read() if status else reply.readline()
        assert reply.status == (status or 200), content


@main.command(context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1)
@click.option("--requests", default=1000)
def memory(arguments: tuple[str, ...], requests: int) -> None:
    """Resident memory after a warm-up and after each fifth of the requests. ARGUMENTS are those of `serve`."""
    targets = Targets()
    part = requests // 5
    sizes = []
    with server(*arguments) as address, ThreadPoolExecutor(CLIENTS) as pool:
        for start in range(0, 6 * part, part):
            list(pool.map(_mixed_request, [address] * part, range(start, start + part)))
            with ask(address, "/metrics") as reply:
                metrics = {
                    family.name: family.samples for family in text_string_to_metric_families(reply.read().decode())
                }
            sizes.append(metrics["process_resident_memory_bytes"][0].value / 1e6)
            print(f"after {start + part} requests: {sizes[-1]:.1f} MB", flush=True)
    targets.at_most(f"growth in percent over the last {5 * part}", 100 * (sizes[-1] / sizes[0] - 1), 2)
    targets.finish()


@main.command()
@click.option("--connections", default=2000)
def idle(connections: int) -> None:
    """Seconds until /health answers beside connections that send nothing, and the size of the log."""
    targets = Targets()
    log: list[str] = []
    with server(log=log) as address, ExitStack() as silent:
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (connections + 100, most_files))
        host, port = address.rstrip("/").split(":")
        for _ in range(connections):
            silent.enter_context(socket.create_connection((host, int(port))))
        start = time.perf_counter()
        with ask(address, "/health") as reply:
            assert reply.status == 200
        targets.at_most("seconds until /health answers", time.perf_counter() - start, 30)
    targets.at_most("bytes of log", sum(map(len, log)), 1e6)
    targets.finish()


if __name__ == "__main__":
    main()
