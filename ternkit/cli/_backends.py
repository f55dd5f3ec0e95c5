import click

from ternkit._plugins.backends import describe_backends
from ternkit.cli import _options
from ternkit.cli._output import print_json, print_records

_COLUMNS = ["name", "available", "device", "kernel", "threads", "int8_dot", "int8_dot_accelerated", "reason"]


@click.command("backends", epilog="Example: ternkit backends --json")
@_options.as_json
def command(as_json: bool) -> None:
    """List the backends, and why any cannot run."""
    rows = describe_backends()
    if as_json:
        print_json(rows)
    else:
        print_records(rows, _COLUMNS)
