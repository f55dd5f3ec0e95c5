import re
from pathlib import Path
from typing import Any

import click

from ternkit._base import require
from ternkit._generate.guesses import check_speculate
from ternkit._model import language_of, load, runner_of
from ternkit._plugins.formats import require_extra
from ternkit._plugins.importing import BUILT_IN
from ternkit._text.input import read_text
from ternkit.cli import _options


@click.command("serve", epilog="Example: ternkit serve smol.nnmodel --port 8000")
@click.argument("model", default=str(BUILT_IN))
@_options.default("--host", default="127.0.0.1", help="The address to listen on; 0.0.0.0 is every one.")
@_options.default("--port", default=8000, type=click.IntRange(0, 65535), help="0 takes any free one.")
@click.option("--api-key", envvar="TERNKIT_API_KEY", show_envvar=True, help="The key that clients must send.")
@click.option(
    "--name",
    "names",
    multiple=True,
    help="What clients call the model; may be repeated.  [default: its file's stem, or its hub id]",
)
@click.option(
    "--allow-origin",
    "origins",
    multiple=True,
    metavar="ORIGIN",
    help="A site whose pages may call the server, such as http://localhost:3000, or * for all; may be repeated.",
)
@click.option("--template", type=click.Path(path_type=Path), help="A Jinja file to use as the chat template.")
@click.option("--context", type=_options.POSITIVE, help="Tokens a sequence.  [default: the model's, up to 4096]")
@click.option(
    "--slots", type=click.IntRange(1, 256), help="Sequences that run at once.  [default: up to 8, in 3 GB of cache]"
)
@_options.default("--queue", default=64, type=_options.NON_NEGATIVE, help="Requests that may wait for a slot.")
@_options.inline_reasoning
@_options.guessing
@_options.exact_head
@_options.pooling
@_options.loading
def command(
    model: str,
    host: str,
    port: int,
    api_key: str | None,
    names: tuple[str, ...],
    origins: tuple[str, ...],
    template: Path | None,
    context: int | None,
    slots: int | None,
    queue: int,
    inline_reasoning: bool,
    speculate: int,
    **options: Any,
) -> None:
    """Answer OpenAI's API and show a chat page, with MODEL or with the small built-in one."""
    require_extra("serve", "`ternkit serve`", "fastapi", "uvicorn", "llguidance", "prometheus_client", "markdown_it")
    from ternkit._serve.server import Server, listen

    require(api_key is None or (api_key.isascii() and api_key.split() == [api_key]), "an API key is one ASCII word")
    require("" not in names, "the model's name must not be empty")
    check_speculate(speculate)
    source = read_text(template) if template else None
    name, *aliases = names or [_default_name(model)]
    for each in (name, *aliases):
        require(each.isprintable(), f"{each!a} cannot be the model's name; give a --name that is printable")
    origins = tuple(map(_origin, origins))
    with listen(host, port) as listener:  # a port in use is refused before a download
        opened = load(model, **options, context=context)
        settings = (name, api_key, source, context, slots, queue, aliases, origins)
        draft = runner_of(opened).draft
        server = Server(
            language_of(opened),
            listener,
            *settings,
            draft=draft,
            speculate=speculate,
            inline_reasoning=inline_reasoning,
        )
        server.serve_forever()


def _default_name(model: str) -> str:
    path = Path(model)
    if path.is_file():
        return path.stem
    return path.resolve().name if path.is_dir() else model


def _origin(text: str) -> str:
    """An origin as browsers send it: in lower case, with no path and no default port."""
    origin = text.lower().removesuffix("/")
    valid = re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]+)?", origin)
    require(valid, f"--allow-origin takes a scheme, a host and any port, as in http://localhost:3000, not {text!a}")
    return re.sub(r"^(http://.+):80$|^(https://.+):443$", r"\1\2", origin)
