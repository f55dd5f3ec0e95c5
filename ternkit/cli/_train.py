from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

import click

from ternkit._base import file_size, require
from ternkit._program.ops import BlockOptimizer, Optimizer
from ternkit._training.loop import train_with
from ternkit._training.request import Request
from ternkit._training.saving import Outputs
from ternkit._training.setup import show_example
from ternkit.cli import _options, _plot

_PATH = click.Path(path_type=Path)


@click.command(
    "train", epilog="Example: ternkit train --resume default --data notes.txt --steps 200 --save mine.nnmodel"
)
@click.option(
    "--data",
    type=_PATH,
    required=True,
    help="Text, .jsonl, .json, .parquet, a folder, or a table; - is stdin.",
)
@click.option("--steps", type=int, help="Of the whole run, counting any that a checkpoint has made.")
@click.option("--epochs", type=float, help="Passes over the data, in place of --steps.")
@click.option("--show-example", is_flag=True, help="Print the first example, with [[ ]] around what is learnt.")
@click.option("--save", type=_PATH, help="A packed .nnmodel, or a .nnckpt that can be continued.")
@click.option("--save-interval", type=int, help="Write the .nnckpt of that name every N steps, as Ctrl-C does.")
@click.option("--resume", metavar="MODEL", help="Any model, or a checkpoint. Without it, a new model is made.")
@click.option("--restart", is_flag=True, help="Begin a new run from a checkpoint's latents.")
@click.option("--validation", type=_PATH, help="Held-out data.  [default: a small part of --data]")
@click.option(
    "--label", metavar="COLUMN", help="A table's labels, by name or by number.  [default: label, or the last]"
)
@click.option("--template", type=_PATH, help="A Jinja file that becomes the model's chat template.")
@click.option("--log", type=_PATH, help="Append each step's figures to this JSONL file.")
@_plot.option
@click.option("--lora", type=int, metavar="RANK", help="Train a low-rank adapter; the model itself stays packed.")
@click.option("--lora-alpha", type=float, help="The update is times this over the rank.  [default: the rank]")
@click.option(
    "--lora-targets",
    metavar="NAME",
    multiple=True,
    help="Layers to adapt, such as q,v or ffn.*. May be repeated.  [default: all linear layers]",
)
@click.option("--merge", is_flag=True, default=None, help="Train the adapter inside the rounding; save a plain model.")
@click.option("--optimizer", type=click.Choice(get_args(Optimizer) + get_args(BlockOptimizer)), help="[default: adamw]")
@click.option("--latents", type=click.Choice(["f32", "bf16"]), help="bf16 rounds stochastically.  [default: f32]")
@click.option(
    "--lr",
    type=float,
    help="Rate of non-ternary weights.  [default: 3e-4; new 0.01; new float GPT 0.002; an adapter's suits its base]",
)
@click.option("--latent-lr", type=float, help="Rate of ternary weights, over their size.  [default: 0.03]")
@click.option("--schedule", type=click.Choice(["cosine", "fixed"]), help="[default: cosine]")
@click.option("--warmup", type=int, help="Steps of rising rates.  [default: a twentieth]")
@click.option("--weight-decay", type=float, help="Of matrices.  [default: 0]")
@click.option("--clip", type=float, help="Largest gradient norm; 0 is none.  [default: 1]")
@click.option("--batch", type=int, help="Sequences or rows at a time.  [default: 8 or 64]")
@click.option("--context", type=int, help="Tokens per sequence.  [default: 256]")
@click.option("--accumulate", type=int, help="Batches per step.  [default: 1]")
@click.option(
    "--freeze", metavar="NAME", multiple=True, help="Keep tensors as they are; * is a wildcard. May be repeated."
)
@click.option("--recompute", is_flag=True, default=None, help="Keep only each block's input, and run it again.")
@click.option("--eager-updates", is_flag=True, default=None, help="Update each layer as its gradient appears.")
@click.option("--precision-budget", type=int, metavar="BITS", help="Widths to share among the linear layers, in sum.")
@click.option("--replan-interval", type=int, help="Steps between plans of widths; 0 keeps them even.  [default: 20]")
@click.option("--teacher", metavar="MODEL", help="Distil from this model.")
@click.option("--teacher-weight", type=float, help="The teacher's share of the targets.  [default: 0.5]")
@click.option("--seed", type=int, help="[default: 0]")
@click.option("--layers", type=int, help="New GPT: blocks.  [default: 4]")
@click.option("--width", type=int, help="New GPT.  [default: 192]")
@click.option("--heads", type=int, help="New GPT.  [default: 3]")
@click.option("--ffn", type=int, help="New GPT: feed-forward width.  [default: 8/3 of the width]")
@click.option("--vocabulary", type=int, help="New GPT: tokens to learn from the data.  [default: 2048]")
@click.option(
    "--hidden", type=int, multiple=True, help="New MLP or CNN: one for each hidden layer.  [default: 128, 128; 128]"
)
@click.option("--image", metavar="HxW[xC]", help="Make a CNN: each row of --data is such an image, channels last.")
@click.option("--channels", type=int, multiple=True, help="New CNN: one for each convolution.  [default: 32, 64]")
@click.option("--kernel", type=int, help="New CNN: side of the convolutions.  [default: 3]")
@click.option("--stride", type=int, help="New CNN.  [default: 1]")
@click.option("--padding", type=int, help="New CNN.  [default: half the kernel]")
@click.option("--pool", type=click.Choice(["max", "mean", "none"]), help="New CNN: 2x2, after each.  [default: max]")
@_options.precision
@_options.activations
@_options.device
def command(save: Path | None, save_interval: int | None, log: Path | None, plot: Path | None, **options: Any) -> None:
    """Train a model on your data, keeping its weights ternary."""
    named = {field.name: options.pop(field.name) for field in fields(Request) if field.name in options}
    given = {name: value for name, value in options.items() if value not in (None, ())}
    if not save:
        trains = any(value is not None for value in (named["steps"], named["epochs"], save_interval, log, plot))
        if trains or not named["show_example"]:
            raise click.UsageError("Missing option '--save'.")
        named["steps"] = 0
        show_example(Request(**named, precisions=_options.profile_changes(), given=given))
        return
    request = Request(**named, precisions=_options.profile_changes(), given=given)
    if plot and log:
        require(log.resolve() != plot.resolve(), "--log and --plot name the same file")
        require(log.is_file() or not log.exists(), f"--plot reads the log back, but {log} is no plain file")
    with ExitStack() as stack:
        if plot and not log:
            log = Path(stack.enter_context(TemporaryDirectory()), "log.jsonl")
        train_with(request, Outputs(save, save_interval, log))
        click.echo(f"Wrote {click.format_filename(save)} ({file_size(save.stat().st_size)})")
        if plot and log:
            _plot.draw_training(plot, save, log)
