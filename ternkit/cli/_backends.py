from functools import partial
from typing import Any

import click

from ternkit._base import require, thread_count
from ternkit._conformance.report import report
from ternkit._plugins.backends import describe_backends, open_backend
from ternkit.cli import _options
from ternkit.cli._output import print_json, print_records, print_table

_COLUMNS = ["name", "available", "device", "kernel", "threads", "int8_dot", "int8_dot_accelerated", "reason"]
_CHECK_COLUMNS = ["check", "passed", "ms", "gflops", "gb_s", "failure"]


@click.command("backends", epilog="Example: ternkit backends --check --backend vulkan")
@click.option("--check", is_flag=True, help="Also test one backend's results and speed, for a bug report.")
@_options.device
@_options.as_json
def command(check: bool, backend: str, threads: int | None, device: str | None, as_json: bool) -> None:
    """List the backends, and why any cannot run."""
    chooses = (backend, threads, device) != ("auto", None, None)
    require(check or not chooses, "--backend, --threads and --device choose what --check tests; add that")
    rows = describe_backends()
    if check:
        _print_report(report(partial(open_backend, backend, device=device), thread_count(threads)), rows, as_json)
    elif as_json:
        print_json(rows)
    else:
        print_records(rows, _COLUMNS)


def _print_report(found: dict[str, Any], rows: list[dict[str, Any]], as_json: bool) -> None:
    """Prints it after the list of backends, and then fails if a check did."""
    if as_json:
        print_json(found | {"backends": rows})
    else:
        print_records(rows, _COLUMNS)
        click.echo()
        print_table([*found["system"].items(), *found["backend"].items()])
        click.echo()
        print_records(found["checks"], _CHECK_COLUMNS)
    failed = [each["check"] for each in found["checks"] if not each["passed"]]
    require(not failed, f"backend {found['backend']['name']} failed: {'; '.join(failed)}")
