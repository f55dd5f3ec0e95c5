"""Prefill and decode speed beside other engines and an earlier ternkit, in one interleaved run."""

import json
import shlex
from collections.abc import Callable, Sequence
from functools import partial

import click

from common import TERNKIT, Figures, Targets, interleave, run, ternkit_json

PROMPT = 512
DECODE = 128
PHASES = ("prefill", "decode")
OVER_RELEASE = {"prefill": 1.2, "decode": 1.25}  # on the dense 2B stand-in, beside edc69cc


def ours(command: Sequence[str], model: str, *options: object) -> Figures:
    result = json.loads(run(*command, "bench", model, "-p", PROMPT, "-n", DECODE, "-r", 1, *options, "--json").output)
    speeds = {phase: result[f"{phase}_tok_s"] for phase in PHASES}
    return {phase: speed for phase, speed in speeds.items() if speed} | {"peak_mb": result["peak_rss_mb"]}


def theirs(command: str, threads: int) -> Figures:
    done = run(*shlex.split(command), "-p", PROMPT, "-n", DECODE, "-r", 1, "-t", threads, "-o", "json")
    tests = json.loads(done.output[done.output.index("[") :])
    return {"prefill" if test["n_prompt"] else "decode": test["avg_ts"] for test in tests} | {"peak_mb": done.peak_mb}


@click.command()
@click.argument("model")
@click.option("--peer", "peers", type=(str, str), multiple=True, help="A name, and a llama-bench with its -m.")
@click.option("--release", help="The `ternkit` command of edc69cc, installed apart.")
@click.option("--sparse", help="The same model with four fifths of its gates shut.")
@click.option("--grouped", help="The same model with one scale per 128 inputs.")
@click.option("--depth", type=int, help="Also decode after this many tokens.")
@click.option("--kernel", "kernels", multiple=True, help="Also run this kernel, here and in the release.")
@click.option(
    "--at-least", "ratios", type=(float, float), default=(1.5, 1.65), help="Prefill and decode over the best peer's."
)
@click.option("--backend", default="auto")
@click.option("--threads", default=2)
@click.option("--rounds", default=11)
def main(
    model: str,
    peers: list[tuple[str, str]],
    release: str | None,
    sparse: str | None,
    grouped: str | None,
    depth: int | None,
    kernels: list[str],
    ratios: tuple[float, float],
    backend: str,
    threads: int,
    rounds: int,
) -> None:
    versions = {"ternkit": TERNKIT} | ({"release": [release]} if release else {})
    contenders: dict[str, Callable[[], Figures]] = {}

    def add(suffix: str, path: str, *options: object, release_too: bool = False) -> None:
        for name in versions if release_too else ["ternkit"]:
            settings = ("--threads", threads, "--backend", backend, *options)
            contenders[name + suffix] = partial(ours, versions[name], path, *settings)

    add("", model, release_too=True)
    contenders |= {name: partial(theirs, command, threads) for name, command in peers}
    if grouped:
        add(", grouped", grouped)
    if sparse:
        add(", sparse", sparse, release_too=True)
    if depth:
        add(", deep", model, "-p", 0, "--depth", depth)
    for kernel in kernels:
        add(f", {kernel}", model, "--backend", f"cpu:{kernel}", release_too=True)
    results = interleave(contenders, rounds)
    targets = Targets()

    def compare(phase: str, name: str, other: str, least: float) -> None:
        if name in results and other in results:
            targets.at_least(f"{phase}, {name} over {other}", results[name][phase] / results[other][phase], least)

    for phase, ratio in zip(PHASES, ratios, strict=True):
        for name, _ in peers:
            compare(phase, "ternkit", name, ratio)
        compare(phase, "ternkit", "release", OVER_RELEASE[phase])
        for kernel in kernels:
            compare(phase, f"ternkit, {kernel}", f"release, {kernel}", 1)
    compare("decode", "ternkit, sparse", "release, sparse", 1.5)
    compare("prefill", "ternkit, grouped", "ternkit", 0.9)
    compare("decode", "ternkit, grouped", "ternkit", 0.8)
    compare("decode", "ternkit, deep", "ternkit", 0.6)
    if release:
        profile = ternkit_json("bench", model, "-p", 0, "-n", DECODE, "--threads", threads, "--profile")
        targets.at_most("serial share of a decoded token", profile["decode_profile"][-1]["serial_share"], 0.02)
    targets.finish()


if __name__ == "__main__":
    main()
