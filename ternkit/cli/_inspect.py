import click

from ternkit._base import notes, require
from ternkit._inspect.comparison import DEFAULT_SPECS, FIGURES, compare
from ternkit._inspect.overview import overview
from ternkit._inspect.summary import spec_rows, summarize
from ternkit._inspect.values import ValueSpec
from ternkit._plugins.importing import open_source
from ternkit.cli import _options
from ternkit.cli._output import print_json, print_records, print_table


@click.command("inspect", epilog="Example: ternkit inspect smol.nnmodel --details")
@click.argument("model")
@click.option("--details", is_flag=True, help="Also list every setting and tensor, as --json always does.")
@_options.as_json
@click.option("--quantization", is_flag=True, help="Compare ways to round its matrices: zero share, error, entropy.")
@click.option(
    "--spec", "specs", multiple=True, metavar="BITS[:SCALE[:PER]]", help="One such way, as 4:p95:32; repeatable."
)
@click.option("--tensor", metavar="NAME", help="Compare on these matrices, one by one; * is a wildcard.")
@click.option("--codes", is_flag=True, help="With --json, add each rounded matrix.")
def command(
    model: str,
    details: bool,
    as_json: bool,
    quantization: bool,
    specs: tuple[str, ...],
    tensor: str | None,
    codes: bool,
) -> None:
    """Check a model, and summarize its architecture and weights."""
    require(quantization or not (specs or tensor or codes), "--spec, --tensor and --codes need --quantization")
    require(as_json or not codes, "--codes needs --json")
    require(not (details and quantization), "--details does not go with --quantization")
    if not quantization:
        _show_summary(model, as_json, details)
        return
    parsed = [ValueSpec.parse(text) for text in specs or DEFAULT_SPECS]
    result = compare(open_source(model), parsed, tensor or "*", codes)
    if as_json:
        print_json(result)
    else:
        print_records(result["tensors" if tensor else "specs"], ["name", "spec", *FIGURES])


def _show_summary(model: str, as_json: bool, details: bool) -> None:
    source = open_source(model)
    summary = summarize(source)
    if as_json:
        print_json(summary)
        return
    print_table(overview(source, summary))
    tensors, spec, profile = (summary.pop(key) for key in ("tensors", "spec", "profile"))
    if not details:
        notes.info(f"--details lists every setting and the {len(tensors)} tensors.")
        return
    summary["profile"] = ", ".join(f"{name} {precision}" for name, precision in profile.items())
    click.echo()
    print_table([*summary.items(), *spec_rows(spec)])
    click.echo()
    print_records(tensors, ["name", "shape", "precision", "latent", "scales", "bytes"])
