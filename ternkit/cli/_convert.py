import re
from collections import defaultdict
from itertools import islice
from pathlib import Path
from typing import Any

import click

from ternkit._base import file_size
from ternkit._convert.calibration.request import DEFAULT_TOKENS, Calibration
from ternkit._convert.convert import convert_with
from ternkit._plugins.adapters import adapter_format
from ternkit._plugins.exporting import choose_exporter, own_side_files
from ternkit.cli import _options
from ternkit.cli._output import print_table

_WORST_SHOWN = 3


@click.command("convert", epilog="Example: ternkit convert HuggingFaceTB/SmolLM2-135M-Instruct smol.nnmodel")
@click.argument("src")
@click.argument("dst")
@_options.precision
@click.option("--embedding", metavar="P", help="Precision of the token table and of an untied output head.")
@click.option(
    "--to",
    metavar="FORMAT[:VARIANT]",
    help="hf, hf-packed, safetensors, onnx, gguf, gguf:TQ2_0 and the like; for an adapter, peft or gguf:lora."
    "  [default: by DST's suffix]",
)
@_options.adapter
@click.option("--budget", metavar="SIZE", help="Choose each matrix's precision so that DST fits, such as 95MB.")
@click.option(
    "--calibrate",
    type=click.Path(path_type=Path),
    multiple=True,
    metavar="TEXT",
    help="Round with care, on a text, folder or chat .jsonl, or on `self`, the model's own text. It may be repeated."
    "  [default: self, for --budget and distilling]",
)
@click.option("--calibrate-tokens", type=int, help=f"The size of the sample of that text.  [default: {DEFAULT_TOKENS}]")
@click.option("--distil-tokens", type=int, help="Then train towards SRC on this many tokens of the text.")
@click.option("--distil-minutes", type=float, help="Or for this long; with both, until the first is reached.")
@click.option(
    "--rotate/--no-rotate",
    default=None,
    help="Rotate the calibrated layers' inputs, so that they round better.  [default: with `self`, in a .nnmodel]",
)
@click.option("--threads", type=int, help="For --calibrate.  [default: the physical cores that this process may use]")
def command(src: str, dst: str, embedding: str | None, to: str | None, adapter: str | None, **calibration: Any) -> None:
    """Write SRC (a file, a folder or a hub id) as DST: a .nnmodel, or another format.

    By default weights stay exactly as they are, except that a float checkpoint's become i8 in a .nnmodel.
    """
    report = convert_with(src, dst, _options.profile_changes(), embedding, to, Calibration(**calibration), adapter)
    if report.plan:
        print_table([("tensor", "precision", "blocks"), *_plan_rows(report.plan)])
    if report.held_out:
        rows = [(kind, f"{kl:.3g}", f"{same:.1%}") for kind, (kl, same) in report.held_out.items()]
        print_table([("held-out text", "KL divergence", "same top token"), *rows])
    kind = "held-out KL" if report.held_out else "KL"
    outcome = "lossless" if report.lossless else f"lossy, {kind} divergence {report.kl_divergence:.3g} nats a token"
    if report.token_changes and not report.errors:
        outcome = "the weights are exact, but token ids differ"
    click.echo(f"Wrote {click.format_filename(dst)} ({file_size(_bytes(Path(dst), to))}): {outcome}")
    for name, error in islice(report.errors.items(), _WORST_SHOWN):
        click.echo(f"  {error:.2%} error in {name}")
    for change in report.token_changes:
        click.echo(f"  {change}")


def _plan_rows(plan: dict[str, str]) -> list[tuple[str, str, str]]:
    """A row for each kind of matrix and precision, with the numbers of its blocks."""
    blocks = defaultdict[tuple[str, str], list[str]](list)
    for name, precision in plan.items():
        blocks[re.sub(r"^blocks\.\d+", "blocks.*", name), precision] += re.findall(r"^blocks\.(\d+)", name)
    return [(name, precision, " ".join(numbers)) for (name, precision), numbers in sorted(blocks.items())]


def _bytes(path: Path, to: str | None) -> int:
    """The size of a folder, or of a file with its side files."""
    exporter = None if adapter_format(to) else choose_exporter(path, to)[0]
    files = path.rglob("*") if path.is_dir() else [path, *own_side_files(exporter, path)]
    return sum(file.stat().st_size for file in files if file.is_file())
