"""What the benchmark scripts share. Each script exits with 1 if it misses a target."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

TERNKIT = [sys.executable, "-c", "from ternkit.cli import main; main()"]
Figures = dict[str, float]


@dataclass(frozen=True)
class Run:
    output: str
    first_seconds: float  # until it printed anything
    seconds: float
    peak_mb: float


def run(*command: object) -> Run:
    start = time.perf_counter()
    with subprocess.Popen(
        [str(part) for part in command], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        assert process.stdout
        output = process.stdout.read(1)
        first = time.perf_counter() - start
        output += process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(map(str, command))}")
    return Run(output, first, time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6)


def ternkit_json(*arguments: object) -> Any:
    return json.loads(run(*TERNKIT, *arguments, "--json").output)


def interleave(contenders: Mapping[str, Callable[[], Figures]], rounds: int) -> dict[str, Figures]:
    """Runs all in turn, in alternating order; prints each figure's median and range, and returns the medians."""
    samples: dict[str, list[Figures]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            samples[name].append(contenders[name]())
    medians: dict[str, Figures] = {}
    for name, runs in samples.items():
        values = {key: [figures[key] for figures in runs] for key in runs[0]}
        medians[name] = {key: statistics.median(series) for key, series in values.items()}
        print(
            f"{name:24}",
            *(f"{key} {medians[name][key]:.4g} ({min(s):.4g} to {max(s):.4g}) " for key, s in values.items()),
        )
    return medians


class Targets:
    def __init__(self) -> None:
        self._missed = False

    def at_least(self, what: str, value: float, target: float) -> None:
        self._report(what, value, f"at least {target:.4g}", value >= target)

    def at_most(self, what: str, value: float, target: float) -> None:
        self._report(what, value, f"at most {target:.4g}", value <= target)

    def _report(self, what: str, value: float, target: str, met: bool) -> None:
        print(f"{'met   ' if met else 'MISSED'} {what}: {value:.4g}, {target}")
        self._missed |= not met

    def finish(self) -> None:
        sys.exit(self._missed)
