from itertools import islice
from pathlib import Path

import click

from ternkit._convert import convert_with
from ternkit.cli import _options

_WORST_SHOWN = 3


@click.command("convert", epilog="Example: ternkit convert HuggingFaceTB/SmolLM2-135M-Instruct smol.nnmodel")
@click.argument("src")
@click.argument("dst")
@_options.precision
@click.option("--embedding", metavar="P", help="Precision of the token table and of an untied output head.")
def command(src: str, dst: str, embedding: str | None) -> None:
    """Pack SRC (a file, a folder or a hub id) into DST, a .nnmodel.

    By default ternary weights stay exactly as they are, and a float checkpoint's become i8.
    """
    report = convert_with(src, dst, _options.profile_changes(), embedding)
    outcome = "lossless" if report.lossless else f"lossy, KL divergence {report.kl_divergence:.3g} nats a token"
    click.echo(f"Wrote {click.format_filename(dst)} ({Path(dst).stat().st_size / 1e6:.1f} MB): {outcome}")
    for name, error in islice(report.errors.items(), _WORST_SHOWN):
        click.echo(f"  {error:.2%} error in {name}")
