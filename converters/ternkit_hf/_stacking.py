"""Parts of a matrix: taking some of a tensor's rows, and putting tensors one below another."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ternkit.plugin import Precision, Scales, Tensor


def rows_of(tensor: Tensor, rows: np.ndarray) -> Tensor:
    """Some rows of a tensor whose scales, if it has any, are by row."""
    scales = tensor.scales and replace(tensor.scales, values=tensor.scales.values[rows])
    return Tensor(tensor.precision, (len(rows), tensor.shape[1]), tensor.data[rows], scales)


def concatenated(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Float arrays end to end: in their own type if they agree, and else in f32."""
    if len(arrays) == 1:
        return arrays[0]
    agree = len({array.dtype for array in arrays}) == 1
    return np.concatenate(arrays if agree else [array.astype(np.float32) for array in arrays])


def stacked(parts: Sequence[Tensor]) -> Tensor:
    """Tensors of one width, one below another. If all are ternary, so is the result, on a grid that suits each."""
    if len(parts) == 1:
        return parts[0]
    scales = [part.scales for part in parts if part.scales]
    if len(scales) < len(parts):
        return Tensor.from_floats(concatenated([part.floats() if part.scales else part.data for part in parts]))
    cols = parts[0].shape[1]
    group = math.gcd(*(own.group for own in scales if own.group < cols)) or cols
    grids = [
        own.values.take(np.arange(0, cols, group) // own.group, axis=1) for own in scales
    ]  # each (rows or 1, groups)
    if all(len(grid) == 1 and np.array_equal(grid, grids[0]) for grid in grids):
        values = grids[0]
    else:
        by_row = [grid.repeat(part.shape[0] // len(grid), axis=0) for grid, part in zip(grids, parts, strict=True)]
        values = concatenated(by_row)
    data = np.concatenate([part.data for part in parts])
    return Tensor(Precision.T1_58, (len(data), cols), data, Scales(values, group))
