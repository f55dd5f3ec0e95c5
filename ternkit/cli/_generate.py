import json
from pathlib import Path
from typing import Any

import click

from ternkit._base import TernkitError, require
from ternkit._generate.continuation import Ending
from ternkit._generate.guesses import check_speculate
from ternkit._generate.sampling import Sampling
from ternkit._model import DEFAULT_TOKENS, load
from ternkit._plugins.formats import require_extra
from ternkit._plugins.importing import BUILT_IN
from ternkit._text.input import read_text
from ternkit.cli import _options
from ternkit.cli._stream import print_stream


@click.command("generate", epilog='Example: ternkit generate smol.nnmodel -p "The capital of France is" -n 20')
@click.argument("model", default=str(BUILT_IN))
@click.option("-p", "--prompt", required=True, help="The text to continue.")
@_options.default("-n", "--max-tokens", default=DEFAULT_TOKENS, help="Generate at most this many tokens.")
@click.option("--json-schema", metavar="SCHEMA", help="Write JSON that follows this schema: a file, or its text.")
@click.option("--context", type=int, help="The most tokens, with the prompt's.  [default: the model's]")
@_options.decoding
@_options.loading
def command(
    model: str,
    prompt: str,
    max_tokens: int,
    json_schema: str | None,
    stop: tuple[str, ...],
    speculate: int,
    **options: Any,
) -> None:
    """Print the continuation of a prompt, by MODEL or by the small built-in one."""
    sampling = _options.take_sampling(options)
    Sampling(**sampling)  # bad options are refused before a download
    Ending(max_tokens, stop)
    check_speculate(speculate)
    schema = None if json_schema is None else _read_schema(json_schema)
    opened = load(model, **options, cache_mb=0)
    print_stream(opened.generate(prompt, max_tokens, **sampling, stop=stop, speculate=speculate, json_schema=schema))


def _read_schema(argument: str) -> dict[str, Any]:
    require_extra("serve", "--json-schema", "llguidance")
    text = argument if argument.lstrip().startswith("{") else read_text(Path(argument))
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise TernkitError(f"the schema is not JSON: {error}") from None
    require(isinstance(schema, dict), "a JSON schema must be an object")
    return schema
