"""Peak memory of training every ternary layer of a full-size model."""

import json
import tempfile
from pathlib import Path

import click

from common import TERNKIT, Targets, run

FRUGAL = ["--freeze", "embedding", "--optimizer", "adamw8bit", "--latents", "bf16"]
FRUGAL += ["--eager-updates", "--recompute", "--batch", "1"]


@click.command()
@click.argument("model")
@click.argument("text", type=click.Path(path_type=Path))
def main(model: str, text: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        data, log, saved = (Path(folder, name) for name in ("text.txt", "log.jsonl", "a.nnmodel"))
        data.write_text(text.read_text()[:10000])
        done = run(
            *TERNKIT, "train", "--resume", model, "--data", data, "--steps", 2, *FRUGAL, "--log", log, "--save", saved
        )
        print(f"{json.loads(log.read_text().splitlines()[-1])['tok_s']:.3g} tok/s in the second step")
    targets = Targets()
    targets.at_most("GB to train", done.peak_mb / 1000, 12)
    targets.finish()


if __name__ == "__main__":
    main()
