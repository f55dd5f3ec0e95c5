from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from ternkit._measure.perplexity import perplexity
from ternkit._model import load
from ternkit._text.input import Input
from ternkit.cli import _options
from ternkit.cli._output import print_json


@click.command("perplexity", epilog="Example: ternkit perplexity smol.nnmodel wiki.txt --chunks 8")
@click.argument("model")
@click.argument("text", type=click.Path(path_type=Path))
@_options.default("--context", default=512, help="Tokens per window.")
@click.option("--chunks", type=_options.POSITIVE, help="Score only the first N windows.")
@_options.loading
@_options.as_json
def command(model: str, text: Path, context: int, chunks: int | None, as_json: bool, **options: Any) -> None:
    """Score the UTF-8 file TEXT in whole windows: every token of a window but the first."""
    result = perplexity(load(model, **options, exact_head=True, context=context), Input(text), context, chunks)
    if as_json:
        print_json(asdict(result))
    else:
        click.echo(f"Perplexity {result.perplexity:.4f} over {result.chunks} windows of {result.context} tokens")
