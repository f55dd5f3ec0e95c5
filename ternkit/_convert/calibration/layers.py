"""Rounding a model layer by layer, each to give the source's outputs from the rounded model's inputs."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ternkit._base import about, progress_bar, require
from ternkit._convert.calibration.rounding import DAMPING, TABLE_DAMPING, compensated, damping, stacked
from ternkit._convert.calibration.saved import Arrays, Saved
from ternkit._measure.stream import Stream
from ternkit._networks.layers import input_block
from ternkit._plugins.exporting import program_of
from ternkit._program import Backend, Program, ops
from ternkit._tensors import Precision, Tensor, finite_weights
from ternkit._weights import Source

_Product = ops.MatMul | ops.ExpertMatMul
_SNAPSHOT = "activations"
_SNAPSHOT_SECONDS = 30
_TABLE_ROWS = 4096
_FIRST_TOKEN = 4.0  # every later token attends to it, so its error counts this much more
_SCARCITY = 2.0  # an expert's damping when it sees as many tokens as it has inputs


@dataclass(frozen=True)
class _Routed:
    """The inputs or the results of an ExpertMatMul, with the experts that their model chose."""

    values: np.ndarray  # a row for each token
    numbers: np.ndarray  # (tokens, choices)
    probabilities: np.ndarray

    def by_choice(self, width: int) -> np.ndarray:
        """The values as (tokens, choices, width). One input may serve all of a token's choices."""
        return np.broadcast_to(self.values.reshape(len(self.values), -1, width), (*self.numbers.shape, width))


def rounded_table(table: Tensor, moments: np.ndarray, precision: Precision) -> Tensor:
    """Rounds a table by the second moments of its sensitivity. Its rows are independent, and go some at a time."""
    damped = moments + damping(moments, TABLE_DAMPING)
    parts = (table.floats(slice(row, row + _TABLE_ROWS)) for row in range(0, table.shape[0], _TABLE_ROWS))
    return stacked([compensated(finite_weights(part), damped, precision) for part in parts])


def round_layers(
    source: Source,
    result: Mapping[str, Tensor],
    chosen: Mapping[str, Precision],
    windows: np.ndarray,
    backend: Backend,
    saved: Saved,
) -> None:
    """Rounds the `chosen` linear layers of `source`, and keeps each in `saved`, from where `result` then reads it.

    `result` has the new model's tensors. Only those of one op are in memory at a time.
    """
    program = program_of(source)
    streams = exact, rounded = [Stream(program, source.spec.network(), windows, backend) for _ in range(2)]
    residuals = {op.y: op.x for op in program.ops if isinstance(op, ops.Add)}  # what each branch is added to
    todo = [at for at, op in enumerate(program.ops) if isinstance(op, _Product) and op.weight in chosen]
    start = _restore(streams, program, saved[_SNAPSHOT]) if _SNAPSHOT in saved else 0
    with progress_bar("Calibrating", len(todo)) as advance:
        advance(bisect_left(todo, start))
        for at in range(start, max(todo, default=-1) + 1):
            op = program.ops[at]
            originals = {name: source.weights[name] for name in op.weights_read}
            exact_routes = exact.buffers[op.routes] if isinstance(op, ops.ExpertMatMul) else None
            exact.advance(op, originals)
            if isinstance(op, _Product) and op.weight in chosen and op.weight not in saved:
                x = rounded.buffers[op.x]
                y = exact.buffers[op.out]
                counts = np.ones((len(x), 1), np.float32)  # of each token's error
                if (residual := residuals.get(op.out)) in exact.buffers:
                    # Norms read the sum: its relative error counts, and the branch can undo the stream's drift.
                    counts /= np.linalg.norm(y + exact.buffers[residual], axis=1, keepdims=True) + 1e-6
                    y = y + exact.buffers[residual] - rounded.buffers[residual]
                counts[:: windows.shape[1]] *= _FIRST_TOKEN
                weight = originals[op.weight]
                with about(f"tensor {op.weight}"):
                    if isinstance(op, ops.MatMul):
                        y = y - originals[op.bias].floats().T if op.bias else y
                        fitted = _fitted(weight.floats(), x * counts, y * counts, chosen[op.weight])
                    else:
                        assert exact_routes is not None
                        inputs = _Routed(x * counts, *np.hsplit(rounded.buffers[op.routes], 2))
                        results = _Routed(y * counts, *np.hsplit(exact_routes, 2))
                        fitted = _fitted_experts(weight, op.experts, inputs, results, chosen[op.weight])
                saved.keep_tensor(op.weight, fitted)
                del x, y
            current = {name: result[name] for name in originals}
            if isinstance(op, _Product):
                advance(op.weight in chosen)
                op = replace(op, block=input_block(current[op.weight].precision))
            rounded.advance(op, current)
            if isinstance(op, ops.Add):  # where few buffers are alive
                saved.snapshot(_SNAPSHOT, _SNAPSHOT_SECONDS, partial(_state, streams, at + 1))


def _state(streams: list[Stream], done: int) -> Arrays:
    """The streams' buffers after so many ops."""
    buffers = {f"{n} {x.name}": values for n, stream in enumerate(streams) for x, values in stream.buffers.items()}
    return buffers | {"done": np.array(done)}


def _restore(streams: list[Stream], program: Program, state: Arrays) -> int:
    """Gives the streams the buffers of a `_state`, and returns the number of ops that had run."""
    for n, stream in enumerate(streams):
        stream.buffers = {op.out: state[key] for op in program.ops if (key := f"{n} {op.out.name}") in state}
    return int(state["done"])


def _fitted(weight: np.ndarray, x: np.ndarray, y: np.ndarray, precision: Precision, share: float = DAMPING) -> Tensor:
    """Rounds the matrix that best takes `x` to `y`, by a regression that is drawn towards `weight`."""
    moments = x.T @ x
    ridge = damping(moments, share)
    best = np.linalg.solve(moments + ridge, x.T @ y + ridge[0, 0] * weight.T).T
    require(np.isfinite(best).all(), "it or its outputs hold NaN or infinity")
    return compensated(np.ascontiguousarray(best), moments + ridge, precision)


def _fitted_experts(weight: Tensor, count: int, x: _Routed, y: _Routed, precision: Precision) -> Tensor:
    """Fits each expert's matrix on the tokens that both models send to it, weighted by its probability."""
    rows, cols = weight.shape
    height = rows // count
    parts = []
    for expert in range(count):
        tokens, x_choice, y_choice = np.nonzero((x.numbers == expert)[:, :, None] & (y.numbers == expert)[:, None])
        counts = y.probabilities[tokens, y_choice, None]
        inputs = x.by_choice(cols)[tokens, x_choice] * counts
        results = y.by_choice(height)[tokens, y_choice] * counts
        # An expert may see fewer tokens than it has inputs. The fewer, the more it keeps to its own weights.
        share = max(DAMPING, _SCARCITY * cols / max(len(tokens), 1))
        own = weight.floats(slice(expert * height, (expert + 1) * height))
        parts.append(_fitted(own, inputs, results, precision, share))
    return stacked(parts)
