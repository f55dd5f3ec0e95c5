"""What the engine is for: shared preambles in Python beside the server, and a short request beside a long prompt."""

import json
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import click
from prometheus_client.parser import text_string_to_metric_families

import ternkit
from common import Figures, Targets, interleave
from server import CLIENTS, WORDS, ask, server


@click.group()
def main() -> None:
    pass


def _answer(address: str, route: str, body: dict[str, Any]) -> Any:
    with ask(address, f"/v1/{route}", body) as reply:
        content = reply.read()
    assert reply.status == 200, content
    return json.loads(content)


def _processor_seconds(address: str) -> float:
    with ask(address, "/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return next(family.samples[0].value for family in families if family.name == "process_cpu_seconds")


@main.command()
@click.argument("path")
@click.option("--prompts", default=50)
@click.option("--rounds", default=5)
def preamble(path: str, prompts: int, rounds: int) -> None:
    """Processor seconds for many chats after one system message of 300 words, which is new in each round."""
    model = ternkit.load(path, threads=2)
    targets = Targets()
    texts: dict[str, list[list[str]]] = {"chat_many": [], "chat in turn": [], "server": []}
    options: dict[str, Any] = {"max_tokens": 8, "temperature": 0}

    def conversations(name: str) -> list[list[dict[str, str]]]:
        """The same for each contender in its next round, but for the one that would find them in the model's cache."""
        rng = random.Random(2 * len(texts[name]) + (name == "chat in turn"))
        system = {"role": "system", "content": " ".join(rng.choices(WORDS, k=300))}
        questions = [f"What is {number} {rng.choice(WORDS)}?" for number in range(prompts)]
        return [[system, {"role": "user", "content": question}] for question in questions]

    def in_python(name: str) -> Figures:
        given = conversations(name)
        start = time.process_time()
        replies = (
            model.chat_many(given, **options) if name == "chat_many" else [model.chat(x, **options) for x in given]
        )
        texts[name].append([reply.text for reply in replies])
        return {"cpu_s": time.process_time() - start}

    def served() -> Figures:
        bodies = [{"messages": messages, **options} for messages in conversations("server")]
        start = _processor_seconds(address)
        answers = list(pool.map(lambda body: _answer(address, "chat/completions", body), bodies))
        texts["server"].append([answer["choices"][0]["message"]["content"] for answer in answers])
        return {"cpu_s": _processor_seconds(address) - start}

    with server(path) as address, ThreadPoolExecutor(CLIENTS) as pool:
        contenders = {"chat_many": lambda: in_python("chat_many"), "chat in turn": lambda: in_python("chat in turn")}
        medians = interleave(contenders | {"server": served}, rounds)
    targets.at_most("chat_many over the server", medians["chat_many"]["cpu_s"] / medians["server"]["cpu_s"], 1)
    different = sum(ours != theirs for ours, theirs in zip(texts["chat_many"], texts["server"], strict=True))
    targets.at_most("rounds in which their texts differ", different, 0)
    targets.finish()


@main.command()
@click.argument("path")
@click.option("--long", "long_tokens", default=4000)
@click.option("--short", "short_tokens", default=16)
def fairness(path: str, long_tokens: int, short_tokens: int) -> None:
    """Seconds to the first token of short prompts, alone and all through a long one. None is cached."""
    targets = Targets()
    rng = random.Random(0)

    def seconds(tokens: int) -> float:
        body = {"prompt": rng.choices(range(1000), k=tokens), "max_tokens": 1}
        start = time.perf_counter()
        _answer(address, "completions", body)
        return time.perf_counter() - start

    with server(path, "--context", str(long_tokens + 1)) as address:
        alone = statistics.median(seconds(short_tokens) for _ in range(11))
        long = threading.Thread(target=seconds, args=[long_tokens])
        start = time.perf_counter()
        long.start()
        beside = []
        while True:
            long.join(rng.uniform(2, 8) * alone)
            if not long.is_alive():
                break
            beside.append(seconds(short_tokens))
        print(f"the long prompt took {time.perf_counter() - start:.3g} s, with {len(beside)} short ones beside it")
    print(f"alone {alone:.3g} s; beside it {statistics.median(beside):.3g} s ({min(beside):.3g} to {max(beside):.3g})")
    targets.at_most("the median over the time alone", statistics.median(beside) / alone, 4)
    targets.at_most("the slowest tenth over the time alone", statistics.quantiles(beside, n=10)[-1] / alone, 4)
    targets.finish()


if __name__ == "__main__":
    main()
