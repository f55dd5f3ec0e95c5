"""Generation with prompt lookup, a draft model or neither, on text that repeats its prompt and on free text."""

import time
from functools import partial

import click

import ternkit
from common import Figures, Targets, interleave

_CODE = '''def mean(values):
    """Return the arithmetic mean of a list of numbers."""
    if not values:
        raise ValueError("the list of values must not be empty")
    total = 0
    for value in values:
        total += value
    return total / len(values)
'''
_FREE = [
    "The history of tea begins",
    "Dear Sam,\n\nLast week I",
    "A hash table is",
    "Once upon a time, in a small town,",
]
PROMPTS = {"editing": [f"{_CODE}\n# The same function, renamed to average:\n"], "free text": _FREE}
TOKENS = 64


@click.command()
@click.argument("path")
@click.option("--speculate", default=4)
@click.option("--draft", help="A smaller model with the same tokenizer.")
@click.option("--temperature", default=0.0)
@click.option("--rounds", default=11)
def main(path: str, speculate: int, draft: str | None, temperature: float, rounds: int) -> None:
    plain = ternkit.load(path, threads=2)
    ways = {"plain": (plain, 0), f"{speculate} guesses": (plain, speculate)}
    if draft:
        ways["draft"] = (ternkit.load(path, threads=2, draft=draft), 0)
    targets = Targets()
    texts: set[str] = set()

    def speed(prompts: list[str], model: ternkit.Model, guesses: int) -> Figures:
        count = 0
        seconds = 0.0
        for prompt in prompts:
            pieces = model.generate(prompt, TOKENS, temperature, seed=0, speculate=guesses)
            first = next(pieces)
            start = time.perf_counter()
            rest = list(pieces)
            seconds += time.perf_counter() - start
            count += len(rest)
            texts.add(first + "".join(rest))
        return {"pieces_s": count / seconds}

    contenders = {
        f"{task}, {name}": partial(speed, PROMPTS[task], *way) for task in PROMPTS for name, way in ways.items()
    }
    medians = interleave(contenders, rounds)
    targets.at_most("different texts", len(texts), sum(map(len, PROMPTS.values())))
    if draft:
        gain = medians["free text, draft"]["pieces_s"] / medians["free text, plain"]["pieces_s"]
        targets.at_least("free text with the draft over plain", gain, 1.2)
    targets.finish()


if __name__ == "__main__":
    main()
