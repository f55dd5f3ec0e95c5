"""Vulkan's products on shapes that hide nothing. Small square ones let swapped axes and a lost offset pass."""

import numpy as np
import pytest

from support import error
from ternkit._plugins.backends import open_backend
from ternkit._program import ops
from ternkit._program.builder import Builder
from ternkit._program.program import Step
from ternkit._tensors.precision import Precision
from ternkit._tensors.tensor import Scales, Tensor
from ternkit._weights.synthetic import random_matrix

pytestmark = pytest.mark.usefixtures("vulkan")


def product(backend, weight, block, kind=ops.MatMul):
    """Behind another product, so that neither the weights nor the buffers start at offset 0."""
    rows, cols = weight.shape
    b = Builder({"weight": weight, "first": random_matrix(np.random.default_rng(9), (3, 5), Precision.F32)})
    b.emit(ops.MatMul, 3, b.input(5), "first")
    if kind is ops.MatMul:
        y = b.emit(kind, rows, b.input(cols), "weight", None, block)
    else:
        y = b.emit(kind, cols, b.input(rows), "weight")
    executable = open_backend(backend).compile(b.finish(y))
    return lambda x: executable.run(Step.of_rows(np.ones((len(x), 5)), x), None)


def check_sums(rows, cols, counts, backend="vulkan"):
    """Inputs whose peak is 127 and a scale of 1 make the result the integer sum itself."""
    random = np.random.default_rng(rows + cols)
    codes = random.integers(-1, 2, (rows, cols), np.int8)
    x = random.integers(-127, 128, (max(counts), cols))
    x[:, -1] = 127
    weight = Tensor.from_codes(Precision.T1_58, codes, Scales(np.ones((1, 1), np.float32), cols))
    ours = product(backend, weight, cols)
    on_floats = product(backend, weight, 0)
    cpu = product("cpu", weight, cols)
    expected = cpu(x)
    assert np.array_equal(expected, x @ codes.T)
    for count in counts:
        assert np.array_equal(ours(x[:count]), expected[:count]), count
        assert np.array_equal(on_floats(x[:count]), expected[:count]), count


@pytest.mark.parametrize("backend", ["vulkan", "vulkan:plain"])
@pytest.mark.parametrize("cols", [1, 576, 5460])
def test_sums_equal_the_cpus(cols, backend):
    check_sums(67, cols, range(1, 18), backend)


@pytest.mark.parametrize(("rows", "tokens"), [(333, 70), (70, 333)])
def test_more_rows_than_tokens_and_the_reverse(rows, tokens):
    check_sums(rows, 130, [tokens])


def test_a_whole_vocabulary():
    check_sums(128256, 20, [1, 17])


@pytest.mark.parametrize("precision", list(Precision))
def test_a_tensor_past_the_binding_limit(precision, vulkan):
    vulkan({"binding_bytes": 1 << 16})
    random = np.random.default_rng(0)
    rows, cols = (701, 576)
    weight = random_matrix(random, (rows, cols), precision, 32)
    assert weight.data.nbytes > 1 << 16
    for block, kind, width in [(0 if precision.is_float else 32, ops.MatMul, cols), (0, ops.MatMulTransposed, rows)]:
        ours, reference = (product(backend, weight, block, kind) for backend in ("vulkan", "reference"))
        for count in (1, 16):
            x = random.standard_normal((count, width))
            assert error(ours(x), reference(x)) < 2e-5


def test_waves_far_into_a_context():
    """Vulkan promises its own sine only up to pi."""
    from ternkit._networks.positions import sinusoids

    b = Builder({})
    positions = np.array([0, 1, 355, 131071, (1 << 24) - 1], np.int32)
    program = b.finish(sinusoids(b, 128))
    step = Step(positions * 0, positions * 0, positions, positions[:0])
    ours, exact = (open_backend(name).compile(program).run(step, None) for name in ("vulkan", "reference"))
    assert np.abs(ours - exact).max() < 3e-7


@pytest.mark.parametrize(("precision", "block"), [(Precision.F16, 0), (Precision.T1_58, 32), (Precision.T1_58, 72)])
def test_experts_that_straddle_the_parts_of_a_weight(precision, block, vulkan):
    """The counts of tokens take each way in turn: pick by pick, in batches for the GEMV, and in those for the GEMM."""
    random = np.random.default_rng(0)
    experts, rows, cols = (7, 70, 72)
    b = Builder({"weight": random_matrix(random, (experts * rows, cols), precision)})
    routes = b.emit(ops.Route, 4, b.input(experts), True)
    program = b.finish(b.emit(ops.ExpertMatMul, 2 * rows, b.input(2 * cols), routes, "weight", experts, block))
    logits = random.standard_normal((79, experts)) + np.array([0, 0, -9, 9, 0, 0, 0])  # none choose 2, and all 3
    step = Step.of_rows(logits, random.standard_normal((79, 2 * cols)))
    whole = open_backend("vulkan").compile(program).run(step, None)
    assert error(whole, open_backend("reference").compile(program).run(step, None)) < 5e-6
    vulkan({"binding_bytes": 4 * cols * 163})
    split = open_backend("vulkan").compile(program)
    for count in (1, 13, 79):
        assert np.array_equal(split.run(step.part(0, count), None), whole[:count]), count


def test_logits_that_are_not_finite_still_choose_experts_that_exist():
    b = Builder({})
    program = b.finish(b.emit(ops.Route, 10, b.input(5), False))
    all_ones = np.full(5, -1, np.int32).view(np.float32)
    logits = np.float32([[np.nan] * 5, all_ones, [-np.inf] * 5, [np.inf, np.nan, 0, -np.inf, np.inf]])
    numbers = open_backend("vulkan").compile(program).run(Step.of_rows(logits), None)[:, :5]
    assert (np.sort(numbers) == np.arange(5)).all()
