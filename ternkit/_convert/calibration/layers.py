"""Rounding a model layer by layer, each to give the source's outputs from the rounded model's inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ternkit._base import about, progress_bar, require
from ternkit._convert.calibration.rounding import compensated
from ternkit._measure.stream import Stream
from ternkit._networks.layers import input_block
from ternkit._plugins.exporting import program_of
from ternkit._program import Backend, ops
from ternkit._tensors import Precision, Scales, Tensor
from ternkit._weights import Source

_Product = ops.MatMul | ops.ExpertMatMul
_DAMPING = 0.01  # of the inputs' mean square: how much a weight's own change counts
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


def damping(moments: np.ndarray, share: float = _DAMPING) -> np.ndarray:
    """The ridge term that makes the inputs' second moments positive definite."""
    require(np.isfinite(moments).all(), "its inputs are NaN or infinite")
    return np.eye(len(moments), dtype=np.float32) * (share * float(np.diag(moments).mean()) or 1.0)


def calibrated(
    source: Source, plain: Mapping[str, Tensor], chosen: Mapping[str, Precision], windows: np.ndarray, backend: Backend
) -> dict[str, Tensor]:
    """Rounds the `chosen` matrices of `source` to their precisions. `plain` has the new model's other tensors."""
    program = program_of(source)
    done = dict[str, Tensor]()
    exact = Stream(program, source.spec.network(), windows, backend)
    rounded = Stream(program, source.spec.network(), windows, backend)
    residuals = {op.y: op.x for op in program.ops if isinstance(op, ops.Add)}  # what each branch is added to
    with progress_bar("Calibrating", len(chosen)) as advance:
        for op in program.ops:
            if len(done) == len(chosen):
                break
            originals = {name: source.weights[name] for name in op.weights_read}
            exact_routes = exact.buffers[op.routes] if isinstance(op, ops.ExpertMatMul) else None
            exact.advance(op, originals)
            if isinstance(op, _Product) and op.weight in chosen:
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
                        done[op.weight] = _fitted(weight.floats(), x * counts, y * counts, chosen[op.weight])
                    else:
                        assert exact_routes is not None
                        inputs = _Routed(x * counts, *np.hsplit(rounded.buffers[op.routes], 2))
                        results = _Routed(y * counts, *np.hsplit(exact_routes, 2))
                        done[op.weight] = _fitted_experts(weight, op.experts, inputs, results, chosen[op.weight])
                advance(1)
            current = {name: done[name] if name in done else plain[name] for name in originals}
            if isinstance(op, _Product):
                op = replace(op, block=input_block(current[op.weight].precision))
            rounded.advance(op, current)
    return done


def _fitted(weight: np.ndarray, x: np.ndarray, y: np.ndarray, precision: Precision, share: float = _DAMPING) -> Tensor:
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
        share = max(_DAMPING, _SCARCITY * cols / max(len(tokens), 1))
        own = weight.floats(slice(expert * height, (expert + 1) * height))
        parts.append(_fitted(own, inputs, results, precision, share))
    grids = [part.scales for part in parts if part.scales]
    scales = Scales(np.concatenate([grid.values for grid in grids]), grids[0].group)
    return Tensor(precision, weight.shape, np.concatenate([part.data for part in parts]), scales)
