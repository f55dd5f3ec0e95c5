from pathlib import Path
from typing import Any

import click

from ternkit._base import require
from ternkit._model import language_of, load
from ternkit._plugins.formats import require_extra
from ternkit._plugins.importing import BUILT_IN
from ternkit._text.input import read_text
from ternkit.cli import _options


@click.command("serve", epilog="Example: ternkit serve smol.nnmodel --port 8000")
@click.argument("model", default=str(BUILT_IN))
@_options.default("--host", default="127.0.0.1", help="The address to listen on; 0.0.0.0 is every one.")
@_options.default("--port", default=8000, type=click.IntRange(0, 65535), help="0 takes any free one.")
@click.option("--api-key", envvar="TERNKIT_API_KEY", show_envvar=True, help="The key that clients must send.")
@click.option("--name", help="What clients call the model.  [default: its file's stem, or its hub id]")
@click.option("--template", type=click.Path(path_type=Path), help="A Jinja file to use as the chat template.")
@click.option("--context", type=_options.POSITIVE, help="Tokens a sequence.  [default: the model's, up to 4096]")
@click.option(
    "--slots", type=click.IntRange(1, 256), help="Sequences that run at once.  [default: up to 8, in 3 GB of cache]"
)
@_options.default("--queue", default=64, type=_options.NON_NEGATIVE, help="Requests that may wait for a slot.")
@_options.exact_head
@_options.pooling
@_options.loading
def command(
    model: str,
    host: str,
    port: int,
    api_key: str | None,
    name: str | None,
    template: Path | None,
    context: int | None,
    slots: int | None,
    queue: int,
    **options: Any,
) -> None:
    """Answer OpenAI's API and show a chat page, with MODEL or with the small built-in one."""
    require_extra("serve", "`ternkit serve`", "fastapi", "uvicorn", "llguidance", "prometheus_client")
    from ternkit._serve.server import Server, listen

    require(api_key is None or (api_key.isascii() and api_key.split() == [api_key]), "an API key is one ASCII word")
    require(name != "", "the model's name must not be empty")
    source = read_text(template) if template else None
    name = name or _default_name(model)
    require(name.isprintable(), f"{name!a} cannot be the model's name; give a --name that is printable")
    with listen(host, port) as listener:  # a port in use is refused before a download
        language = language_of(load(model, **options, context=context))
        Server(language, listener, name, api_key, source, context, slots, queue).serve_forever()


def _default_name(model: str) -> str:
    path = Path(model)
    if path.is_file():
        return path.stem
    return path.resolve().name if path.is_dir() else model
