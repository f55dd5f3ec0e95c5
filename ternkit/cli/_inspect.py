import click

from ternkit._convert import open_source
from ternkit._summary import summarize
from ternkit.cli import _options
from ternkit.cli._output import print_json, print_records, print_table


@click.command("inspect", epilog="Example: ternkit inspect smol.nnmodel --json")
@click.argument("model")
@_options.as_json
def command(model: str, as_json: bool) -> None:
    """Check a model, and show its architecture and tensors."""
    summary = summarize(open_source(model))
    if as_json:
        print_json(summary)
        return
    tensors, spec, profile = (summary.pop(key) for key in ("tensors", "spec", "profile"))
    summary["profile"] = ", ".join(f"{slot} {precision}" for slot, precision in profile.items())
    print_table([*summary.items(), *spec.items()])
    click.echo()
    print_records(tensors, ["name", "shape", "precision", "latent", "scales", "bytes"])
