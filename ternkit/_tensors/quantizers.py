"""Quantisers: from one precision to another, a block of rows at a time."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ternkit._base import require
from ternkit._tensors.precision import PACKED, Precision, has_wider_codes
from ternkit._tensors.tensor import GROUP_STEP, Scales, Tensor, finite_weights, in_groups, row_blocks, row_bytes

# Codes are chosen against the rounded scale, so a scale needs range more than digits.
_INTEGER_SCALES = Precision.BF16.dtype
# Absurd weights overflow on the way. The checks of values and scales report that, so numpy need not.
_quietly = np.errstate(all="ignore")


@_quietly
def quantize(tensor: Tensor, precision: Precision, group: int = PACKED[Precision.I4].group) -> Tensor:
    """`tensor` in another precision. Ternary scales are per row; `group` is for the other integers."""
    rows, cols = tensor.shape
    if precision is tensor.precision:
        return tensor
    if precision is Precision.T1_58:
        return ternarize(tensor, absmean_scales(tensor))
    if precision.is_float:
        data = np.empty(tensor.shape, precision.dtype)
        for block in row_blocks(rows, cols):
            data[block] = finite_weights(tensor.floats(block))
            require(np.isfinite(data[block]).all(), f"its values overflow {precision}; use f32")
        return Tensor.from_floats(data)
    if tensor.scales and has_wider_codes(precision, tensor.precision):
        return _packed(tensor.shape, precision, tensor.codes, tensor.scales)

    group = min(group, cols)
    scales = np.empty((rows, -(-cols // group)), _INTEGER_SCALES)

    def codes(block: slice) -> np.ndarray:
        groups = in_groups(finite_weights(tensor.floats(block)), group)
        scales[block] = _i8_scales(groups) if precision is Precision.I8 else _fitted_scales(groups, precision)
        rounded = _nearest_codes(groups, scales[block].astype(np.float32)[..., None], *precision.code_range)
        return rounded.astype(np.int8).reshape(len(groups), -1)[:, :cols]

    result = _packed(tensor.shape, precision, codes, Scales(scales, group))
    require(np.isfinite(scales).all(), f"its values overflow the scales of {precision}; use f32")
    return result


@_quietly
def absmean_scales(latent: Tensor, like: Scales | None = None) -> Scales:
    """The mean magnitude of each cell, on the grid and in the stored form of `like`; by default f32 per row."""
    rows, cols = latent.shape
    like = like or Scales(np.empty((rows, 1), np.float32), cols)
    starts = np.arange(0, cols, like.group)
    sums = [
        np.add.reduceat(np.abs(finite_weights(latent.floats(block))), starts, 1, np.float64)
        for block in row_blocks(rows, cols)
    ]
    means = np.concatenate(sums) / np.diff(starts, append=cols)
    if len(like.values) < rows:
        means = means.mean(axis=0, keepdims=True)
    means = means.astype(np.float32)
    stored = 1 / np.maximum(means, np.float32(1e-5)) if like.divide else means
    return Scales(stored.astype(like.values.dtype), like.group, like.divide)


def ternarize(latent: Tensor, scales: Scales) -> Tensor:
    """Rounds latents to trits: a latent's sign where it exceeds half the scale, and else 0. Ties go to 0."""

    def trits(block: slice) -> np.ndarray:
        values = latent.floats(block)
        factors = scales.spread(block, latent.shape[1])
        signs = (values > np.abs(factors) / 2).view(np.int8) - (values < -np.abs(factors) / 2).view(np.int8)
        return signs * np.where(factors < 0, np.int8(-1), np.int8(1))

    return _packed(latent.shape, Precision.T1_58, trits, scales)


@_quietly
def from_latent(tensor: Tensor) -> Tensor:
    """The packed weight that latents stand for, with a copy of their scales. Other tensors stay as they are."""
    if not tensor.is_latent or not tensor.scales:
        return tensor
    scales = replace(tensor.scales, values=tensor.scales.values.copy())
    if tensor.rounds_to is Precision.T1_58:
        return ternarize(tensor, scales)

    def codes(block: slice) -> np.ndarray:
        factors = scales.spread(block, tensor.shape[1])
        return _nearest_codes(tensor.floats(block), factors, *tensor.rounds_to.code_range).astype(np.int8)

    return _packed(tensor.shape, tensor.rounds_to, codes, scales)


@_quietly
def to_latent(tensor: Tensor) -> Tensor:
    """A writable f32 copy for training, which computes exactly as `tensor` does.

    Trits are stretched by their cell's size over its non-zero count: the absmean quantiser's fixed point.
    """
    rows, cols = tensor.shape
    scales = tensor.scales
    values = np.empty(tensor.shape, np.float32)
    counts = []
    for block in row_blocks(rows, cols):
        values[block] = tensor.floats(block)
        if scales and tensor.precision is Precision.T1_58:
            counts.append(in_groups(values[block] != 0, scales.group).sum(axis=2))
    if scales and counts:
        sizes = np.diff(np.arange(0, cols, scales.group), append=cols)
        nonzero = np.concatenate(counts)
        nonzero = nonzero.mean(axis=0, keepdims=True) if len(scales.values) < rows else nonzero
        stretch = Scales((sizes / np.where(nonzero, nonzero, 1)).astype(np.float32), scales.group)
        for block in row_blocks(rows, cols):
            values[block] *= stretch.spread(block, cols)
    tensor.release()
    if not scales:
        return Tensor.from_floats(values)
    own_scales = replace(scales, values=scales.values.copy())
    return Tensor(Precision.F32, tensor.shape, values, own_scales, rounds_to=tensor.effective)


def find_ternary(values: np.ndarray) -> Tensor | None:
    """Packs floats that already equal trits times scales, on the coarsest grid that is exact. None if they do not."""
    rows, cols = values.shape
    bits = values.view(f"u{values.itemsize}")  # magnitudes order as their bits do, and compare faster
    sign = bits.dtype.type(1 << 8 * values.itemsize - 1)
    peaks = np.empty((rows, -(-cols // GROUP_STEP)), bits.dtype)
    for block in row_blocks(rows, cols):
        found = _single_magnitudes(bits[block] & ~sign, GROUP_STEP)
        if found is None:
            return None
        peaks[block] = found

    steps = peaks.shape[1]
    widths = [n for n in range(steps, 0, -1) if steps % n == 0 or n.bit_count() == 1]
    grids = ((width, _single_magnitudes(peaks, width)) for width in widths)  # the widest groups first
    width, grid = next((width, grid) for width, grid in grids if grid is not None)
    if (shared := _single_magnitudes(grid.T, rows)) is not None:  # all rows have the same scales
        grid = shared.T
    scales = Scales(np.ascontiguousarray(grid).view(values.dtype), min(width * GROUP_STEP, cols))
    finite_weights(scales.factors())

    def trits(block: slice) -> np.ndarray:
        return (bits[block] & ~sign != 0).view(np.int8) - 2 * (bits[block] > sign).view(np.int8)

    return _packed((rows, cols), Precision.T1_58, trits, scales)


@_quietly
def relative_error(original: Tensor, rounded: Tensor) -> float:
    """The root mean square of the difference, over that of the original."""
    error = total = 0.0
    for block in row_blocks(*original.shape):
        values = original.floats(block).astype(np.float64)  # the square of an f32 may not be one
        error += np.square(values - rounded.floats(block)).sum()
        total += np.square(values).sum()
    return float(np.sqrt(error / total)) if total else 0.0


def _packed(
    shape: tuple[int, int], precision: Precision, codes: Callable[[slice], np.ndarray], scales: Scales
) -> Tensor:
    data = np.empty((shape[0], row_bytes(precision, shape[1])), np.uint8)
    for block in row_blocks(*shape):
        data[block] = PACKED[precision].pack(codes(block))
    return Tensor(precision, shape, data, scales)


def _single_magnitudes(magnitudes: np.ndarray, group: int) -> np.ndarray | None:
    """Each group's one non-zero magnitude, or None if a group has two."""
    groups = in_groups(magnitudes, group)
    peaks = groups.max(axis=2)
    return peaks if ((groups == peaks[..., None]) | (groups == 0)).all() else None


def _nearest_codes(values: np.ndarray, scales: np.ndarray, lowest: int, highest: int) -> np.ndarray:
    codes = values / np.where(scales == 0, 1, scales)
    return np.clip(np.rint(codes, out=codes), lowest, highest, out=codes)


def _i8_scales(groups: np.ndarray) -> np.ndarray:
    return np.abs(groups).max(axis=2) / Precision.I8.code_range[1]


def _fitted_scales(groups: np.ndarray, precision: Precision) -> np.ndarray:
    """Puts each group's extreme near the lowest code, tries some clipping, and fits the scale by least squares."""
    lowest, highest = precision.code_range
    extreme = np.take_along_axis(groups, np.abs(groups).argmax(axis=2, keepdims=True), axis=2)[..., 0]
    best = np.zeros_like(extreme)
    best_gain = np.zeros_like(extreme)
    for beyond in (-0.6, 0, 0.6, 1.4):
        codes = _nearest_codes(groups, extreme[..., None] / (lowest - beyond), lowest, highest)
        overlap = np.einsum("rgk,rgk->rg", codes, groups)
        scale = overlap / np.maximum(np.einsum("rgk,rgk->rg", codes, codes), 1)
        gain = scale * overlap  # the fall in squared error
        best = np.where(gain > best_gain, scale, best)
        best_gain = np.maximum(gain, best_gain)
    return best
