from pathlib import Path
from typing import Any

import click

from ternkit._measure.bench.model import Phases, benchmark
from ternkit._measure.bench.profile import profile
from ternkit._model import Model, load, runtime_of
from ternkit._plugins.backends import backend_names
from ternkit.cli import _options, _plot
from ternkit.cli._options import NON_NEGATIVE, POSITIVE
from ternkit.cli._output import print_json, print_records, print_table

_PROFILE_COLUMNS = ["part", "ms", "share", "serial_share", "barriers", "weight_mb", "gb_s"]


@click.command("bench", epilog="Example: ternkit bench smol.nnmodel -p 512 -n 128 --json")
@click.argument("model")
@_options.default("-p", "--prompt-tokens", default=512, type=NON_NEGATIVE, help="Tokens to prefill; 0 skips that.")
@_options.default("-n", "--decode-tokens", default=128, type=NON_NEGATIVE, help="Tokens to decode; 0 skips that.")
@_options.default("--depth", default=0, type=NON_NEGATIVE, help="Tokens in the cache before each timing.")
@_options.default("-r", "--repeats", default=3, type=POSITIVE, help="Timings to take the median of.")
@click.option("--against", metavar="MODEL|BACKEND", help="Take turns with another model, or with this one elsewhere.")
@click.option("--profile", "profiled", is_flag=True, help="Also show where the time of a step goes.")
@_options.exact_head
@_options.loading
@_options.as_json
@_plot.option
def command(
    model: str,
    prompt_tokens: int,
    decode_tokens: int,
    depth: int,
    repeats: int,
    against: str | None,
    profiled: bool,
    as_json: bool,
    plot: Path | None,
    **options: Any,
) -> None:
    """Measure a model's prefill and decode speed, after checking its output."""
    sizes = (prompt_tokens, decode_tokens, depth)
    phases = Phases(runtime_of(load(model, **options)), *sizes)
    rival = Phases(runtime_of(_load_rival(against, model, options)), *sizes) if against else None
    result = benchmark(phases, repeats, rival)
    if against:
        result["against"] = against
    timed = [phase for phase, count in phases.tokens.items() if count and profiled]
    profiles = {f"{phase}_profile": profile(phases, phase, result[f"{phase}_tok_s"]) for phase in timed}
    if as_json:
        print_json(result | profiles)
    else:
        print_table(list(result.items()))
        for phase, rows in zip(timed, profiles.values(), strict=True):
            click.echo(f"\nA step of {phase}:")
            print_records(rows, _PROFILE_COLUMNS)
    if plot:
        _plot.draw_bench(plot, model, result)


def _load_rival(against: str, model: str, options: dict[str, Any]) -> Model:
    """Another model with the same options or, if `against` names a backend, the same model on that."""
    name = against.partition(":")[0]
    if name not in backend_names():
        return load(against, **options)
    same_device = name == options["backend"].partition(":")[0]
    changed: dict[str, Any] = {"backend": against, "device": options["device"] if same_device else None}
    return load(model, **options | changed)
