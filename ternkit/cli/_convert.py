from itertools import islice
from pathlib import Path

import click

from ternkit._convert import convert_with
from ternkit.cli import _options
from ternkit.cli._output import file_size

_WORST_SHOWN = 3


@click.command("convert", epilog="Example: ternkit convert HuggingFaceTB/SmolLM2-135M-Instruct smol.nnmodel")
@click.argument("src")
@click.argument("dst")
@_options.precision
@click.option("--embedding", metavar="P", help="Precision of the token table and of an untied output head.")
@click.option(
    "--to",
    metavar="FORMAT[:VARIANT]",
    help="hf, hf-packed, safetensors, onnx, gguf, or gguf:TQ2_0 and the like.  [default: by DST's suffix]",
)
def command(src: str, dst: str, embedding: str | None, to: str | None) -> None:
    """Write SRC (a file, a folder or a hub id) as DST: a .nnmodel, or another format.

    By default weights stay exactly as they are, except that a float checkpoint's become i8 in a .nnmodel.
    """
    report = convert_with(src, dst, _options.profile_changes(), embedding, to)
    outcome = "lossless" if report.lossless else f"lossy, KL divergence {report.kl_divergence:.3g} nats a token"
    click.echo(f"Wrote {click.format_filename(dst)} ({file_size(_bytes(Path(dst)))}): {outcome}")
    for name, error in islice(report.errors.items(), _WORST_SHOWN):
        click.echo(f"  {error:.2%} error in {name}")


def _bytes(path: Path) -> int:
    """Of a folder, or of a file with its side file."""
    files = path.rglob("*") if path.is_dir() else [path, path.with_name(f"{path.name}.data")]
    return sum(file.stat().st_size for file in files if file.is_file())
