import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from ternkit._base import TernkitError, notes
from ternkit._generate.chat import Chat
from ternkit._generate.continuation import Ending, check_draft
from ternkit._generate.language import MAX_PROMPT
from ternkit._generate.sampling import Sampling
from ternkit._model import language_of, load
from ternkit._plugins.importing import BUILT_IN
from ternkit._text.input import read_text
from ternkit.cli import _options
from ternkit.cli._stream import print_stream


@click.command("chat", epilog='Example: ternkit chat smol.nnmodel --system "Answer briefly."')
@click.argument("model", default=str(BUILT_IN))
@click.option("--system", help="The system message.")
@click.option("--template", type=click.Path(path_type=Path), help="A Jinja file to use as the chat template.")
@click.option("--context", type=int, help="Tokens of the conversation to keep.  [default: the model's, up to 8192]")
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
    sampling = Sampling(**_options.take_sampling(options))
    ending = Ending(max_tokens, stop)
    check_draft(speculate)
    source = read_text(template) if template else None
    language = language_of(load(model, **options, context=context))
    chat = Chat(language, sampling, ending, system, source, context, speculate)
    for message in _messages():
        try:
            with closing(chat.reply(message)) as reply:
                print_stream(reply)
        except (KeyboardInterrupt, TernkitError) as error:
            if not sys.stdin.isatty():
                raise
            notes.warning(str(error))  # a person keeps the conversation


def _messages() -> Iterator[str]:
    """The lines of stdin that are not blank. `Chat` refuses one that is cut off here, or is not UTF-8."""
    typed = sys.stdin.isatty()
    stream = click.open_file("-", encoding=None if typed else "utf-8-sig", errors="surrogateescape")
    while True:
        if typed:
            click.echo("> ", nl=False, err=True)
        if not (line := stream.readline(MAX_PROMPT + 1)):
            return
        if line.strip():
            yield line.rstrip("\r\n")
