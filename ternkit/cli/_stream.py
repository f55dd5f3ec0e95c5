"""A model's words, on stdout."""

import sys
from collections.abc import Iterable, Iterator

import click

from ternkit._generate.jobs import Piece

# A terminal would obey control characters, which can rewrite the screen or fill the clipboard.
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"}
_VISIBLE = _CONTROLS | {ord("\r"): ""}


def print_stream(pieces: Iterable[str]) -> None:
    """Prints text as it comes. A terminal gets control characters spelled out, and a pipe or file the exact text."""
    replacements = _VISIBLE if sys.stdout.isatty() else {}
    for piece in pieces:
        click.echo(piece.translate(replacements), nl=False, color=True)  # with color, click takes nothing out
    click.echo()


def print_reply(pieces: Iterable[Piece]) -> None:
    """Prints a chat's answer as `print_stream` does, and its reasoning on stderr, which a terminal shows dimmed."""

    def answer() -> Iterator[str]:
        replacements = _VISIBLE if sys.stderr.isatty() else {}
        reasoning = False
        for piece in pieces:
            if piece.reasoning:
                reasoning = True
                click.secho(piece.reasoning.translate(replacements), nl=False, err=True, dim=True)
            if reasoning and (piece.text or piece.finish):
                reasoning = False
                click.echo("\n", err=True)
            yield piece.text

    print_stream(answer())
