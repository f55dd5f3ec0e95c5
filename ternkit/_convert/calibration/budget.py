"""Chooses each matrix's precision so that a model loses least within a budget of bytes."""

import re
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import numpy as np

from ternkit._base import TernkitError, about, progress_bar, require
from ternkit._convert.calibration.layers import damping
from ternkit._convert.calibration.rounding import compensated
from ternkit._convert.calibration.sample import spread
from ternkit._files.entries import ALIGNMENT
from ternkit._files.writer import write_file
from ternkit._measure.stream import Stream
from ternkit._networks import Parameter, parameters_of
from ternkit._plugins.exporting import program_of
from ternkit._program import Backend, ops
from ternkit._tensors import (
    CALIBRATED,
    PACKED,
    Precision,
    Tensor,
    check_result,
    knapsack,
    log_softmax,
    quantize,
    row_blocks,
    row_bytes,
)
from ternkit._weights import Source

Sizes = Mapping[str, Mapping[Precision, int]]  # the bytes of each matrix in each precision that it may take

_FORMATS = (Precision.T1_58, Precision.I4, Precision.I8, Precision.BF16)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}
_MOMENT_WINDOWS = 16  # that trial roundings are fitted on
_PROBE_WINDOWS = 2  # that they are judged on
_PROBE_TOKENS = 128  # of each


def parse_size(size: int | str) -> int:
    found = re.fullmatch(r"\s*(\d{1,18}(?:\.\d{1,18})?)\s*((?:[kmg]i?)?)b?\s*", str(size).lower(), re.ASCII)
    if not found:
        raise TernkitError(f"--budget takes a size such as 95MB, 1.2GB, 90MiB or 95000000, not {str(size)[:40]!r}")
    return int(Decimal(found[1]) * _UNITS[found[2]])


def choices(source: Source, embedding: Precision | None, budget: int) -> tuple[Sizes, int]:
    """Each matrix's size in each precision that it may take, and the bytes that all may take together."""
    sizes = {}
    for parameter in (p for p in parameters_of(source.spec) if p.is_matrix):
        own = source.weights[parameter.name]
        if embedding and parameter.role == "table":
            sizes[parameter.name] = {embedding: _bytes_in(parameter, own, embedding)}
        else:
            smaller = {p: size for p in _FORMATS if (size := _bytes_in(parameter, own, p)) < own.nbytes}
            sizes[parameter.name] = smaller | {own.precision: own.nbytes}
    rest = _other_bytes(source, sizes)
    least = rest + sum(min(options.values()) for options in sizes.values())
    require(least <= budget, f"a budget of {budget:,} bytes is too small; the smallest possible is {least}")
    return sizes, budget - rest


def _bytes_in(parameter: Parameter, own: Tensor, precision: Precision) -> int:
    rows, cols = parameter.shape
    if precision is own.precision:
        return own.nbytes
    if precision is Precision.T1_58 and parameter.role == "linear":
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


def plan(source: Source, sizes: Sizes, room: int, windows: np.ndarray, backend: Backend) -> dict[str, Precision]:
    losses = _losses(source, sizes, windows, backend)
    options = [[(size, losses[name].get(p, 0.0)) for p, size in sizes[name].items()] for name in sizes]
    return {name: list(sizes[name])[index] for name, index in zip(sizes, knapsack(options, room), strict=True)}


def _losses(source: Source, sizes: Sizes, windows: np.ndarray, backend: Backend) -> dict[str, dict[Precision, float]]:
    """The KL divergence that each matrix causes in each precision, while all the others stay as they are.

    For a linear layer it is measured in one precision, and scaled to the others by the error at the layer's output.
    """
    program = program_of(source)
    weights = dict(source.weights)
    roles = {parameter.name: parameter.role for parameter in parameters_of(source.spec)}
    judged = windows[::-1][spread(len(windows), _PROBE_WINDOWS), :_PROBE_TOKENS]
    fitting = Stream(program, source.spec.network(), windows[spread(len(windows), _MOMENT_WINDOWS)], backend)
    probe = Stream(program, source.spec.network(), judged, backend)
    expected = log_softmax(probe.result(program.ops, weights))
    check_result(expected)
    likelihoods = np.exp(expected)

    def divergence(start: int, name: str, trial: Tensor) -> float:
        actual = log_softmax(probe.result(program.ops[start:], weights | {name: trial}))
        return max(float((likelihoods * (expected - actual)).sum(axis=1).mean()), 1e-12)

    def measure(start: int, op: ops.Op, name: str) -> dict[Precision, float]:
        own = weights[name]
        lossy = [p for p in sizes[name] if p is not own.precision and len(sizes[name]) > 1]
        if roles[name] == "table" or not lossy:
            return {p: divergence(start, name, quantize(own, p)) for p in lossy}
        assert isinstance(op, ops.MatMul | ops.ExpertMatMul)
        values = own.floats()
        # The experts of a layer share a precision, so for this estimate they share their inputs too.
        fitted_on, judged_on = (stream.buffers[op.x].reshape(-1, own.shape[1]) for stream in (fitting, probe))
        moments = fitted_on.T @ fitted_on
        moments += damping(moments)
        trials = {p: compensated(values, moments, p) if p in CALIBRATED else quantize(own, p) for p in lossy}
        errors = {p: _output_error(judged_on, trial, values) for p, trial in trials.items()}
        measured = Precision.I4 if Precision.I4 in lossy else lossy[0]
        rate = divergence(start, name, trials[measured]) / max(errors[measured], 1e-30)
        return {p: rate * error for p, error in errors.items()}

    losses: dict[str, dict[Precision, float]] = {}
    with progress_bar("Measuring", len(sizes)) as advance:
        for start, op in enumerate(program.ops):
            for name in (name for name in op.weights_read if name in sizes and name not in losses):
                with about(f"tensor {name}"):
                    losses[name] = measure(start, op, name)
                advance(1)
            if len(losses) == len(sizes):
                break
            fitting.advance(op, weights)
            probe.advance(op, weights)
    return losses


def _output_error(x: np.ndarray, trial: Tensor, values: np.ndarray) -> float:
    """The summed squared difference between the products of `x` with `trial` and with `values`."""
    return sum(float(np.square(x @ (trial.floats(rows) - values[rows]).T).sum()) for rows in row_blocks(*trial.shape))
