"""Compares two models' tensors."""

import math
from dataclasses import dataclass

import numpy as np

from ternkit._networks import Parameter, parameters_of
from ternkit._tensors import (
    CALIBRATED,
    PACKED,
    Precision,
    Tensor,
    has_wider_codes,
    quantize,
    relative_error,
    row_blocks,
)
from ternkit._verify.findings import Finding, and_more
from ternkit._weights import Source

_FLOAT_STEP = 2.0**-8  # half of bf16's relative step
_SMALLEST_F16 = 2.0**-24  # f16's step near zero
_WORSE_QUANTISER = 1.3  # another program's error, over ours at the same precision
_LARGEST_BIAS = 0.02  # by which 4-bit rounding shrinks a tensor
_SAMPLE_VALUES = 1 << 20
_TRACED_ROWS = 8  # that are looked for among the source's, before rows count as reordered
_SAME_ROW = 0.02  # relative error
_MOVED_CODES = 0.02  # the share that calibration takes past their nearest value, at least
_LEAST_COSINE = 0.15  # to the source. Calibrated trits have 0.5 to 0.8 in early layers, and reordered rows or bits 0


@dataclass(frozen=True)
class Changes:
    """The tensors that differ from the source's for a good reason, with their relative errors."""

    rounded: dict[str, float]
    calibrated: dict[str, float]  # further off than rounding takes them, to make up for other tensors' errors


@dataclass(frozen=True)
class _Difference:
    error: float
    symptom: str = ""  # if rounding does not explain it
    alike: bool = False  # whether calibration could
    is_coarse: bool = False  # a matrix that was rounded to a precision that can be calibrated
    compensates: Precision | None = None  # that precision, if its codes are not the nearest


def compare_weights(model: Source, source: Source) -> tuple[Finding, Changes]:
    parameters = {parameter.name: parameter for parameter in parameters_of(model.spec)}
    faults = [f"{name} is missing" for name in source.weights if name not in parameters]
    faults += [f"{name} is not in the source" for name in parameters if name not in source.weights]
    found = {name: _difference(parameters[name], model, source) for name in parameters if name in source.weights}

    # A file does not say that it was calibrated. That shows in most of its coarse layers, unlike a fault in some.
    coarse = [difference.compensates for difference in found.values() if difference.is_coarse]
    calibrated = 2 * sum(map(bool, coarse)) > len(coarse)
    distilled = calibrated and Precision.T1_58 in coarse  # which trains gains and biases too
    changes = Changes({}, {})
    for name, difference in found.items():
        fitted = (calibrated and difference.compensates) if parameters[name].is_matrix else distilled
        if fitted and difference.alike:
            changes.calibrated[name] = difference.error
        elif difference.symptom:
            faults.append(f"{name} {difference.symptom}")
        elif difference.error:
            changes.rounded[name] = difference.error

    errors = changes.rounded | changes.calibrated
    if faults:
        changed, total = _changed_trits(model, source)
        trits = f"; {changed:,} of {total:,} trits have changed ({100 * changed / total:.3g}%)" if changed else ""
        return Finding("weights", "differs", and_more(faults[0], len(faults)) + trits), changes
    if not errors:
        return Finding("weights", "same", f"{len(found)} tensors"), changes
    worst = max(errors, key=errors.__getitem__)
    note = f" ({len(changes.calibrated)} calibrated)" if calibrated else ""
    detail = f"{len(errors)} of {len(found)} tensors are rounded{note}, at worst {worst} by {errors[worst]:.2%}"
    return Finding("weights", "close", detail), changes


def _difference(parameter: Parameter, model: Source, source: Source) -> _Difference:
    ours = model.weights[parameter.name]
    theirs = source.weights[parameter.name]
    try:
        if ours.shape != theirs.shape:
            return _Difference(math.inf, f"has shape {ours.shape}, but {theirs.shape} in the source")
        if _identical(ours, theirs) or not (error := _error(ours, theirs)):
            return _Difference(0)
        rounded = _is_rounding(ours, theirs) or (parameter.role == "table" and _was_quantised(ours, theirs, error))
        is_coarse = ours.precision in CALIBRATED and not has_wider_codes(ours.precision, theirs.precision)
        return _Difference(
            error,
            "" if rounded else _symptom(ours, theirs, error),
            _are_alike(ours, theirs),
            is_coarse,
            ours.precision if is_coarse and _compensates(ours, theirs) else None,
        )
    finally:
        ours.release()
        theirs.release()


def _compensates(coarse: Tensor, fine: Tensor) -> bool:
    """Whether `coarse` has codes past the nearest, as calibration leaves. Plain rounding has none, under any scales."""
    assert coarse.scales
    rows = _sampled_rows(coarse)
    steps = coarse.scales.spread(rows, coarse.shape[1])
    nearest = np.clip(np.rint(fine.floats(rows) / np.where(steps, steps, 1)), *coarse.precision.code_range)
    return bool(np.mean((nearest != coarse.codes(rows)) & (steps != 0)) > _MOVED_CODES)


def _are_alike(a: Tensor, b: Tensor) -> bool:
    x, y = (_sample(tensor).data.astype(np.float64) for tensor in (a, b))
    return bool(np.vdot(x, y) >= _LEAST_COSINE * np.linalg.norm(x) * np.linalg.norm(y))


def _identical(a: Tensor, b: Tensor) -> bool:
    """A quick test for equal bytes. It misses equal values in different forms."""
    if a.precision is not b.precision:
        return False
    x = a.scales
    y = b.scales
    if x and y and (x.group != y.group or not np.array_equal(x.factors(), y.factors())):
        return False
    return all(a.data[rows].tobytes() == b.data[rows].tobytes() for rows in row_blocks(*a.shape))


def _error(ours: Tensor, theirs: Tensor) -> float:
    """The error relative to `theirs`, or to `ours` if `theirs` is all zeros."""
    return relative_error(theirs, ours) or relative_error(ours, theirs)


def _is_rounding(a: Tensor, b: Tensor) -> bool:
    def within_a_float_step(rows: slice) -> bool:
        return np.allclose(a.floats(rows), b.floats(rows), _FLOAT_STEP, _SMALLEST_F16)

    if all(map(within_a_float_step, row_blocks(*a.shape))):
        return True
    precision = next((p for p in PACKED if p in (a.precision, b.precision)), None)  # the coarser one
    if not precision or a.precision is b.precision is Precision.T1_58:
        return False
    coarse, fine = (a, b) if a.precision is precision else (b, a)
    sample = _sample(fine)
    usual = relative_error(sample, quantize(sample, precision, max(32, coarse.scales.group if coarse.scales else 0)))
    return relative_error(fine, coarse) <= _WORSE_QUANTISER * usual


def _was_quantised(a: Tensor, b: Tensor, error: float) -> bool:
    """Whether `error` is the noise of a type that ternkit lacks, such as GGUF's Q4_K, whose tables arrive as f32."""
    if Precision.F32 not in (a.precision, b.precision):
        return False
    x = _sample(a)
    y = _sample(b)
    unbiased = abs(np.vdot(x.data - y.data, y.data)) <= _LARGEST_BIAS * np.vdot(y.data, y.data)
    return unbiased and error <= _WORSE_QUANTISER * relative_error(y, quantize(y, Precision.I4))


def _sample(tensor: Tensor) -> Tensor:
    """Some rows of `tensor`: quantising is slow, and these show its error."""
    return Tensor.from_floats(tensor.floats(_sampled_rows(tensor)))


def _sampled_rows(tensor: Tensor) -> slice:
    return slice(None, None, max(1, math.prod(tensor.shape) // _SAMPLE_VALUES))


def _symptom(ours: Tensor, theirs: Tensor, error: float) -> str:
    """Says how a tensor differs, naming the faults that converters are known for."""
    rows = slice(max(1, _SAMPLE_VALUES // ours.shape[1]))
    a = ours.floats(rows).astype(np.float64)
    b = theirs.floats(rows).astype(np.float64)
    both = (a != 0) & (b != 0)
    if both.any() and np.array_equal(np.sign(a), np.sign(b)):
        ratios = a[both] / b[both]
        if np.allclose(a[both] * b[both], 1, 2 * _FLOAT_STEP):
            return f"has an inverted scale: {abs(a[both][0]):.4g} for the source's {abs(b[both][0]):.4g}"
        if np.allclose(ratios, ratios[0], 2 * _FLOAT_STEP) and abs(ratios[0] - 1) > 2 * _FLOAT_STEP:
            return f"is {ratios[0]:.4g} times the source's"
    if (row := _first_moved_row(ours, theirs)) is not None:
        return f"has the source's rows in another order, from row {row}"
    return f"is off by {100 * error:.3g}%"


def _first_moved_row(ours: Tensor, theirs: Tensor) -> int | None:
    """The first row that is elsewhere in `theirs`, if all the rows that differ are."""
    # Lengths only say where to look: the rows of a ternary weight often have few different ones.
    x, y = (_row_lengths(tensor) for tensor in (ours, theirs))
    if not np.allclose(np.sort(x), np.sort(y), 2 * _FLOAT_STEP):
        return None
    blocks = row_blocks(*ours.shape)
    moved = np.flatnonzero(~np.concatenate([_same_rows(ours.floats(rows), theirs.floats(rows)) for rows in blocks]))
    for row in moved[:_TRACED_ROWS]:
        own = ours.floats(slice(row, row + 1))
        places = moved[np.isclose(y[moved], x[row], 2 * _FLOAT_STEP)]
        if not any(_same_rows(own, theirs.floats(places[rows])).any() for rows in row_blocks(len(places), own.size)):
            return None
    return int(moved[0]) if len(moved) > 1 else None


def _row_lengths(tensor: Tensor) -> np.ndarray:
    return np.concatenate([np.square(tensor.floats(rows)).sum(axis=1) for rows in row_blocks(*tensor.shape)])


def _same_rows(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For each row, whether the two differ by no more than rounding to i8 or to 16 bits explains."""
    return np.linalg.norm(a - b, axis=1) <= _SAME_ROW * np.linalg.norm(b, axis=1)


def _changed_trits(model: Source, source: Source) -> tuple[int, int]:
    """How many trits differ between the tensors that are ternary in both models, and how many those have."""
    changed = total = 0
    for name in filter(source.weights.__contains__, model.weights):
        ours = model.weights[name]
        theirs = source.weights[name]
        if ours.precision is theirs.precision is Precision.T1_58 and ours.shape == theirs.shape:
            total += math.prod(ours.shape)
            for rows in () if _identical(ours, theirs) else row_blocks(*ours.shape):
                changed += int((np.sign(ours.floats(rows)) != np.sign(theirs.floats(rows))).sum())
        ours.release()
        theirs.release()
    return changed, total
