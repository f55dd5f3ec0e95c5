"""Time and memory to convert a full-size checkpoint, and to print the first token from the result."""

import click

from common import TERNKIT, Figures, Targets, interleave, run


@click.command()
@click.argument("checkpoint")
@click.argument("model")
def main(checkpoint: str, model: str) -> None:
    """Converts CHECKPOINT to MODEL."""

    def cost(*arguments: object) -> Figures:
        done = run(*TERNKIT, *arguments)
        return {"seconds": done.seconds, "peak_mb": done.peak_mb}

    generate = ("generate", model, "-p", "Once upon a time", "--threads", 2, "-n")
    results = interleave({"convert": lambda: cost("convert", checkpoint, model)}, rounds=3)
    results |= interleave(
        {"one token": lambda: cost(*generate, 1), "256 tokens": lambda: cost(*generate, 256)}, rounds=5
    )
    targets = Targets()
    targets.at_most("seconds to convert", results["convert"]["seconds"], 60)
    targets.at_most("MB to convert", results["convert"]["peak_mb"], 1500)
    targets.at_most("seconds to print one token and exit", results["one token"]["seconds"], 2.5)
    targets.at_most("MB to generate", results["256 tokens"]["peak_mb"], 1200)
    targets.finish()


if __name__ == "__main__":
    main()
