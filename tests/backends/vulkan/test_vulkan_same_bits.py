"""Fusing, kernels and tile sizes change how a step runs, and none of them may change a bit of its result."""

import numpy as np
import pytest

from support import VULKAN, error, vulkan_kernel
from ternkit._conformance.models import random_source
from ternkit._plugins.backends import open_backend
from ternkit._runtime.runtime import Runtime
from ternkit._weights import random_matrix
from ternkit.plugin import Builder, CacheShape, Precision, Step, ops

pytestmark = [pytest.mark.usefixtures("vulkan"), pytest.mark.slow]


def backend_with(kernel, **sizes):
    from ternkit_vulkan._backend import VulkanBackend
    from ternkit_vulkan._gpus import gpus
    from ternkit_vulkan._kernels import Tiles

    vulkan_kernel(kernel)
    return VulkanBackend(next(gpu for gpu in gpus() if gpu.name == VULKAN["device"]), kernel, 1, Tiles(**sizes))


@pytest.mark.parametrize("name", ["bitnet", "gemma-scaled", "gpt-learned", "hybrid"])
def test_fusing(name, monkeypatch):
    source = random_source(name)

    def logits():
        runtime = Runtime(source, open_backend("vulkan"))
        cache = runtime.new_cache(41)
        steps = [Step.of_sequence(np.arange(count) + 5, at, 1) for at, count in ((0, 37), (37, 3), (40, 1))]
        dispatches = sum(
            cost.dispatches for cost in runtime.profile(Step.of_sequence(np.ones(1), 0, 1), runtime.new_cache(41))
        )
        return dispatches, np.concatenate([runtime.step(step, cache) for step in steps])

    few, fused = logits()
    monkeypatch.setattr("ternkit_vulkan._fusion.Fuser._only_for_this", lambda *arguments: None)
    monkeypatch.setattr("ternkit_vulkan._fusion.Fuser._norm_of_one_token", lambda *arguments: None)
    monkeypatch.setattr("ternkit_vulkan._products.own_rounding", lambda *arguments: None)
    many, apart = logits()
    assert np.array_equal(fused, apart) and many > few + 10


def product(backend, precision, group, block, x):
    b = Builder({"weight": random_matrix(np.random.default_rng(0), (139, x.shape[1]), precision, group)})
    program = b.finish(b.emit(ops.MatMul, 139, b.input(x.shape[1]), "weight", None, block))
    return backend.compile(program).run(Step.of_rows(x), None)


@pytest.mark.parametrize(
    ("kernel", "sizes", "tokens"),
    [
        ("matrix", {}, 131),
        ("matrix", {"matrix": "128x64"}, 131),
        ("matrix", {"matrix": "128x128"}, 131),
        ("plain", {"gemm": "64x128"}, 131),
        ("int8-dot", {"gemm": "32x32"}, 131),
        ("plain", {"gemv_rows": 4, "gemv_groups": 1}, 7),
        ("plain", {"gemv_rows": 4}, 1),
    ],
)
@pytest.mark.parametrize("form", [(Precision.T1_58, 0, 2500), (Precision.I4, 32, 32)], ids=["rows", "groups"])
def test_the_products_kernels_and_tiles(kernel, sizes, tokens, form):
    x = np.random.default_rng(1).standard_normal((tokens, 2500))
    assert np.array_equal(product(backend_with(kernel, **sizes), *form, x), product(backend_with("plain"), *form, x))


@pytest.mark.parametrize("cols", [300, 71])
def test_f16_matrices_round_the_inputs_of_many_tokens_and_nothing_else(cols):
    x = np.random.default_rng(1).standard_normal((70, cols))
    halves = x.astype(np.float16)
    fast, usual = (backend_with(kernel) for kernel in ("matrix-f16", "matrix"))
    form = (Precision.F16, 0, 0)
    assert error(product(fast, *form, halves), product(open_backend("reference"), *form, halves)) < 1e-6
    assert 1e-5 < error(product(fast, *form, x), product(usual, *form, x)) < 2**-10
    assert np.array_equal(product(fast, *form, x[:16]), product(usual, *form, x[:16]))


@pytest.mark.parametrize("window", [None, 540])
def test_attention_in_steps_of_any_size(window):
    """On more tiles than there are splits, with two sequences that change places within a group of tokens."""
    b = Builder({})
    q, k, v = map(b.input, (40, 8, 8))
    y = (
        b.emit(ops.WindowAttention, 40, q, k, v, 0, 8, None, window)
        if window
        else b.emit(ops.Attention, 40, q, k, v, 0, 8)
    )
    random = np.random.default_rng(0)
    slots = np.int32(random.random(760) < 0.1)
    positions = np.where(slots, np.cumsum(slots), np.cumsum(1 - slots)).astype(np.int32) - 1
    inputs = tuple(random.standard_normal((760, x.width), np.float32) for x in b.inputs)
    step = Step(slots, slots, positions, np.arange(760, dtype=np.int32), inputs)
    shape = CacheShape(1, 1, 8, 2, 760, Precision.F32, window_layers=1, window=540, ring=688)

    def results(backend, size):
        executable = backend.compile(b.finish(y))
        cache = backend.allocate_cache(shape)
        return np.concatenate([executable.run(step.part(at, at + size), cache) for at in range(0, 760, size)])

    expected = results(backend_with("plain"), 1)
    assert error(expected, results(open_backend("reference"), 130)) < 1e-5
    for tokens, size in [(4, 7), (4, 50), (4, 130), (8, 130), (1, 130)]:
        assert np.array_equal(results(backend_with("plain", attention_tokens=tokens), size), expected), (tokens, size)
