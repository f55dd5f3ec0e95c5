from pathlib import Path
from typing import Any

import click

from ternkit._measure.bench.model import benchmark
from ternkit._model import load, runtime_of
from ternkit.cli import _options, _plot
from ternkit.cli._options import NON_NEGATIVE, POSITIVE
from ternkit.cli._output import print_json, print_table


@click.command("bench", epilog="Example: ternkit bench smol.nnmodel -p 512 -n 128 --json")
@click.argument("model")
@_options.default("-p", "--prompt-tokens", default=512, type=NON_NEGATIVE, help="Tokens to prefill; 0 skips that.")
@_options.default("-n", "--decode-tokens", default=128, type=NON_NEGATIVE, help="Tokens to decode; 0 skips that.")
@_options.default("--depth", default=0, type=NON_NEGATIVE, help="Tokens in the cache before each timing.")
@_options.default("-r", "--repeats", default=3, type=POSITIVE, help="Timings to take the median of.")
@_options.exact_head
@_options.loading
@_options.as_json
@_plot.option
def command(
    model: str,
    prompt_tokens: int,
    decode_tokens: int,
    depth: int,
    repeats: int,
    as_json: bool,
    plot: Path | None,
    **options: Any,
) -> None:
    """Measure a model's prefill and decode speed, after checking its output."""
    result = benchmark(runtime_of(load(model, **options)), prompt_tokens, decode_tokens, depth, repeats)
    if as_json:
        print_json(result)
    else:
        print_table(list(result.items()))
    if plot:
        _plot.draw_bench(plot, model, result)
