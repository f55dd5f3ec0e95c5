"""The C library on random shapes, under sanitizers, and at the stated limits."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

import random_programs
import ternkit
from support import ROOT, need_program
from ternkit._base.mapping import MappedFile
from ternkit._model import Model
from ternkit._networks.architecture import MAX_COUNT, MAX_WIDTH, parameters_of
from ternkit._networks.decoder import DecoderSpec
from ternkit._networks.mlp import MlpSpec
from ternkit._plugins.backends import open_backend
from ternkit._program import ops
from ternkit._program.backend import CacheShape
from ternkit._program.builder import Builder
from ternkit._program.program import Step
from ternkit._runtime.runtime import Runtime, unit_length
from ternkit._tensors.precision import Precision, Profile
from ternkit._tensors.tensor import Scales, Tensor
from ternkit._weights.source import Source
from ternkit._weights.synthetic import random_weights
from ternkit_cpu._backend import CpuBackend
from ternkit_cpu._native import tiers

TIERS = [f"cpu:{tier}" for tier in tiers()]
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def test_random_programs_of_every_op_agree_with_the_reference(monkeypatch):
    used = set()
    compile_ = CpuBackend.compile

    def noting(backend, program):
        used.update(map(type, program.ops))
        return compile_(backend, program)

    monkeypatch.setattr(CpuBackend, "compile", noting)
    rounds = len(random_programs.TRIALS)
    for seed in range(10 * rounds):
        random_programs.check(seed, TIERS[seed // rounds % len(TIERS)])
    assert used == CpuBackend.ops


@linux
@pytest.mark.parametrize(
    "arguments",
    [
        "address --portable-only --count 120",
        pytest.param("address", marks=pytest.mark.exhaustive),
        pytest.param("thread", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.slow
def test_sanitizers_report_nothing(arguments, tmp_path):
    need_program("cmake")
    need_program("gcc")
    command = [sys.executable, ROOT / "tests/helpers/sanitizing.py", *arguments.split(), "--folder", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-6000:]
    assert done.stdout.count("no report") == (1 if "--portable-only" in arguments else len(TIERS))


@pytest.mark.parametrize(
    ("precision", "rows", "codes"),
    [(Precision.T1_58, 192, (-1, 1)), (Precision.I4, 2, (-8, 7)), (Precision.I8, 2, (-128, 127))],
)
def test_the_largest_sums_of_the_widest_layer_are_exact(precision, rows, codes):
    """So many ternary rows and tokens go by lookup. A file may hold -128, though no quantiser makes it."""
    pair = np.repeat(np.array(codes, np.int8)[:, None], MAX_WIDTH, 1)
    pair = Tensor.from_codes(precision, pair, Scales(np.ones((1, 1), np.float32), MAX_WIDTH))
    b = Builder({"weight": replace(pair, shape=(rows, MAX_WIDTH), data=np.tile(pair.data, (rows // 2, 1)))})
    program = b.finish(b.emit(ops.MatMul, rows, b.input(MAX_WIDTH), "weight", None, MAX_WIDTH))
    x = np.resize([127, -127], 65)
    step = Step.of_rows(np.broadcast_to(x[:, None], (len(x), MAX_WIDTH)))
    for tier in TIERS:
        result = open_backend(tier, 2).compile(program).run(step, None)
        assert np.array_equal(result, np.outer(x, np.resize(codes, rows)) * MAX_WIDTH), tier


@linux
@pytest.mark.parametrize("by_reading", [False, True])
def test_the_last_row_of_the_largest_vocabulary(by_reading, tmp_path):
    """It lies past 2^32 values, in a file that is nearly all hole."""
    width = 272
    last = MAX_COUNT - 1
    data = np.memmap(tmp_path / "table", np.float32, "w+", shape=(MAX_COUNT, width))
    data[last] = row = np.arange(width)
    table = replace(Tensor.from_floats(data), file=MappedFile(tmp_path / "table") if by_reading else None)
    b = Builder({"table": table})
    x = b.emit(ops.Gather, width, "table")
    b.emit(ops.GatherGradient, 0, x, "table", False)
    result = open_backend("cpu", 2).compile(b.finish(x)).run(Step.of_sequence(np.array([last]), 0, 1), None)
    assert np.array_equal(result[0], row) and np.array_equal(data[last], 2 * row)
    (tmp_path / "table").unlink()


def attend(shape, position, *values):
    """Each value in a step of its own, with a key that draws all attention."""
    backend = open_backend("cpu", 2)
    b = Builder({})
    q, k, v = (b.input(shape.head_dim) for _ in range(3))
    executable = backend.compile(b.finish(b.emit(ops.Attention, q.width, q, k, v, shape.layers - 1, shape.head_dim)))
    cache = backend.allocate_cache(shape)
    ones = np.ones((1, shape.head_dim))
    for at, value in enumerate(values, position):
        step = replace(Step.of_rows(30 * ones, ones, value * ones), positions=np.array([at], np.int32))
        result = executable.run(step, cache)
    return result


def test_the_last_position_of_the_longest_context():
    result = attend(CacheShape(1, 1, 4, 1, MAX_COUNT, Precision.I8), MAX_COUNT - 1, 3)
    assert np.allclose(result, 3)


@linux
def test_a_cache_of_more_than_2_to_the_32_values():
    assert np.allclose(attend(CacheShape(17, 1, 16, 1, MAX_COUNT, Precision.I8), 0, 3, 5), 4)


def runtime_of(spec):
    weights = random_weights(np.random.default_rng(0), parameters_of(spec), Precision.T1_58)
    return Runtime(Source(spec, weights, Profile(Precision.T1_58), converted=True), open_backend("cpu", 1))


def decoder(layers, context):
    return runtime_of(DecoderSpec(50, context, 16, 32, layers, 2, 1, 8))


def buffer_bytes(runtime):
    return sum(map(len, runtime._exact._room.arrays))


def test_a_decoders_layers_share_their_buffers():
    few = decoder(4, 8)
    many = decoder(40, 8)
    for runtime in (few, many):
        Model(runtime).logits([1] * 8)
    assert buffer_bytes(many) == buffer_bytes(few) > 0


def test_layers_of_different_widths_share_their_buffers():
    runtime = runtime_of(MlpSpec(tuple(range(60, 100))))
    runtime.predict(np.ones((1, 60)))
    assert 0 < buffer_bytes(runtime) <= 4 * 4 * 100


@linux
def test_a_huge_context_costs_nothing_until_it_is_used():
    before = psutil.Process().memory_info()
    runtime = decoder(4, MAX_COUNT)
    expected = Model(runtime).logits([1, 2, 3])
    assert psutil.Process().memory_info().vms - before.vms < 100e6
    cache = runtime.new_cache(MAX_COUNT)
    assert np.array_equal(next(runtime.extend(cache, np.array([1, 2, 3]), 3)), expected)
    assert psutil.Process().memory_info().rss - before.rss < 20e6
    if Path("/sys/kernel/mm/transparent_hugepage").exists():  # where they are always on, each head would take 2 MB
        areas = re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text())
        start = cache.memory._whole._values.ctypes.data
        assert " nh" in next(flags for low, high, flags in areas if int(low, 16) <= start < int(high, 16))


def test_a_cache_beyond_all_memory_is_refused():
    with pytest.raises(ternkit.TernkitError, match="MB for the KV cache; ask for fewer tokens"):
        open_backend("cpu", 1).allocate_cache(CacheShape(1024, 1024, 128, 1024, MAX_COUNT, Precision.F32))


def test_states_too_large_to_square_get_unit_length_and_broken_ones_are_refused():
    assert np.allclose(unit_length(np.array([[3e30, 4e30], [0, 0]], np.float32)), [[0.6, 0.8], [0, 0]])
    with pytest.raises(ternkit.TernkitError, match="NaN or infinity"):
        unit_length(np.array([[np.nan, 1]], np.float32))
