"""Random weights, for benchmarks and the conformance suite."""

from collections.abc import Iterable

import numpy as np

from ternkit._networks import Parameter
from ternkit._tensors import Precision, Scales, Tensor


def random_matrix(
    random: np.random.Generator, shape: tuple[int, int], precision: Precision, group: int | None = None
) -> Tensor:
    """A random weight that keeps inputs of size 1 at about that size. Scales are per row, or per `group`."""
    rows, cols = shape
    if precision.is_float:
        return Tensor.from_floats((random.standard_normal(shape, np.float32) / cols**0.5).astype(precision.dtype))
    lowest, highest = precision.code_range
    group = min(group or cols, cols)
    scales = random.uniform(0.8, 2.4, (rows, -(-cols // group))) / (highest * cols**0.5)
    codes = random.integers(lowest, highest + 1, shape, np.int8)
    dtype = np.float32 if group == cols else Precision.BF16.dtype
    return Tensor.from_codes(precision, codes, Scales(scales.astype(dtype), group))


def random_weights(
    random: np.random.Generator, parameters: Iterable[Parameter], precision: Precision, group: int | None = None
) -> dict[str, Tensor]:
    """A random tensor for each parameter. Linear layers get `precision`, and all else f32."""

    def make(parameter: Parameter) -> Tensor:
        if parameter.is_matrix or parameter.role == "dense":
            wanted = precision if parameter.role == "linear" else Precision.F32
            return random_matrix(random, parameter.shape, wanted, group)
        centre = 1 if parameter.role in ("gain", "variance") else 0
        return Tensor.from_floats(random.uniform(centre - 0.3, centre + 0.3, parameter.shape).astype(np.float32))

    return {parameter.name: make(parameter) for parameter in parameters}


def relative_difference(actual: np.ndarray, expected: np.ndarray) -> float:
    """The norm of the difference over that of `expected`; NaN if either holds one."""
    exact = expected.astype(np.float64)
    return float(np.linalg.norm(actual - exact)) / max(float(np.linalg.norm(exact)), 1e-30)
