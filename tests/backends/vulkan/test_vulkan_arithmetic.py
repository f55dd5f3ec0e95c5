"""Roundings that must equal the host's, on a device that takes more of Vulkan's liberties than lavapipe does."""

import re
import subprocess
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from support import ROOT, need_program
from ternkit._plugins.backends import open_backend
from ternkit._program import ops
from ternkit._program.builder import Builder
from ternkit._program.program import Step
from ternkit._tensors.precision import Precision
from ternkit._tensors.tensor import Scales, Tensor

# Each instruction, and what stands in for it: quotients are too large, f16 has no denormals, and nothing is a NaN.
FLUSHED = r"""\1_least = OpCompositeConstruct %v2float %least %least
\1_size = OpExtInst %v2float %1 FAbs VALUE
\1_kept = OpExtInst %v2float %1 Step \1_least \1_size
RESULT = OpFMul %v2float VALUE \1_kept
"""
LIBERTIES = {
    r"(%\w+) = OpFDiv %float (.*)": r"\1_q = OpFDiv %float \2\n\1 = OpFMul %float \1_q %above_one",
    r"(%\w+) = OpExtInst %v2float %1 UnpackHalf2x16 (.*)": r"\1_x = OpExtInst %v2float %1 UnpackHalf2x16 \2\n"
    + FLUSHED.replace("VALUE", r"\1_x").replace("RESULT", r"\1"),
    r"(%\w+) = OpExtInst %uint %1 PackHalf2x16 (.*)": FLUSHED.replace("VALUE", r"\2").replace("RESULT", r"\1_x")
    + r"\1 = OpExtInst %uint %1 PackHalf2x16 \1_x",
    r"OpIsNan %bool .*": "OpFOrdLessThan %bool %above_one %least",
    r"%float = OpTypeFloat 32": r"\g<0>\n%least = OpConstant %float 0x1p-14\n%above_one = OpConstant %float 1.0000001",
}


def assembly(code):
    return subprocess.run(["spirv-dis", "-"], input=code, capture_output=True, check=True).stdout.decode()


@cache
def sloppy_shader(name):
    from ternkit_vulkan._shaders import shader

    text = assembly(shader(name).code)
    for instruction, liberty in LIBERTIES.items():
        text = re.sub(instruction, liberty, text)
    command = ["spirv-as", "--target-env", "vulkan1.1", "-o", "-", "-"]
    code = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    return replace(shader(name), code=code)


@pytest.fixture
def sloppy(vulkan, monkeypatch):
    need_program("spirv-as")
    backend = open_backend("vulkan")
    monkeypatch.setattr("ternkit_vulkan._plan.shader", sloppy_shader)
    return backend


def rounded(backend, x, precision):
    b = Builder({})
    return backend.compile(b.finish(b.rounded(b.input(x.shape[1]), precision))).run(Step.of_rows(x), None)


def test_int8_inputs_equal_the_cpus(sloppy):
    random = np.random.default_rng(0)
    x = random.standard_normal((500, 50)) * 10 ** random.uniform(-8, 30, (500, 1))
    assert np.array_equal(rounded(sloppy, x, Precision.I8), rounded(open_backend("cpu"), x, Precision.I8))


def test_every_f16_and_every_tie_between_two(sloppy):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + halves[1:]) / 2
    x = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9), [1e-30, 7e4, np.inf, np.nan]])
    x = np.stack([x, -x])
    expected = x.clip(-65504, 65504).astype(np.float16)
    assert np.array_equal(rounded(sloppy, x, Precision.F16), expected, equal_nan=True)


@pytest.mark.parametrize(("precision", "lowest", "highest"), [(Precision.I4, -8, 7), (Precision.I8, -127, 127)])
def test_latents_half_way_between_two_codes(precision, lowest, highest, sloppy):
    steps = np.append(np.arange(-260, 260) / 2, [1e-20, 1e20])
    scales = np.float32([[0.75], [-3], [7 / 512], [0]])
    latents = (steps * np.where(scales, scales, 1)).astype(np.float32)
    b = Builder({"w": Tensor(Precision.F32, latents.shape, latents, Scales(scales, len(steps)), rounds_to=precision)})
    rows = np.arange(len(scales), dtype=np.int32)
    actual = sloppy.compile(b.finish(b.emit(ops.Gather, len(steps), "w"))).run(Step(rows, rows, rows, rows), None)
    assert np.array_equal(actual, np.rint(steps).clip(lowest, highest) * scales)


def updated(backend, weight, gradient, moments):
    """`weight` after one step of Adam at a rate of 1."""
    arrays = {"w": weight, "g": gradient, "m": moments[0], "v": moments[1], "s": np.float32([1, 1, 1, 1, 0, 0])}
    b = Builder({name: Tensor.from_floats(array.copy()) for name, array in arrays.items()})
    out = b.emit(ops.StochasticUpdate, 0, "w", "g", ("m", "v"), "s", "adamw", 1, 0, (0.9, 0.99), 1e-12, 1)
    backend.compile(b.finish(out)).run(Step.of_sequence(np.zeros(1), 0, 1), None)
    backend.fetch(b.weights.values())
    return b.weights["w"].floats()


def test_a_tiny_f16_moment_is_not_taken_for_zero(sloppy):
    """The step would be the first moment over epsilon."""
    zeros = np.zeros(6, np.float32)
    moments = (np.full(6, 1e-3, np.float16), np.full(6, 2e-6, np.float16))
    expected = updated(open_backend("reference"), zeros, zeros, moments)
    assert np.allclose(updated(sloppy, zeros, zeros, moments), expected, rtol=1e-4) and expected.all()


def test_a_nan_of_all_ones_stays_one_in_bf16(vulkan):
    """That is the NaN which NVIDIA's arithmetic makes."""
    gradient = np.full(6, 0x7FFFFFFF, np.uint32).view(np.float32)
    zeros = np.zeros(6, np.float32)
    assert np.isnan(updated(open_backend("vulkan"), zeros.astype(Precision.BF16.dtype), gradient, (zeros, zeros))).all()


def test_no_driver_may_regroup_the_sums_of_a_product():
    need_program("spirv-dis")
    folder = ROOT / "backends" / "ternkit_vulkan" / "spirv"
    paths = [*folder.glob("gem*.spv"), folder / "matrix_int8.spv", folder / "attention.spv"]
    assert len(paths) == 9
    for path in paths:
        text = assembly(path.read_bytes())
        sums = set(re.findall(r"(%\w+) = OpExtInst %\w+ %1 Fma ", text))
        assert sums and sums <= set(re.findall(r"OpDecorate (%\w+) NoContraction", text)), path.name
