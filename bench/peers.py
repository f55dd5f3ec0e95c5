"""Prefill and decode speed beside other engines, in one interleaved run."""

import json
import shlex
from functools import partial

import click

from common import Figures, Targets, interleave, run, ternkit_json

PROMPT = 512
DECODE = 128


def ours(model: str, backend: str, threads: int, *options: object) -> Figures:
    result = ternkit_json(
        "bench", model, "-p", PROMPT, "-n", DECODE, "-r", 1, "--threads", threads, "--backend", backend, *options
    )
    speeds = {phase: result[f"{phase}_tok_s"] for phase in ("prefill", "decode")}
    return {phase: speed for phase, speed in speeds.items() if speed} | {"peak_mb": result["peak_rss_mb"]}


def theirs(command: str, threads: int) -> Figures:
    done = run(*shlex.split(command), "-p", PROMPT, "-n", DECODE, "-r", 1, "-t", threads, "-o", "json")
    tests = json.loads(done.output[done.output.index("[") :])
    return {"prefill" if test["n_prompt"] else "decode": test["avg_ts"] for test in tests} | {"peak_mb": done.peak_mb}


@click.command()
@click.argument("model")
@click.option(
    "--peer", "peers", type=(str, str), multiple=True, required=True, help="A name, and a llama-bench with its -m."
)
@click.option("--grouped", help="The same model with one scale per 128 inputs.")
@click.option("--depth", type=int, help="Also decode after this many tokens.")
@click.option(
    "--at-least", "ratios", type=(float, float), default=(2.5, 2.0), help="Prefill and decode over the best peer's."
)
@click.option("--backend", default="auto")
@click.option("--threads", default=2)
@click.option("--rounds", default=5)
def main(
    model: str,
    peers: list[tuple[str, str]],
    grouped: str | None,
    depth: int | None,
    ratios: tuple[float, float],
    backend: str,
    threads: int,
    rounds: int,
) -> None:
    contenders = {"ternkit": partial(ours, model, backend, threads)}
    contenders |= {name: partial(theirs, command, threads) for name, command in peers}
    if grouped:
        contenders["ternkit, grouped"] = partial(ours, grouped, backend, threads)
    if depth:
        contenders["ternkit, deep"] = partial(ours, model, backend, threads, "-p", 0, "--depth", depth)
    results = interleave(contenders, rounds)
    targets = Targets()
    for phase, ratio in zip(("prefill", "decode"), ratios, strict=True):
        speed = results["ternkit"][phase]
        targets.at_least(f"{phase} over the best peer's", speed / max(results[name][phase] for name, _ in peers), ratio)
        if grouped:
            targets.at_least(f"{phase} kept with group scales", results["ternkit, grouped"][phase] / speed, 0.8)
    if depth:
        targets.at_least(
            f"decode kept at depth {depth}", results["ternkit, deep"]["decode"] / results["ternkit"]["decode"], 0.6
        )
    targets.finish()


if __name__ == "__main__":
    main()
