"""Training speed and memory beside PyTorch's, on the same BitNet checkpoint of 37.8 M parameters."""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import click

from common import TERNKIT, Figures, Targets, interleave, run

STEPS = 8
WARM_UP = 2
BATCH = 4
CONTEXT = 256
THREADS = 2
PYTORCH = [sys.executable, Path(__file__).with_name("training_peer.py")]


@click.command()
@click.argument("text")
@click.option("--rounds", default=3)
def main(text: str, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run(*PYTORCH, "make", text, folder)
        log = Path(folder, "log.jsonl")

        def measure(*command: object) -> Figures:
            log.unlink(missing_ok=True)
            peak = run(*command).peak_mb
            rows = [json.loads(line) for line in log.read_text().splitlines()]
            speed = statistics.median(row["tok_s"] for row in rows if row["step"] > WARM_UP)
            return {"tok_s": speed, "peak_mb": peak, "last_loss": rows[-1]["loss"]}

        ours = [
            *TERNKIT,
            "train",
            "--resume",
            folder,
            "--data",
            text,
            "--save",
            Path(folder, "a.nnmodel"),
            "--log",
            log,
        ]
        ours += ["--steps", STEPS, "--batch", BATCH, "--context", CONTEXT, "--threads", THREADS, "--schedule", "fixed"]
        theirs = [*PYTORCH, "train", text, folder, log]
        results = interleave({"ternkit": lambda: measure(*ours), "PyTorch": lambda: measure(*theirs)}, rounds)
    targets = Targets()
    targets.at_least("speed over PyTorch's", results["ternkit"]["tok_s"] / results["PyTorch"]["tok_s"], 2)
    targets.at_most("memory over PyTorch's", results["ternkit"]["peak_mb"] / results["PyTorch"]["peak_mb"], 0.5)
    targets.finish()


if __name__ == "__main__":
    main()
