"""Convolution and pooling, and their gradients."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ternkit._conformance.compare import Case, Opener, expect_close
from ternkit._program import Backend, Builder, ReferenceBackend, Step, compile_on, ops
from ternkit._tensors import Precision, Tensor
from ternkit._weights import random_matrix

_IMAGES = 11
_OUTPUTS = 19
_CONVOLUTIONS = (
    ops.Window((7, 9, 3), (3, 2), (2, 3), (2, 1)),  # strides that leave columns out
    ops.Window((12, 13, 18), (3, 3), (1, 1), (1, 1)),  # more patches than the CPU unfolds at a time
)
_POOLS = (ops.Window((7, 9, 5), (2, 2), (2, 2)), ops.Window((12, 13, 18), (3, 2), (1, 3)))


def _conv_results(precision: Precision, w: ops.Window, backend: Backend) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    shape = (_OUTPUTS, w.patch)
    bias = Tensor.from_floats(random.standard_normal(_OUTPUTS, np.float32))
    gradient = Tensor.from_floats(random.standard_normal(shape, np.float32))
    b = Builder({"weight": random_matrix(random, shape, precision, 32), "bias": bias, "gradient": gradient})
    x = b.input(math.prod(w.image))
    dy = b.input(math.prod(w.positions) * _OUTPUTS)
    step = Step.of_rows(*(random.standard_normal((_IMAGES, buffer.width)) for buffer in (x, dy)))
    y = compile_on(backend, b.finish(b.emit(ops.Conv, dy.width, x, "weight", "bias", w))).run(step, None)
    b.ops.clear()
    b.emit(ops.ConvGradient, 0, dy, x, "gradient", w)
    dx = compile_on(backend, b.finish(b.emit(ops.ConvTransposed, x.width, dy, "weight", w))).run(step, None)
    backend.fetch([gradient])
    return [y, dx, gradient.data]


def _pool_results(largest: bool, w: ops.Window, backend: Backend) -> list[np.ndarray]:
    """A pool's result and gradient, on few distinct values so that windows have ties."""
    random = np.random.default_rng(0)
    b = Builder({})
    x = b.input(math.prod(w.image))
    dy = b.input(math.prod(w.positions) * w.image[2])
    step = Step.of_rows(random.integers(-3, 2, (_IMAGES, x.width)), random.standard_normal((_IMAGES, dy.width)))
    results = b.emit(ops.Pool, dy.width, x, w, largest), b.emit(ops.PoolGradient, x.width, x, dy, w, largest)
    return [compile_on(backend, b.finish(result)).run(step, None) for result in results]


def _compare(results: Callable[..., list[np.ndarray]], windows: Sequence[ops.Window], opener: Opener) -> None:
    backends = opener(3), ReferenceBackend(), opener(1)
    for window in windows:
        runs = [results(window, backend) for backend in backends]
        for number, (actual, expected, serial) in enumerate(zip(*runs, strict=True)):
            expect_close(actual, expected, 5e-6, f"result {number} of {window}")
            expect_close(serial, actual, 0, f"result {number} of {window} on one thread")


CASES: dict[str, Case] = {
    "conv-f32": partial(_compare, partial(_conv_results, Precision.F32), _CONVOLUTIONS),
    "conv-t1_58": partial(_compare, partial(_conv_results, Precision.T1_58), _CONVOLUTIONS),
    "pool-max": partial(_compare, partial(_pool_results, True), _POOLS),
    "pool-mean": partial(_compare, partial(_pool_results, False), _POOLS),
}
