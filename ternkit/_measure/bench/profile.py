"""Where the time of a model's step goes."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from ternkit._measure.bench.figures import resident_bytes
from ternkit._measure.bench.model import Phases
from ternkit._program import Cost, Op, Step, ops
from ternkit._tensors import Tensor

_PRODUCTS = ops.MatMul | ops.ExpertMatMul | ops.ScreenedMatMul
_MIXERS = ops.Attention | ops.WindowAttention | ops.CausalConv | ops.DeltaRule
OUTSIDE = "outside the backend"


def profile(phases: Phases, phase: str, speed: float) -> list[dict[str, Any]]:
    """A row for each part of an average step of a phase, slowest first, and last one for them all.

    `speed` is the phase's tokens a second. What the parts leave of that time is spent in Python, on one thread.
    """
    runtime = phases.runtime
    count = phases.tokens[phase]
    size = runtime.backend.chunk if phase == "prefill" else 1
    starts = range(0, count, size)
    parts = defaultdict[str, Counter[str]](Counter)
    phases.cache.truncate(phases.depth)
    for start in starts:
        ids = phases.ids[start : min(start + size, count)]
        step = Step.of_sequence(ids, phases.depth + start, int(phase == "decode" or start == starts[-1]))
        for cost in runtime.profile(step, phases.cache):
            read = sum(_weight_bytes(op, runtime.source.weights, step) for op in cost.ops)
            figures = {"ms": cost.seconds * 1e3, "serial_ms": cost.serial_seconds * 1e3, "weight_mb": read / 1e6}
            parts[_name(cost)].update(figures, barriers=cost.barriers)
    outside = max(0.0, count / speed * 1e3 - sum(part["ms"] for part in parts.values()))
    parts[OUTSIDE].update(dict.fromkeys(["ms", "serial_ms"], outside))
    total = sum(parts.values(), Counter[str]())

    def row(name: str, sums: Counter[str]) -> dict[str, Any]:
        return {
            "part": name,
            **{key: sums[key] / len(starts) for key in ("ms", "weight_mb", "barriers")},
            "share": sums["ms"] / total["ms"],
            "serial_share": sums["serial_ms"] / total["ms"],
            "gb_s": sums["weight_mb"] / sums["ms"] if sums["weight_mb"] and sums["ms"] else None,
        }

    return [*sorted((row(*item) for item in parts.items()), key=lambda row: -row["ms"]), row("all", total)]


def _name(cost: Cost) -> str:
    """Products go by their layers, without the block's number. Ops on single rows have one name for all."""
    if layers := [re.sub(r"^blocks\.\d+\.|\.weight$", "", op.weight) for op in cost.ops if isinstance(op, _PRODUCTS)]:
        return " + ".join([layers[0], *(layer.rpartition(".")[2] for layer in layers[1:])])
    if not cost.ops:
        return "copies"
    last = cost.ops[-1]
    return type(last).__name__ if isinstance(last, _MIXERS | ops.Rescore) else "norms, activations and sums"


def _weight_bytes(op: Op, weights: Mapping[str, Tensor], step: Step) -> float:
    """The bytes of matrices that an op reads. Of experts it counts as many as the rows can choose."""
    rows = len(step.rows if op.out.selected else step.ids)
    if not rows or not isinstance(op, _PRODUCTS | ops.Rescore):
        return 0
    weight = weights[op.weight]
    share = 1.0
    if isinstance(op, ops.ExpertMatMul):
        share = min(1, rows * (op.routes.width // 2) / op.experts)
    elif isinstance(op, ops.ScreenedMatMul):
        share = (1 + rows * min(1, op.keep * op.stride / weight.shape[0])) / 2
    elif isinstance(op, ops.Rescore):
        share = rows * min(1, op.keep / weight.shape[0])
    return share * resident_bytes(weight)
