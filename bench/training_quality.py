"""What training reaches with default options: a ternary GPT beside its f32 twin, and the built-in model on new text."""

import json
import tempfile
from pathlib import Path

import click

from common import TERNKIT, Targets, run, ternkit_json


@click.command()
@click.argument("text", type=click.Path(path_type=Path))
def main(text: Path) -> None:
    """The last tenth of TEXT is held out."""
    with tempfile.TemporaryDirectory() as folder:
        data, held_out, log, saved = (Path(folder, name) for name in ("a.txt", "b.txt", "log.jsonl", "a.nnmodel"))
        lines = text.read_text().splitlines(keepends=True)
        data.write_text("".join(lines[: -len(lines) // 10]))
        held_out.write_text("".join(lines[-len(lines) // 10 :]))
        train = [*TERNKIT, "train", "--data", data, "--save", saved, "--log", log]

        for precision in ("t1_58", "f32"):
            run(*train, "--steps", 400, "--precision", precision, "--validation", held_out)
            loss = json.loads(log.read_text().splitlines()[-1])["validation_loss"]
            print(f"a new GPT in {precision}: validation loss {loss:.3f}")

        run(*train, "--steps", 200, "--resume", "default")
        before, after = (
            ternkit_json("perplexity", m, held_out, "--context", 256)["perplexity"] for m in ("default", saved)
        )
    targets = Targets()
    targets.at_most(f"the built-in model's perplexity after 200 steps, from {before:.4g}", after, 0.8 * before)
    targets.finish()


if __name__ == "__main__":
    main()
