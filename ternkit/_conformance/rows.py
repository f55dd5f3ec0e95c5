"""The ops that treat each row alone, and attention."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import get_args

import numpy as np

from ternkit._conformance.compare import Case, Opener, expect_close, expect_reference
from ternkit._networks.layers import BatchNorm, HeadNorm, Norm
from ternkit._networks.positions import alibi_slopes, sinusoids
from ternkit._program import Backend, Buffer, Builder, CacheShape, Program, ReferenceBackend, Step, compile_on, ops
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


def _attend(backend: Backend, program: Program, shape: CacheShape) -> np.ndarray:
    """Attends over two sequences that share steps, one long enough to split among threads; then a copied slot."""
    random = np.random.default_rng(1)
    lengths = np.zeros(3, np.int32)
    rows = []
    executable = compile_on(backend, program)
    cache = backend.allocate_cache(shape)
    for counts in ([5, 0, 270], [1, 0, 1], [0, 0, 1], [17, 2, 3]):
        if counts[1]:
            cache.copy(2, 1, lengths[2])
            lengths[1] = lengths[2]
        slots = np.repeat(np.arange(3, dtype=np.int32), counts)
        positions = lengths[slots] + np.concatenate([np.arange(count, dtype=np.int32) for count in counts])
        step = Step.of_rows(*(random.standard_normal((len(slots), x.width)) for x in program.inputs))
        rows.append(executable.run(replace(step, slots=slots, positions=positions), cache))
        lengths += counts
    return np.concatenate(rows)


def _attention(precision: Precision, opener: Opener) -> None:
    for heads, kv_heads, size, alibi in [(1, 1, 2, False), (6, 2, 20, True), (4, 1, 128, False), (3, 3, 64, False)]:
        b = Builder({})
        shape = CacheShape(2, kv_heads, size, 3, 300, precision)
        q, k, v = (b.input(count * size) for count in (heads, kv_heads, kv_heads))
        program = b.finish(b.emit(ops.Attention, q.width, q, k, v, 1, size, alibi_slopes(heads) if alibi else None))
        shared = _attend(opener(3), program, shape)
        expect_close(shared, _attend(ReferenceBackend(), program, shape), 5e-6, f"{heads} heads of {size}")
        expect_close(shared, _attend(opener(1), program, shape), 0, f"{heads} heads of {size} on one thread")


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


_FUNCTIONS: tuple[ops.Function, ...] = ("gelu", "silu", "relu2")
_ELEMENTWISE = get_args(ops.ElementwiseFunction)
_EMITTERS: dict[str, Emitter] = {
    **{f"gather-{precision}": partial(_gather, precision) for precision in Precision},
    "gather-positions": lambda b, x, y: b.emit(ops.Gather, x.width, "table.f32", by_position=True),
    "waves": lambda b, x, y: sinusoids(b, x.width),  # the RoPE table
    "select": lambda b, x, y: b.emit(ops.Select, x.width, x),
    "slice": lambda b, x, y: b.emit(ops.Slice, x.width // 2, x, 1),
    "add": lambda b, x, y: b.emit(ops.Add, x.width, x, y),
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
CASES: dict[str, Case] = {
    **{name: partial(_rowwise, emit) for name, emit in _EMITTERS.items()},
    **{f"attention-{p}": partial(_attention, p) for p in (Precision.F32, Precision.F16, Precision.I8)},
}
