"""`--plot FILE`: the pictures of `bench`, `layer_bench` and `train`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import numpy as np

from ternkit._base import notes, require
from ternkit._files.atomic import check_destination, replacing
from ternkit._plugins.formats import require_extra

_SUFFIXES = (".png", ".svg", ".pdf")
_WIDTH = 8  # inches


def _checked(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    """Checks the destination before the work, which may take hours."""
    if path:
        require(path.suffix.lower() in _SUFFIXES, f"--plot {path}: the name must end in {', '.join(_SUFFIXES)}")
        check_destination(path)
        require_extra("plot", "--plot", "matplotlib")
    return path


option = click.option(
    "--plot", type=click.Path(path_type=Path), metavar="FILE", callback=_checked, help="Draw it: .png, .svg or .pdf."
)


@contextmanager
def _figure(path: Path, title: str, height: float) -> Iterator[Any]:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # A name with dollar signs is no formula, and an SVG's text stays text.
    with rc_context({"text.parse_math": False, "axes.formatter.use_mathtext": False, "svg.fonttype": "none"}):
        figure = Figure((_WIDTH, height), dpi=150, layout="constrained")
        figure.suptitle(title)
        yield figure
        with replacing(path) as stream:
            figure.savefig(stream, format=path.suffix.lower()[1:])


def _where(result: Mapping[str, Any]) -> str:
    return f"{result['backend']} ({result['kernel']}), {result['threads']} threads"


def draw_bench(path: Path, model: str, result: Mapping[str, Any]) -> None:
    counts = {"prefill": result["prompt_tokens"], "decode": result["decode_tokens"]}
    phases = [phase for phase, count in counts.items() if count]
    with _figure(path, f"{click.format_filename(model, shorten=True)} on {_where(result)}", 2.6) as figure:
        axes = figure.subplots()
        bars = axes.barh([f"{p}, {counts[p]} tokens" for p in phases], [result[f"{p}_tok_s"] for p in phases])
        labels = [f"{result[f'{p}_tok_s']:,.1f} (spread {result[f'{p}_spread']:.0%})" for p in phases]
        axes.bar_label(bars, labels, padding=4)
        axes.margins(x=0.35)
        axes.invert_yaxis()
        axes.set_xlabel(f"tokens a second at depth {result['depth']}, median of {result['repeats']}")


def draw_layers(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Draws each time as a dot. Times span several powers of ten, and a bar on such a scale has no start."""
    paired = "against" in rows[0]
    places = np.arange(len(rows))
    with _figure(path, _where(rows[0]), 1.5 + 0.3 * len(rows)) as figure:
        axes = figure.subplots()
        axes.plot([row["ms"] for row in rows], places, "o", label=rows[0]["kernel"])
        if paired:
            rivals = {row["against"] for row in rows}
            label = rivals.pop() if len(rivals) == 1 else rows[0]["against"].partition(" on ")[2]
            axes.plot([row["against_ms"] for row in rows], places, "x", label=label)
            axes.legend()
        names = [f"{row['name']} {row['shape']}" + (f", {row['speedup']:.2f}x" if paired else "") for row in rows]
        axes.set_yticks(places, names)
        axes.set(xscale="log", xlabel="milliseconds, best round", ylim=(len(rows) - 0.5, -0.5))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("{x:g}" if np.ptp(np.log10(axes.get_xlim())) < 1 else "")
        axes.grid(alpha=0.3)


def _last_run(log: Path) -> list[dict[str, Any]]:
    """The rows of a training log. A run that resumes or begins anew replaces the rows after its first step."""
    rows: list[dict[str, Any]] = []
    for number, line in enumerate(log.read_bytes().splitlines(), 1):
        try:
            row = {key: value for key, value in json.loads(line.strip() or "{}").items() if type(value) in (int, float)}
        except (ValueError, AttributeError):
            notes.warning(f"The plot leaves out line {number} of {log}, which holds no figures.")
            continue
        if "step" in row:
            # A resumed run first logs its checkpoint's validation loss, which replaces nothing.
            last_kept = row["step"] - 1 if "loss" in row else row["step"]
            while rows and rows[-1]["step"] > last_kept:
                rows.pop()
            rows.append(row)
    return rows


def draw_training(path: Path, model: Path, log: Path) -> None:
    rows = _last_run(log)
    panels = {
        "loss": ("loss", "validation_loss"),
        "share of codes flipped": ("flip_rate",),
        "gradient norm": ("gradient_norm",),
    }
    with _figure(path, click.format_filename(model, shorten=True), 7) as figure:
        grid = figure.subplots(len(panels), sharex=True, height_ratios=[2, 1, 1])
        for axes, (label, keys) in zip(grid, panels.items(), strict=True):
            for key in keys:
                steps, values = ([row[column] for row in rows if key in row] for column in ("step", key))
                axes.plot(steps, values, marker="o" if len(steps) < 30 else None, label=key.replace("_", " "))
            axes.set_ylabel(label)
            axes.grid(alpha=0.3)
        grid[0].legend()
        grid[-1].set_xlabel("step")
