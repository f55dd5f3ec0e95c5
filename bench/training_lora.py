"""Memory and speed of training an adapter on a full-size model, beside PyTorch with PEFT on the same shape."""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import click

from common import TERNKIT, Figures, Targets, run

RANK = 16
CONTEXT = 256
PYTORCH = [sys.executable, Path(__file__).with_name("training_lora_peer.py")]


@click.command()
@click.argument("model")
@click.argument("text", type=click.Path(path_type=Path))
@click.option("--peft", metavar="FOLDER", help="The checkpoint that MODEL was made from. PyTorch needs about 12 GB.")
@click.option("--steps", default=3)
@click.option("--threads", default=2)
def main(model: str, text: Path, peft: str | None, steps: int, threads: int) -> None:
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder:
        data, log, saved = (Path(folder, name) for name in ("text.txt", "log.jsonl", "a.nnmodel"))
        data.write_text(text.read_text()[:10000])

        def measure(name: str, *command: object) -> Figures:
            log.unlink(missing_ok=True)
            peak = run(*command).peak_mb
            speeds = [row["tok_s"] for row in map(json.loads, log.read_text().splitlines()) if "tok_s" in row]
            speed = statistics.median(speeds[1:] or speeds)  # the first step also touches new memory
            print(f"{name:20} {peak:.0f} MB, {speed:.3g} tok/s", flush=True)
            return {"peak_gb": peak / 1000, "tok_s": speed}

        ours = [*TERNKIT, "train", "--resume", model, "--data", data, "--log", log, "--save", saved, "--steps", steps]
        ours += ["--lora", RANK, "--batch", 1, "--context", CONTEXT, "--recompute", "--threads", threads]
        plain = measure("ternkit", *ours)
        merging = measure("ternkit --merge", *ours, "--merge")
        targets.at_most("GB to train an adapter", plain["peak_gb"], 2)
        targets.at_most("GB to train it inside the rounding", merging["peak_gb"], 2)
        if peft:
            theirs = measure("PyTorch with PEFT", *PYTORCH, peft, log, steps, threads)
            targets.at_least("speed over PEFT's", plain["tok_s"] / theirs["tok_s"], 3)
    targets.finish()


if __name__ == "__main__":
    main()
