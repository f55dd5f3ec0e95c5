from pathlib import Path

import click

from ternkit._base import progress_bar, require
from ternkit._measure.bench.layers import Contender, Method, measure
from ternkit._measure.bench.workloads import DEFAULT_SIZES, LAYERS, OPS, Sizes, Workload
from ternkit._plugins.backends import open_backend
from ternkit.cli import _options, _plot
from ternkit.cli._options import NON_NEGATIVE, POSITIVE
from ternkit.cli._output import print_json, print_records

_COLUMNS = ["name", "shape", "kernel", "ms", "gflops", "gb_s", "bandwidth_share"]
_PAIR_COLUMNS = ["against", "against_ms", "speedup", "speedup_low", "speedup_high"]
_sizes = [
    click.option(
        f"--{name.replace('_', '-')}",
        name,
        type=POSITIVE if value else NON_NEGATIVE,
        help=f"{purpose}  [default: {value}]",
    )
    for name, (value, purpose) in DEFAULT_SIZES.items()
]


@click.command(
    "layer_bench",
    epilog=f"Ops: {', '.join(OPS)}.\n\nLayers: {', '.join(LAYERS)}.\n\n"
    "Example: ternkit layer_bench --op matmul_q_i8 --against-op matmul --f16 --m 2560 --k 2560 --n 1 --cold",
)
@click.option("--op", help="Ops, separated by commas, or all.")
@click.option("--layer", help="Layers, separated by commas, or all.")
@click.option("--all", "everything", is_flag=True, help="Every op and layer.")
@_options.together(*_sizes)
@click.option("--f16", is_flag=True, help="f16 weights: in matmul in place of f32, in layers in place of ternary.")
@click.option("--backward", is_flag=True, help="Layers: time the backward pass too, as training runs it.")
@_options.default("--iter", "rounds", default=10, type=POSITIVE, help="Timings.")
@_options.default("--warmup", default=2, type=NON_NEGATIVE, help="Untimed runs before them.")
@_options.default("--inner", default=1, type=click.IntRange(1, 10000), help="Runs in each timing.")
@click.option("--cold", is_flag=True, help="Cycle through copies of the weights, so that they come from memory.")
@click.option("--hash", "with_hash", is_flag=True, help="Show a CRC32 of each result.")
@click.option("--against", metavar="BACKEND", help="Pair with another backend or kernel, such as cpu:avx2.")
@click.option("--against-op", metavar="NAME", help="Pair with another op or layer.")
@_options.device
@_options.as_json
@_plot.option
def command(
    op: str | None,
    layer: str | None,
    everything: bool,
    f16: bool,
    backward: bool,
    rounds: int,
    warmup: int,
    inner: int,
    cold: bool,
    with_hash: bool,
    against: str | None,
    against_op: str | None,
    backend: str,
    threads: int | None,
    device: str | None,
    as_json: bool,
    plot: Path | None,
    **given: int | None,
) -> None:
    """Time ops and layers, after checking each against the reference backend.

    A product is (m, k) weights times n tokens.
    """
    require(everything != bool(op or layer), "give either --all, or --op, --layer or both")
    names = [*OPS, *LAYERS] if everything else _chosen(op, list(OPS), "op") + _chosen(layer, list(LAYERS), "layer")
    require(against_op in (None, *OPS, *LAYERS), f"no op or layer {against_op!r}; see --help")
    given |= {"f16": f16 or None, "backward": backward or None}
    sizes = Sizes({name: value for name, value in given.items() if value is not None})
    workloads = {name: Workload.named(name, sizes) for name in [*names, *filter(None, [against_op])]}
    sizes.check_all_used()
    require(not cold or any(w.has_products for w in workloads.values()), "--cold needs an op or layer with weights")

    first = open_backend(backend, threads, device)
    same = against and against.partition(":")[0] == backend.partition(":")[0]  # another kernel on that device
    second = open_backend(against, threads, device if same else None) if against else first
    method = Method(rounds, warmup, inner, cold, first.memory_bandwidth())
    rows = []
    with progress_bar("Timing", len(names)) as advance:
        for name in names:
            rival = Contender(workloads[against_op or name], second) if against or against_op else None
            rows.append(measure(method, Contender(workloads[name], first), rival))
            advance(1)
    if as_json:
        print_json(rows)
    else:
        print_records(rows, _COLUMNS + _PAIR_COLUMNS + (["hash"] if with_hash else []))
    if plot:
        _plot.draw_layers(plot, rows)


def _chosen(listed: str | None, known: list[str], kind: str) -> list[str]:
    """The names in a list with commas, which must be `known`."""
    if listed == "all":
        return known
    names = [] if listed is None else [name.strip() for name in listed.split(",")]
    for name in names:
        require(name in known, f"no {kind} {name!r}; choose from {', '.join(known)}")
    return names
