from collections.abc import Callable, Iterable
from functools import partial

import click
from click.shell_completion import CompletionItem, get_completion_class

from ternkit._measure.bench.workloads import LAYERS, OPS
from ternkit._plugins.backends import backend_names
from ternkit._plugins.registry import registry
from ternkit._tensors import Precision

_FILES = ("model", "src", "dst", "resume", "teacher")  # these also take hub ids, so click sees no path in them
_WORDS: dict[str, Callable[[], Iterable[str]]] = {
    "backend": lambda: ["auto", *backend_names()],
    "against": backend_names,
    "to": lambda: [exporter.name for exporter in registry().exporters],
    "precision_param": lambda: Precision,
    "embedding": lambda: Precision,
    "op": lambda: OPS,
    "layer": lambda: LAYERS,
    "against_op": lambda: [*OPS, *LAYERS],
}


@click.command("completion", epilog="Example: ternkit completion bash >> ~/.bashrc")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def command(shell: str) -> None:
    """Print the script that makes the shell complete verbs, options and their values."""
    kind = get_completion_class(shell)
    assert kind
    click.echo(kind(command, {}, "ternkit", "_TERNKIT_COMPLETE").source())


def add_values(verb: click.Command) -> None:
    """Completes the parameters that are plain strings to click."""
    for parameter in verb.params:
        if parameter.name in _FILES:
            parameter.shell_complete = _files  # type: ignore[method-assign]
        elif parameter.name in _WORDS:
            parameter.shell_complete = partial(_words, parameter.name)  # type: ignore[method-assign]


def _files(ctx: click.Context, incomplete: str) -> list[CompletionItem]:
    return [CompletionItem(incomplete, "file")]  # which the shell looks for


def _words(name: str, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
    return [CompletionItem(str(word)) for word in _WORDS[name]() if word.startswith(incomplete)]
