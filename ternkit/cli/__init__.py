"""The `ternkit` command. Each verb has a module that parses, calls the library and prints."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path

import click

from ternkit._base import TernkitError, notes

__all__ = ["main"]

_VERBS = (
    "backends",
    "bench",
    "chat",
    "completion",
    "convert",
    "embed",
    "generate",
    "inspect",
    "layer_bench",
    "pack",
    "perplexity",
    "predict",
    "serve",
    "train",
    "verify",
)


@cache
def _command(verb: str) -> click.Command:
    from ternkit.cli._completion import add_values

    command = import_module(f"ternkit.cli._{verb}").command
    command.short_help = command.help.partition("\n")[0]  # click would cut it short
    command.epilog = command.epilog.replace("Example:", "\b\nExample:")  # unwrapped, so that it can be pasted
    add_values(command)
    return command


def _group(verbs: Sequence[str] = _VERBS) -> click.Group:
    group = click.Group(
        commands=[_command(verb) for verb in verbs],
        help="Convert, run, benchmark and train ternary (1.58-bit) models.",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    return click.version_option(package_name="ternkit")(group)


def _group_for(arguments: list[str]) -> click.Group:
    """Imports only the verb that `arguments` begin with, if any."""
    return _group([verb for verb in arguments[:1] if verb in _VERBS] or _VERBS)


def main() -> None:
    """Runs the command that `sys.argv` names, and exits with its status."""
    # Python gives None for a closed stream. In this order each also gets its own descriptor, which no model then can.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode, errors="replace"))  # noqa: SIM115
    if sys.platform == "win32":  # where a pipe would get a code page that lacks most characters
        sys.stdout.reconfigure(encoding="utf-8")
    # Leaving by an exception removes any half-written file.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    # What imports make lives to the end. Searching it for garbage would delay the first token by a tenth.
    gc.disable()
    _group_for(sys.argv[1:])
    gc.freeze()
    gc.enable()
    sys.exit(_run(sys.argv[1:]))


def _run(arguments: list[str]) -> int:
    """Runs a command and returns its exit status. Notes and the one line of an error go to stderr."""
    handler = logging.StreamHandler()
    notes.addHandler(handler)
    notes.setLevel(logging.INFO)
    try:
        return _group_for(arguments).main(arguments, "ternkit", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.ClickException as error:
        return _fail(error.format_message(), error.exit_code)
    except (TernkitError, OSError, UnicodeError) as error:
        return _fail(str(error), 1)
    except MemoryError:
        return _fail("out of memory", 1)
    except click.Abort:
        return 128 + signal.SIGINT
    finally:
        notes.removeHandler(handler)


def _fail(message: str, status: int) -> int:
    """Prints an error as one line, with escapes made visible: a name from a stranger's file may hold some."""
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(message.split()))
    click.echo(f"Error: {line}", err=True)
    return status
