"""Time and peak memory to take a full-size packed BitNet checkpoint to each format, and back."""

import tempfile
from pathlib import Path

import click

from common import TERNKIT, Targets, run

FORMATS = {"hf": "hf", "hf-packed": "packed", "gguf:I2_S": "m.gguf", "safetensors": "m.safetensors", "onnx": "m.onnx"}


@click.command()
@click.argument("model")
@click.option("--to", "formats", multiple=True, type=click.Choice(list(FORMATS)), help="[default: all]")
@click.option("--scratch", type=click.Path(file_okay=False), help="A folder with room for 7 GB.")
def main(model: str, formats: tuple[str, ...], scratch: str | None) -> None:
    """MODEL is a .nnmodel. Each direction runs once, and `verify` then checks that the model has come back."""
    targets = Targets()
    for name in formats or FORMATS:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            there = Path(folder, FORMATS[name])
            back = Path(folder, "back.nnmodel")
            for way, arguments in (("to", (model, there, "--to", name)), ("from", (there, back))):
                done = run(*TERNKIT, "convert", *arguments)
                print(done.output.replace(folder, "."), end="")
                targets.at_most(f"seconds {way} {name}", done.seconds, 120)
                targets.at_most(f"MB {way} {name}", done.peak_mb, 2000)
            print(run(*TERNKIT, "verify", back, model, "--no-runtime").output.replace(folder, "."))
    targets.finish()


if __name__ == "__main__":
    main()
