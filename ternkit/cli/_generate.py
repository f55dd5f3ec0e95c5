from typing import Any

import click

from ternkit._convert import BUILT_IN
from ternkit._model import DEFAULT_TOKENS, check_limits, load
from ternkit._sampling import Sampling
from ternkit.cli import _options
from ternkit.cli._output import print_stream


@click.command("generate", epilog='Example: ternkit generate smol.nnmodel -p "The capital of France is" -n 20')
@click.argument("model", default=str(BUILT_IN))
@click.option("-p", "--prompt", required=True, help="The text to continue.")
@_options.default("-n", "--max-tokens", default=DEFAULT_TOKENS, help="Generate at most this many tokens.")
@_options.decoding
@_options.loading
def command(model: str, prompt: str, max_tokens: int, stop: tuple[str, ...], speculate: int, **options: Any) -> None:
    """Print the continuation of a prompt, by MODEL or by the small built-in one."""
    sampling = _options.take_sampling(options)
    Sampling(**sampling)  # bad options are refused before a download
    check_limits(max_tokens, stop, speculate)
    print_stream(load(model, **options).generate(prompt, max_tokens, **sampling, stop=stop, speculate=speculate))
