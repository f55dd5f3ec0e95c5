import sys
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from ternkit._base import TernkitError, notes, require
from ternkit._generate.chat import Chat, Terms
from ternkit._generate.continuation import Ending
from ternkit._generate.guesses import check_speculate
from ternkit._generate.jobs import Piece
from ternkit._generate.language import MAX_PROMPT
from ternkit._generate.messages import check_text
from ternkit._generate.runner import report_length
from ternkit._generate.sampling import Sampler, Sampling
from ternkit._model import DEFAULT_REPLY_TOKENS, language_of, load, runner_of
from ternkit._plugins.importing import BUILT_IN
from ternkit._text.input import read_text
from ternkit.cli import _options
from ternkit.cli._stream import print_reply

DEFAULT_CONTEXT = 8192  # or the model's, if that is less


@click.command("chat", epilog='Example: ternkit chat smol.nnmodel --system "Answer briefly."')
@click.argument("model", default=str(BUILT_IN))
@click.option("--system", help="The system message.")
@click.option("--template", type=click.Path(path_type=Path), help="A Jinja file to use as the chat template.")
@click.option("--context", type=int, help="Tokens of the conversation to keep.  [default: the model's, up to 8192]")
@_options.default("-n", "--max-tokens", default=DEFAULT_REPLY_TOKENS, help="The longest reply, with its reasoning.")
@click.option(
    "--thinking/--no-thinking", default=None, help="Whether a model reasons first.  [default: its template's]"
)
@_options.inline_reasoning
@_options.decoding
@_options.loading
def command(
    model: str,
    system: str | None,
    template: Path | None,
    context: int | None,
    max_tokens: int,
    thinking: bool | None,
    inline_reasoning: bool,
    stop: tuple[str, ...],
    speculate: int,
    **options: Any,
) -> None:
    """Talk with a model, one message a line. Ctrl-C stops a reply and Ctrl-D leaves."""
    sampling = Sampling(**_options.take_sampling(options))
    ending = Ending(max_tokens, stop)
    check_speculate(speculate)
    check_text(system or "", "the system message")
    source = read_text(template) if template else None
    # One conversation needs one slot, which any size allows.
    opened = load(model, **options, context=context, cache_mb=1)
    language_of(opened).runtime.require_head()
    chat = Chat(language_of(opened), source)
    switchable = "enable_thinking" in chat.template.source
    require(thinking is None or switchable, "this model's chat template has no switch for thinking")
    variables = {} if thinking is None else {"enable_thinking": thinking}
    terms = Terms(variables=variables, inline_reasoning=inline_reasoning)
    tokens = context or min(DEFAULT_CONTEXT, chat.language.runtime.language_model.context)
    sampler = Sampler(sampling)
    opening = [] if system is None else [{"role": "system", "content": system}]
    turns: list[dict[str, str]] = []

    def reply(message: str) -> Generator[Piece, None, None]:
        """Yields the reply to a message. If it is interrupted, what was said stays in the conversation."""
        check_text(message, "the message")
        asked = {"role": "user", "content": message}
        prompt = chat.fitted_prompt([*opening, *turns, asked], terms, tokens, max_tokens)
        if prompt.dropped:
            forgotten = f"{prompt.dropped // 2} of {len(turns) // 2}"
            notes.info(f"The context is full: forgetting the oldest {forgotten} exchanges.")
        said = {"role": "assistant", "content": ""}
        turns[:] = [*turns[prompt.dropped :], asked, said]
        job = chat.job(prompt, terms, sampler, ending, speculate=speculate)
        with closing(runner_of(opened).run([job], tokens)) as pieces:
            for _, piece in pieces:
                said["content"] += piece.text
                if piece.reasoning:
                    said["reasoning_content"] = said.get("reasoning_content", "") + piece.reasoning
                yield piece
        if job.sequence.finish == "length" and job.reasoning_tokens == max_tokens > 0:
            notes.info(f"The model was still reasoning after {max_tokens} tokens; -n allows more.")
        report_length(job)

    for message in _messages():
        try:
            with closing(reply(message)) as pieces:
                print_reply(pieces)
        except (KeyboardInterrupt, TernkitError) as error:
            if not sys.stdin.isatty():
                raise
            notes.warning(str(error))  # a person keeps the conversation


def _messages() -> Iterator[str]:
    """The lines of stdin that are not blank. One that is cut off here, or is not UTF-8, is refused later."""
    typed = sys.stdin.isatty()
    stream = click.open_file("-", encoding=None if typed else "utf-8-sig", errors="surrogateescape")
    while True:
        if typed:
            click.echo("> ", nl=False, err=True)
        if not (line := stream.readline(MAX_PROMPT + 1)):
            return
        if line.strip():
            yield line.rstrip("\r\n")
