"""Time and memory to convert a full-size checkpoint, and to print the first token from the result."""

from functools import partial

import click

from common import TERNKIT, Figures, Targets, interleave, run


@click.command()
@click.argument("checkpoint")
@click.argument("model")
@click.option("--release", help="The `ternkit` command of edc69cc, installed apart.")
@click.option("--rounds", default=11)
def main(checkpoint: str, model: str, release: str | None, rounds: int) -> None:
    """Converts CHECKPOINT to MODEL."""

    def convert() -> Figures:
        done = run(*TERNKIT, "convert", checkpoint, model)
        return {"seconds": done.seconds, "peak_mb": done.peak_mb}

    def generate(*program: str) -> Figures:
        done = run(*program, "generate", model, "-p", "Once upon a time", "-n", 256, "--seed", 1, "--threads", 2)
        return {"seconds": done.first_seconds, "peak_mb": done.peak_mb}

    contenders = {"generate": partial(generate, *TERNKIT)}
    if release:
        contenders["release"] = partial(generate, release)
    results = interleave({"convert": convert}, rounds=3) | interleave(contenders, rounds)
    targets = Targets()
    targets.at_most("seconds to convert", results["convert"]["seconds"], 60)
    targets.at_most("MB to convert", results["convert"]["peak_mb"], 1500)
    targets.at_most("seconds to the first token", results["generate"]["seconds"], 1.2)
    targets.at_most("MB to generate 256 tokens", results["generate"]["peak_mb"], 850)
    targets.finish()


if __name__ == "__main__":
    main()
