"""What an adapter wins and forgets, outside the rounding and inside it, beside training every weight."""

import json
import statistics
import tempfile
from pathlib import Path

import click

from common import TERNKIT, Targets, run, ternkit_json

METHODS = {"--lora 16": ["--lora", 16], "--lora 16 --merge": ["--lora", 16, "--merge"], "all weights": []}
PROMPTS = ["The", "In", "It", "When", "A", "One", "This", "There"]


@click.command()
@click.argument("text", type=click.Path(path_type=Path))
@click.option("--model", default="default")
@click.option("--steps", default=200)
def main(text: Path, model: str, steps: int) -> None:
    """Trains on TEXT with default rates. Forgetting shows in the perplexity on text that the base has written."""
    gains = {}
    with tempfile.TemporaryDirectory() as folder:
        own = Path(folder, "own.txt")
        sample = [*TERNKIT, "generate", model, "-n", 240, "--seed", 0, "-p"]
        own.write_text("".join(prompt + run(*sample, prompt).output for prompt in PROMPTS))

        def perplexity(path: object) -> float:
            return ternkit_json("perplexity", path, own, "--context", 256)["perplexity"]

        print(f"{'base':20} perplexity on its own text {perplexity(model):.2f}", flush=True)
        for number, (name, flags) in enumerate(METHODS.items()):
            log = Path(folder, f"{number}.jsonl")
            saved = log.with_suffix(".nnmodel")
            files = ["--resume", model, "--data", text, "--log", log, "--save", saved]
            peak = run(*TERNKIT, "train", *files, "--steps", steps, *flags).peak_mb
            rows = [json.loads(line) for line in log.read_text().splitlines()]
            first, last = rows[0]["validation_loss"], rows[-1]["validation_loss"]
            gains[name] = first - last
            speed = statistics.median(row["tok_s"] for row in rows[1:])
            print(
                f"{name:20} held-out loss {first:.3f} to {last:.3f}, perplexity {perplexity(saved):.2f},",
                f"{peak:.0f} MB, {speed:.0f} tok/s, a file of {saved.stat().st_size / 1e6:.1f} MB",
                flush=True,
            )
    targets = Targets()
    targets.at_least("share of LoRA's gain that --merge wins", gains["--lora 16 --merge"] / gains["--lora 16"], 0.93)
    targets.finish()


if __name__ == "__main__":
    main()
