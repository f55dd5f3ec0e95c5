"""What low-memory training and the level scheduler cost in loss: one small ternary GPT, 1,000 steps, three seeds."""

import json
import tempfile
from pathlib import Path
from statistics import mean

import click

from common import TERNKIT, Targets, run

GPT = ["--layers", 2, "--width", 64, "--heads", 2, "--vocabulary", 512, "--context", 64, "--batch", 8]
LAYERS = 14
RUNS: dict[str, list[object]] = {
    "adamw": [],
    "adamwquant-bf16": ["--optimizer", "adamwquant", "--latents", "bf16"],
    "adamw8bit-bf16": ["--optimizer", "adamw8bit", "--latents", "bf16"],
    "hc8-bf16": ["--optimizer", "hc8", "--latents", "bf16"],
    "scheduled-5-bits": ["--precision-budget", 5 * LAYERS],
    "uniform-5-bits": ["--precision-budget", 5 * LAYERS, "--replan-interval", 0],
}
HELD_TO_TARGET = ("adamwquant-bf16", "adamw8bit-bf16")


@click.command()
@click.argument("text", type=click.Path(path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(list(RUNS)))
def main(text: Path, names: tuple[str, ...]) -> None:
    """The last twentieth of TEXT is held out. NAMES chooses some of the runs."""
    means = {}
    with tempfile.TemporaryDirectory() as folder:
        data, held_out, log, saved = (Path(folder, name) for name in ("a.txt", "b.txt", "log.jsonl", "a.nnmodel"))
        whole = text.read_text()
        data.write_text(whole[: -len(whole) // 20])
        held_out.write_text(whole[-len(whole) // 20 :])
        train = [*TERNKIT, "train", "--data", data, "--validation", held_out, "--save", saved, "--log", log, *GPT]
        for name in names or RUNS:
            losses = []
            for seed in range(3):
                run(*train, "--steps", 1000, "--threads", 1, "--seed", seed, *RUNS[name])
                losses.append(json.loads(log.read_text().splitlines()[-1])["validation_loss"])
            means[name] = mean(losses)
            print(f"{name}: validation loss {means[name]:.4f} ({', '.join(f'{x:.4f}' for x in losses)})", flush=True)
    targets = Targets()
    for name in HELD_TO_TARGET:
        if {name, "adamw"} <= means.keys():
            targets.at_most(f"{name}'s loss over adamw's", means[name] / means["adamw"], 1.02)
    targets.finish()


if __name__ == "__main__":
    main()
