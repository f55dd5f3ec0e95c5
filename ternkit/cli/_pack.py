from pathlib import Path

import click

from ternkit._base import file_size, require
from ternkit._convert.convert import convert


@click.command("pack", epilog="Example: ternkit pack run.nnckpt mine.nnmodel")
@click.argument("checkpoint", type=click.Path(path_type=Path))
@click.argument("dst", type=click.Path(path_type=Path))
def command(checkpoint: Path, dst: Path) -> None:
    """Round a checkpoint's latents into DST, a .nnmodel."""
    require(checkpoint.suffix.lower() == ".nnckpt", f"{checkpoint} is no .nnckpt; `ternkit convert` takes other models")
    convert(checkpoint, dst, to="nnmodel")
    click.echo(f"Wrote {click.format_filename(dst)} ({file_size(dst.stat().st_size)})")
