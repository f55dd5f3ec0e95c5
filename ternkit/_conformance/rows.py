"""The ops that treat each row alone."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import get_args

import numpy as np

from ternkit._conformance.compare import Case, Opener, expect_reference
from ternkit._networks.layers import BatchNorm, HeadNorm, Norm
from ternkit._networks.positions import sinusoids
from ternkit._program import Buffer, Builder, Step, ops
from ternkit._tensors import Precision
from ternkit._weights import random_matrix, random_weights

Emitter = Callable[[Builder, Buffer, Buffer], Buffer]
_TOKENS = 19


def _head_size(width: int) -> int:
    return 206 if width == 1030 else width


def _head_norm(width: int) -> HeadNorm:
    return HeadNorm("heads", _head_size(width), 1e-5)


def _rowwise(emit: Emitter, opener: Opener) -> None:
    backend = opener(3)
    random = np.random.default_rng(0)
    for width in (2, 46, 1030):
        weights = random_weights(random, BatchNorm("norm", width, 1e-5).parameters(), Precision.F32)
        weights |= random_weights(random, _head_norm(width).parameters(), Precision.F32)
        b = Builder(weights | {f"table.{p}": random_matrix(random, (_TOKENS, width), p, 32) for p in Precision})
        program = b.finish(emit(b, b.input(width), b.input(width)))
        for size in (1e-3, 1, 1000):  # relu² of 1000 overflows f16
            step = Step.of_rows(*random.standard_normal((2, _TOKENS, width)) * size)
            step = replace(step, ids=random.permutation(step.positions), rows=step.rows[2::5].copy())
            expect_reference(backend, program, step, 5e-6, f"width {width}, size {size}")


def _gather(precision: Precision, b: Builder, x: Buffer, y: Buffer) -> Buffer:
    return b.emit(ops.Gather, x.width, f"table.{precision}")


def _activate(function: ops.Function, gated: bool, b: Builder, x: Buffer, y: Buffer) -> Buffer:
    return b.emit(ops.Activate, x.width, x, y if gated else None, function)


def _elementwise(function: ops.ElementwiseFunction, b: Builder, x: Buffer, y: Buffer) -> Buffer:
    return b.emit(ops.Elementwise, x.width, x, function, 0.3)


def _elementwise_gradient(function: ops.ElementwiseFunction, b: Builder, x: Buffer, y: Buffer) -> Buffer:
    return b.emit(ops.Add, x.width, y, b.emit(ops.ElementwiseGradient, x.width, x, y, function, 0.3))


def _partial_rope(b: Builder, x: Buffer, y: Buffer) -> Buffer:
    size = _head_size(x.width)
    return b.emit(ops.PartialRope, x.width, x, sinusoids(b, max(2, size // 6 * 2)), size)


def _hadamard(inverse: bool, opener: Opener) -> None:
    backend = opener(3)
    random = np.random.default_rng(0)
    for block, width in [(1, 3), (2, 6), (8, 24), (16, 16), (32, 96), (128, 128), (512, 1536), (4096, 4096)]:
        b = Builder({})
        signs = random.choice(np.array([-1, 1], np.float32), width)
        program = b.finish(b.emit(ops.Hadamard, width, b.input(width), signs, block, inverse))
        step = Step.of_rows(random.standard_normal((_TOKENS, width)))
        expect_reference(backend, program, step, 1e-6, f"blocks of {block}")


_FUNCTIONS: tuple[ops.Function, ...] = ("gelu", "silu", "relu2")
_ELEMENTWISE = get_args(ops.ElementwiseFunction)
_EMITTERS: dict[str, Emitter] = {
    **{f"gather-{precision}": partial(_gather, precision) for precision in Precision},
    "gather-positions": lambda b, x, y: b.emit(ops.Gather, x.width, "table.f32", by_position=True),
    "waves": lambda b, x, y: sinusoids(b, x.width),  # the RoPE table
    "select": lambda b, x, y: b.emit(ops.Select, x.width, x),
    "slice": lambda b, x, y: b.emit(ops.Slice, x.width // 2, x, 1),
    "add": lambda b, x, y: b.emit(ops.Add, x.width, x, y),
    "multiply": lambda b, x, y: b.emit(ops.Multiply, x.width, x, y),
    "clip": lambda b, x, y: b.added(b.emit(ops.Clip, x.width, x, -np.inf, 0.7), b.emit(ops.Clip, y.width, y, -0.1, 2)),
    "scale": lambda b, x, y: b.scaled(x, 0.3),
    "round-f16": lambda b, x, y: b.rounded(x, Precision.F16),
    "round-i8": lambda b, x, y: b.rounded(x, Precision.I8),
    "rms-norm": lambda b, x, y: Norm("norm", x.width, "rms", 1e-5)(b, x),
    "layer-norm": lambda b, x, y: Norm("norm", x.width, "layer", 1e-5)(b, x),
    "head-norm": lambda b, x, y: _head_norm(x.width)(b, x),
    "running-norm": lambda b, x, y: BatchNorm("norm", x.width, 1e-5)(b, x),
    **{name: partial(_activate, name, False) for name in _FUNCTIONS},
    **{f"gated-{name}": partial(_activate, name, True) for name in _FUNCTIONS},
    "tanh-gelu": lambda b, x, y: b.emit(ops.TanhGelu, x.width, x, None),
    "gated-tanh-gelu": lambda b, x, y: b.emit(ops.TanhGelu, x.width, x, y),
    "tanh-gelu-gradient": lambda b, x, y: b.emit(ops.TanhGeluGradient, x.width, x, y, None),
    **{f"elementwise-{name}": partial(_elementwise, name) for name in _ELEMENTWISE},
    **{f"elementwise-{name}-gradient": partial(_elementwise_gradient, name) for name in _ELEMENTWISE},
    "rope": lambda b, x, y: b.emit(ops.Rope, x.width, x, sinusoids(b, _head_size(x.width))),
    "partial-rope": _partial_rope,
}
CASES: dict[str, Case] = {name: partial(_rowwise, emit) for name, emit in _EMITTERS.items()}
CASES |= {"hadamard": partial(_hadamard, False), "hadamard-inverse": partial(_hadamard, True)}
