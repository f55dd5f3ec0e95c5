"""What the cases share."""

from collections.abc import Callable

import numpy as np

from ternkit._program import Backend, Program, ReferenceBackend, Step, compile_on
from ternkit._weights import relative_difference

Opener = Callable[[int], Backend]  # the backend under test, from a thread count
Case = Callable[[Opener], None]


def expect_close(actual: np.ndarray, expected: np.ndarray, tolerance: float, what: str) -> None:
    if actual.shape != expected.shape or actual.dtype != np.float32:
        raise AssertionError(f"{what}: {actual.dtype} {actual.shape} instead of float32 {expected.shape}")
    error = relative_difference(actual, expected)
    if not error <= tolerance:  # NaN fails too
        raise AssertionError(f"{what}: relative error {error:.3g}, above {tolerance}")


def expect_reference(backend: Backend, program: Program, step: Step, tolerance: float, what: str) -> np.ndarray:
    actual = compile_on(backend, program).run(step, None)
    expect_close(actual, ReferenceBackend().compile(program).run(step, None), tolerance, what)
    return actual
