"""Size, perplexity and time of a budget and of a calibrated ternary model, beside plain i4 and llama.cpp's Q4_K_M.

It needs llama-quantize on PATH. The targets are for SmolLM2-135M-Instruct and WikiText-2's validation text.
"""

import tempfile
from pathlib import Path

import click

from common import TERNKIT, Figures, Targets, run, ternkit_json

SCORED_LINES = 100  # the windows that are scored lie within these, and calibration gets the rest


@click.command()
@click.argument("model")
@click.argument("text", type=click.Path(exists=True, path_type=Path))
@click.argument("other_text", type=click.Path(exists=True, path_type=Path))
@click.option("--budget", default=95_000_000, help="Bytes.")
@click.option("--tokens", default=16384, help="To calibrate on; the ternary model takes half.")
@click.option("--minutes", default=12.0, help="Of distilling.")
@click.option("--context", default=512)
def main(model: str, text: Path, other_text: Path, budget: int, tokens: int, minutes: float, context: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        rest, ours, f16, theirs = (Path(folder, name) for name in ("rest.txt", "a.nnmodel", "f16.gguf", "q4.gguf"))
        rest.write_text("".join(text.read_text().splitlines(keepends=True)[SCORED_LINES:]))

        def measured(name: str, path: Path, *command: object) -> Figures:
            seconds = run(*command).seconds
            size = path.stat().st_size
            own, other = (
                ternkit_json("perplexity", path, scored, "--context", context, "--chunks", 8)["perplexity"]
                for scored in (text, other_text)
            )
            print(f"{name}: {size / 1e6:.1f} MB, perplexity {own:.2f} and {other:.2f}, {seconds:.0f} s", flush=True)
            return {"bytes": size, "perplexity": own, "minutes": seconds / 60}

        convert = [*TERNKIT, "convert", model, ours]
        calibrate = [*convert, "--threads", 1, "--calibrate", rest, "--calibrate-tokens"]
        measured("the source", ours, *convert, "--precision", "bf16")
        run(*TERNKIT, "convert", model, f16, "--precision", "f16")
        measured("Q4_K_M", theirs, "llama-quantize", f16, theirs, "Q4_K_M")
        measured("plain i4", ours, *convert, "--precision", "i4")
        fitted = measured("the budget", ours, *calibrate, tokens, "--budget", budget)
        distil = ["--precision", "t1_58", "--embedding", "i8", "--distil-minutes", minutes]
        ternary = measured("ternary", ours, *calibrate, tokens // 2, *distil)

    targets = Targets()
    targets.at_most("the budget's bytes", fitted["bytes"], budget)
    targets.at_most("the budget's perplexity", fitted["perplexity"], 17.3)
    targets.at_most("the budget's minutes", fitted["minutes"], 15)
    targets.at_most("the ternary model's perplexity", ternary["perplexity"], 300)
    targets.finish()


if __name__ == "__main__":
    main()
