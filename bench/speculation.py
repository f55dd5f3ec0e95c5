"""Generation with and without prompt lookup, on a task that repeats its prompt and on one that does not."""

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
PROMPTS = {"editing": f"{_CODE}\n# The same function, renamed to average:\n", "free text": "The history of tea begins"}
TOKENS = 64


@click.command()
@click.argument("path")
@click.option("--speculate", default=4)
def main(path: str, speculate: int) -> None:
    model = ternkit.load(path, threads=2)
    targets = Targets()
    texts: set[str] = set()

    def speed(prompt: str, guesses: int) -> Figures:
        pieces = model.generate(prompt, TOKENS, temperature=0, speculate=guesses)
        first = next(pieces)
        start = time.perf_counter()
        rest = list(pieces)
        texts.add(first + "".join(rest))
        return {"pieces_s": len(rest) / (time.perf_counter() - start)}

    interleave(
        {f"{name}, {n} guesses": partial(speed, prompt, n) for name, prompt in PROMPTS.items() for n in (0, speculate)},
        7,
    )
    targets.at_most("different texts", len(texts), len(PROMPTS))
    targets.finish()


if __name__ == "__main__":
    main()
