import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import click

from ternkit._convert import BUILT_IN
from ternkit._errors import TernkitError, notes
from ternkit._files.text import read_text
from ternkit._model import load
from ternkit._sampling import Sampling
from ternkit.cli import _options
from ternkit.cli._output import print_stream


@click.command("chat", epilog='Example: ternkit chat smol.nnmodel --system "Answer briefly."')
@click.argument("model", default=str(BUILT_IN))
@click.option("--system", help="The system message.")
@click.option("--template", type=click.Path(path_type=Path), help="A Jinja file to use as the chat template.")
@click.option("--context", type=int, help="Tokens to remember.  [default: the model's, up to 8192]")
@_options.default("-n", "--max-tokens", default=1024, help="The longest reply.")
@_options.decoding
@_options.loading
def command(
    model: str,
    system: str | None,
    template: Path | None,
    context: int | None,
    max_tokens: int,
    stop: tuple[str, ...],
    speculate: int,
    **options: Any,
) -> None:
    """Talk with a model, one message a line. Ctrl-C stops a reply and Ctrl-D leaves."""
    from ternkit._chat import Chat  # Jinja would slow every other verb's start

    sampling, source = Sampling(**_options.take_sampling(options)), read_text(template) if template else None
    chat = Chat(load(model, **options), sampling, max_tokens, system, source, context, stop, speculate)
    for message in filter(str.strip, _messages()):
        try:
            with closing(chat.reply(message)) as reply:
                print_stream(reply)
        except (KeyboardInterrupt, TernkitError) as error:
            if not sys.stdin.isatty():
                raise
            notes.warning(str(error))  # a person keeps the conversation


def _messages() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.rstrip("\n") for line in click.open_file("-", encoding="utf-8-sig"))
        return
    with suppress(EOFError):
        while True:
            click.echo("> ", nl=False, err=True)
            yield input()
