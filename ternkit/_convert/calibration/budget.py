"""Chooses each matrix's precision so that a model loses least within a budget of bytes."""

import re
import tempfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import numpy as np

from ternkit._base import TernkitError, about, progress_bar, require
from ternkit._convert.calibration.rounding import TABLE_DAMPING, compensated, damping, gains_by_care
from ternkit._convert.calibration.sample import spread
from ternkit._convert.calibration.saved import Saved
from ternkit._convert.calibration.sensitivity import Sensitivity
from ternkit._files.entries import ALIGNMENT
from ternkit._files.writer import write_file
from ternkit._measure.stream import Stream
from ternkit._networks import Parameter, parameters_of
from ternkit._networks.rotation import RotationSpec
from ternkit._plugins.exporting import program_of
from ternkit._program import Backend, ops
from ternkit._tensors import PACKED, Precision, Tensor, finite_weights, knapsack, quantize, row_blocks, row_bytes
from ternkit._weights import Source
from ternkit._weights.rotation import rotated, turned

Sizes = Mapping[str, Mapping[Precision, int]]  # the bytes of each matrix in each precision that it may take

_FORMATS = (*PACKED, Precision.BF16)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}
_TRIAL_ROWS = 64
_LOSSES = "losses"
_SNAPSHOT_SECONDS = 10


def parse_size(size: int | str) -> int:
    found = re.fullmatch(r"\s*(\d{1,18}(?:\.\d{1,18})?)\s*((?:[kmg]i?)?)b?\s*", str(size).lower(), re.ASCII)
    if not found:
        raise TernkitError(f"--budget takes a size such as 95MB, 1.2GB, 90MiB or 95000000, not {str(size)[:40]!r}")
    return int(Decimal(found[1]) * _UNITS[found[2]])


def choices(
    source: Source, embedding: Precision | None, budget: int, rotation: RotationSpec | None
) -> tuple[Sizes, int]:
    """Each matrix's size in each precision that it may take, and the bytes that all may take together."""
    sizes = {}
    for parameter in (p for p in parameters_of(source.spec) if p.is_matrix):
        own = source.weights[parameter.name]
        if embedding and parameter.role == "table":
            sizes[parameter.name] = {embedding: _bytes_in(parameter, own, embedding)}
        else:
            smaller = {p: size for p in _FORMATS if (size := _bytes_in(parameter, own, p)) < own.nbytes}
            sizes[parameter.name] = smaller | {own.precision: own.nbytes}
    rest = _other_bytes(replace(source, spec=rotated(source, rotation).spec) if rotation else source, sizes)
    least = rest + sum(min(options.values()) for options in sizes.values())
    require(least <= budget, f"a budget of {budget:,} bytes is too small; the smallest possible is {least}")
    return sizes, budget - rest


def _bytes_in(parameter: Parameter, own: Tensor, precision: Precision) -> int:
    rows, cols = parameter.shape
    if precision is own.precision:
        return own.nbytes
    if gains_by_care(own, precision):
        return rows * (row_bytes(precision, cols) + 2 * -(-cols // PACKED[precision].group))
    scales = quantize(Tensor.from_floats(np.ones((1, cols), np.float32)), precision).scales
    inherited = own.scales.values.nbytes if scales and own.scales else 0  # wider codes keep their scales
    return rows * row_bytes(precision, cols) + max(rows * scales.values.nbytes if scales else 0, inherited)


def _other_bytes(source: Source, matrices: Sizes) -> int:
    """The most that a file holds besides matrices: its size without them, plus each tensor's padding."""
    stub = quantize(Tensor.from_floats(np.ones(1, np.float32)), Precision.I8)
    weights = {name: stub if name in matrices else source.weights[name] for name in source.weights}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rest.nnmodel")
        write_file(path, replace(source, weights=weights))
        return path.stat().st_size + ALIGNMENT * (len(weights) + 1)


def plan(
    source: Source,
    sizes: Sizes,
    room: int,
    windows: np.ndarray,
    sensitivity: Sensitivity,
    rotation: RotationSpec | None,
    backend: Backend,
    saved: Saved,
) -> dict[str, Precision]:
    """The precisions that lose least within `room` bytes. `sensitivity` must be that on these `windows`."""
    losses = dict(saved[_LOSSES]) if _LOSSES in saved else {}  # of each matrix, in the order of its sizes
    left = [name for name in sizes if name not in losses]
    with progress_bar("Measuring", len(sizes)) as advance:
        advance(len(losses))
        for name, fitted_on, judged_by, shares in _moments(source, left, windows, sensitivity, backend):
            own = rotation if rotation and name.removesuffix(".weight") in rotation.layers else None
            with about(f"tensor {name}"):
                losses[name] = _losses(source.weights[name], sizes[name], fitted_on, judged_by, shares, own)
            saved.snapshot(_LOSSES, _SNAPSHOT_SECONDS, lambda: losses)
            advance(1)
    saved[_LOSSES] = losses
    options = [list(zip(sizes[name].values(), losses[name].tolist(), strict=True)) for name in sizes]
    return {name: list(sizes[name])[index] for name, index in zip(sizes, knapsack(options, room), strict=True)}


def _moments(
    source: Source, names: Collection[str], windows: np.ndarray, sensitivity: Sensitivity, backend: Backend
) -> Iterator[tuple[str, np.ndarray, np.ndarray, np.ndarray]]:
    """For each matrix: the second moments to round it by, those that say what an error costs, and its rows' shares."""
    for name, moments in sensitivity.moments.items():
        if name in names:
            yield name, moments + damping(moments, TABLE_DAMPING), moments, np.ones(1)
    program = program_of(source)
    stream = Stream(program, source.spec.network(), windows, backend)
    left = set(names) - set(sensitivity.moments)
    for op in program.ops:
        if isinstance(op, ops.MatMul | ops.ExpertMatMul) and op.weight in left:
            left.remove(op.weight)
            # The experts of a layer share a precision, so for this estimate they share their inputs too.
            x = stream.buffers[op.x].reshape(-1, source.weights[op.weight].shape[1])
            choices = len(x) // windows.size
            weighted = x * np.sqrt(sensitivity.tokens[op.weight].repeat(choices) / len(x))[:, None]
            directions = x / (np.linalg.norm(x, axis=1, keepdims=True) + 1e-30)  # or a few huge inputs would rule
            moments = directions.T @ directions
            yield op.weight, moments + damping(moments), weighted.T @ weighted, sensitivity.rows[op.weight]
        if not left:
            return
        stream.advance(op, source.weights)


def _losses(
    weight: Tensor,
    precisions: Collection[Precision],
    fitted_on: np.ndarray,
    judged_by: np.ndarray,
    shares: np.ndarray,
    rotation: RotationSpec | None,
) -> np.ndarray:
    """The KL divergence that `weight` is expected to cause in each precision, from trials on some of its rows."""
    if len(precisions) == 1:
        return np.zeros(1)
    sample = finite_weights(weight.floats(spread(weight.shape[0], _TRIAL_ROWS)))
    careful = sample, fitted_on, judged_by
    if rotation:
        moments, costs = (turned(turned(square, rotation).T, rotation) for square in (fitted_on, judged_by))
        careful = turned(sample, rotation), moments, costs

    def error(precision: Precision) -> float:
        if gains_by_care(weight, precision):
            values, moments, costs = careful
            trial = compensated(values, moments, precision)
        else:
            values, costs = sample, judged_by
            trial = quantize(Tensor.from_floats(values), precision)
        difference = trial.floats() - values
        return float(np.vdot(difference @ costs, difference))

    # A row's error grows with its square length, and counts by its share.
    squares = np.concatenate([np.square(weight.floats(rows)).sum(axis=1) for rows in row_blocks(*weight.shape)])
    rate = np.average(squares, weights=np.resize(shares, len(squares)) + 1e-30) / max(np.square(sample).sum(), 1e-30)
    return np.array([0.0 if p is weight.precision else rate * error(p) / 2 for p in precisions])
