"""Rounding a model layer by layer, each to give the source's outputs from the rounded model's inputs."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ternkit._base import about, progress_bar, require
from ternkit._convert.calibration.rounding import compensated
from ternkit._measure.stream import Stream
from ternkit._networks.layers import input_block
from ternkit._plugins.exporting import program_of
from ternkit._program import Backend, ops
from ternkit._tensors import Precision, Tensor
from ternkit._weights import Source

_DAMPING = 0.01  # of the inputs' mean square: how much a weight's own change counts
_FIRST_TOKEN = 4.0  # every later token attends to it, so its error counts this much more


def damping(moments: np.ndarray) -> np.ndarray:
    """The ridge term that makes the inputs' second moments positive definite."""
    require(np.isfinite(moments).all(), "its inputs are NaN or infinite")
    return np.eye(len(moments), dtype=np.float32) * (_DAMPING * float(np.diag(moments).mean()) or 1.0)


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
            exact.advance(op, originals)
            if isinstance(op, ops.MatMul) and op.weight in chosen:
                x = rounded.buffers[op.x]
                y = exact.buffers[op.out]
                counts = np.ones((len(x), 1), np.float32)  # of each token's error
                if (residual := residuals.get(op.out)) in exact.buffers:
                    # Norms read the sum: its relative error counts, and the branch can undo the stream's drift.
                    counts /= np.linalg.norm(y + exact.buffers[residual], axis=1, keepdims=True) + 1e-6
                    y = y + exact.buffers[residual] - rounded.buffers[residual]
                counts[:: windows.shape[1]] *= _FIRST_TOKEN
                y = y - originals[op.bias].floats().T if op.bias else y
                with about(f"tensor {op.weight}"):
                    done[op.weight] = _fitted(originals[op.weight].floats(), x * counts, y * counts, chosen[op.weight])
                advance(1)
            current = {name: done[name] if name in done else plain[name] for name in originals}
            if isinstance(op, ops.MatMul):
                op = replace(op, block=input_block(current[op.weight].precision))
            rounded.advance(op, current)
    return done


def _fitted(weight: np.ndarray, x: np.ndarray, y: np.ndarray, precision: Precision) -> Tensor:
    """Rounds the matrix that best takes `x` to `y`, by a regression that is drawn towards `weight`."""
    moments = x.T @ x
    ridge = damping(moments)
    best = np.linalg.solve(moments + ridge, x.T @ y + ridge[0, 0] * weight.T).T
    require(np.isfinite(best).all(), "it or its outputs hold NaN or infinity")
    return compensated(np.ascontiguousarray(best), moments + ridge, precision)
