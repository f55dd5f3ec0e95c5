import sys
from pathlib import Path
from typing import Any

import click
import numpy as np

from ternkit._base import progress_bar, require
from ternkit._files.atomic import check_destination, replacing
from ternkit._model import language_of, load
from ternkit._text.input import STDIN, Input
from ternkit.cli import _options
from ternkit.cli._output import print_json

_TEXTS_AT_A_TIME = 64


@click.command("embed", epilog='Example: ternkit embed embedder.nnmodel "a first text" "a second"')
@click.argument("model")
@click.argument("texts", nargs=-1)
@click.option("--file", type=click.Path(path_type=Path), help="A UTF-8 file with one text on each line.")
@click.option("--output", type=click.Path(path_type=Path), help="Write a .npy file instead of printing.")
@_options.pooling
@_options.loading
@_options.as_json
def command(
    model: str, texts: tuple[str, ...], file: Path | None, output: Path | None, as_json: bool, **options: Any
) -> None:
    """Print a vector of unit length for each of TEXTS, or for each line of --file or stdin that is not blank."""
    require(not (texts and file), "give texts or --file, not both")
    require(texts or file or not sys.stdin.isatty(), "there is nothing to embed; give texts, or --file")
    if output:
        require(output.suffix.lower() == ".npy", f"{output}: the name must end in .npy")
        require(not as_json, "give --output or --json, not both")
        check_destination(output)
    if not texts:
        data = Input(file or STDIN)
        texts = tuple(line.removesuffix("\n") for line in data.lines() if line.strip())
        require(texts, f"{data} holds no text")

    language = language_of(load(model, **options))
    parts = []
    sequences = language.to_embed(texts)
    with progress_bar("Embedding", len(sequences)) as advance:
        for start in range(0, len(sequences), _TEXTS_AT_A_TIME):
            parts.append(language.runtime.embed(sequences[start : start + _TEXTS_AT_A_TIME]))
            advance(len(parts[-1]))
    vectors = np.concatenate(parts)
    if output:
        with replacing(output) as stream:
            np.save(stream, vectors)
    elif as_json:
        print_json(vectors.tolist())
    else:
        for vector in vectors:
            click.echo(" ".join(map(str, vector)))
