"""Rounding a matrix so that its outputs change least, given the second moments of its inputs.

With H = X'X, a row's error e costs e H e'. Columns are rounded in turn, and each makes up for those before it, as in
GPTQ. Then the scales and single codes are fitted again, in turns. Arrays are (inputs, outputs) here, so that a column
of the weight is contiguous.
"""

import numpy as np

from ternkit._base import require
from ternkit._tensors import CALIBRATED, PACKED, Precision, Scales, Tensor, has_wider_codes, in_groups, quantize

_BLOCK = 64  # columns whose effect on the others is applied in one product
_TERNARY_SWEEPS = 3  # wider codes gain 2% by one, and little by more
DAMPING = 0.1  # of the inputs' mean square: how much a weight's own change counts
TABLE_DAMPING = 0.01  # a head's inputs have a few directions that are far stronger than the rest
_SCALE_DTYPE = Precision.BF16.dtype


def gains_by_care(tensor: Tensor, precision: Precision | None) -> bool:
    """Whether calibration rounds `tensor` to `precision`. If not, plain rounding loses little or nothing."""
    return precision is not None and precision in CALIBRATED and not has_wider_codes(precision, tensor.precision)


def damping(moments: np.ndarray, share: float = DAMPING) -> np.ndarray:
    """The ridge term that makes the inputs' second moments positive definite, and keeps a fit from being too close."""
    require(np.isfinite(moments).all(), "its inputs are NaN or infinite")
    return np.eye(len(moments), dtype=np.float32) * (share * float(np.diag(moments).mean()) or 1.0)


def stacked(parts: list[Tensor]) -> Tensor:
    """One tensor with the rows of all `parts`, which `compensated` has made."""
    grids = [part.scales for part in parts if part.scales]
    data = np.concatenate([part.data for part in parts])
    scales = Scales(np.concatenate([grid.values for grid in grids]), grids[0].group)
    return Tensor(parts[0].precision, (len(data), parts[0].shape[1]), data, scales)


def compensated(weight: np.ndarray, moments: np.ndarray, precision: Precision) -> Tensor:
    """Rounds `weight` (outputs, inputs) to 6 bits or fewer. `moments` (inputs, inputs) must be positive definite."""
    group = min(PACKED[precision].group, weight.shape[1])
    limits = precision.code_range
    target = np.ascontiguousarray(weight.T, np.float32)
    groups = np.arange(weight.shape[1]) // group  # of each input
    scales = _first_scales(weight, np.diag(moments), precision, group)  # (groups, outputs)
    order = np.argsort(-np.diag(moments), kind="stable")  # strong inputs first, while many others can make up for them
    codes = np.empty_like(target)
    codes[order] = _in_turn(target[order], moments[np.ix_(order, order)], scales[groups[order]], limits)
    pull = moments @ target
    for _ in range(_TERNARY_SWEEPS if precision is Precision.T1_58 else 1):
        scales = _fitted_scales(codes, moments, pull, scales, group)
        _sweep(codes, moments, pull, scales[groups], limits)
    if precision is Precision.T1_58:  # training and other formats take a ternary scale for a magnitude
        codes = codes * np.sign(scales)[groups]
        scales = np.abs(scales)
    stored = Scales(np.ascontiguousarray(scales.T, _SCALE_DTYPE), group)
    return Tensor.from_codes(precision, np.ascontiguousarray(codes.T, np.int8), stored)


def _first_scales(weight: np.ndarray, strengths: np.ndarray, precision: Precision, group: int) -> np.ndarray:
    if precision is not Precision.T1_58:
        plain = quantize(Tensor.from_floats(weight), precision, group).scales
        assert plain
        return plain.factors().T
    sizes = in_groups(np.abs(weight), group)
    counts = in_groups(strengths[None], group)
    scales = (sizes * counts).sum(axis=2) / counts.sum(axis=2)
    for _ in range(4):  # Lloyd's iteration: a scale is the mean size of what does not round to 0
        kept = counts * (sizes > scales[..., None] / 2)
        scales = (sizes * kept).sum(axis=2) / np.maximum(kept.sum(axis=2), 1e-30)
    return scales.T


def _inverse(steps: np.ndarray) -> np.ndarray:
    return np.divide(1, steps, out=np.zeros_like(steps), where=steps != 0)


def _nearest(values: np.ndarray, limits: tuple[int, int]) -> np.ndarray:
    return np.minimum(np.maximum(np.rint(values), limits[0]), limits[1])


def _in_turn(target: np.ndarray, moments: np.ndarray, steps: np.ndarray, limits: tuple[int, int]) -> np.ndarray:
    """GPTQ's codes. With H = M'M for a lower triangular M, term j of the cost |M e|^2 needs only columns up to j."""
    lower = np.linalg.cholesky(moments[::-1, ::-1].astype(np.float64))[::-1, ::-1].T
    feedback = np.ascontiguousarray(lower / np.diag(lower)[:, None], np.float32)
    codes = np.empty_like(target)
    errors = np.empty_like(target)
    inverse = _inverse(steps)
    for start in range(0, len(target), _BLOCK):
        block = slice(start, start + _BLOCK)
        for j, wanted in enumerate(target[block] + feedback[block, :start] @ errors[:start], start):
            codes[j] = _nearest((wanted + feedback[j, start:j] @ errors[start:j]) * inverse[j], limits)
            errors[j] = target[j] - codes[j] * steps[j]
    return codes


def _fitted_scales(
    codes: np.ndarray, moments: np.ndarray, pull: np.ndarray, scales: np.ndarray, group: int
) -> np.ndarray:
    """Each group's least-squares scale, given the codes and the other groups. `pull` is H times the target."""
    values = codes * scales.repeat(group, axis=0)[: len(codes)]
    scales = scales.copy()
    for index, start in enumerate(range(0, len(codes), group)):
        rows = slice(start, start + group)
        slope = (codes[rows] * (pull[rows] - moments[rows] @ values)).sum(axis=0)
        curvature = (codes[rows] * (moments[rows, rows] @ codes[rows])).sum(axis=0)
        scales[index] = (scales[index] + slope * _inverse(curvature)).astype(_SCALE_DTYPE)
        values[rows] = codes[rows] * scales[index]
    return scales


def _sweep(
    codes: np.ndarray, moments: np.ndarray, pull: np.ndarray, steps: np.ndarray, limits: tuple[int, int]
) -> None:
    """Moves each code to its best value, given all the others."""
    values = codes * steps
    reach = _inverse(steps * np.diag(moments)[:, None])
    for start in range(0, len(codes), _BLOCK):
        block = slice(start, start + _BLOCK)
        moves = np.empty_like(values[block])
        for i, slope in enumerate(pull[block] - moments[block] @ values):
            j = start + i
            best = _nearest(codes[j] + (slope - moments[j, start:j] @ moves[:i]) * reach[j], limits)
            moves[i] = (best - codes[j]) * steps[j]
            codes[j] = best
        values[block] += moves
