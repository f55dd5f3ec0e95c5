"""What each op computes.

Sums run in f64 and results are rounded to f32, so the order in which BLAS adds does not show.
"""

import math
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ternkit._program import ops
from ternkit._program.backend import CacheMemory, CacheShape
from ternkit._program.program import Step
from ternkit._tensors import Precision, Tensor, from_latent, in_groups, row_blocks

_LARGEST_F16 = 65504.0
_SMALLEST_PEAK = np.float32(1e-5)  # BitNet's floor; it makes zero inputs give zero outputs
GELU_SLOPE = (8 / np.pi) ** 0.5
GELU_CUBE = 0.044715


class Cache(CacheMemory):
    def __init__(self, shape: CacheShape) -> None:
        self.precision = shape.precision
        states = shape.slots + shape.snapshots
        heads = (shape.kv_heads, shape.head_dim)
        # The first axis of both is the keys, then the values.
        self.whole = np.zeros((2, shape.layers, shape.slots, shape.capacity, *heads), np.float32)
        self.rings = np.zeros((2, shape.window_layers, states, shape.ring, *heads), np.float32)
        self.recurrent = np.zeros((states, shape.recurrent), np.float32)

    def copy(self, source: int, target: int, length: int) -> None:
        self.whole[:, :, target, :length] = self.whole[:, :, source, :length]

    def copy_state(self, source: int, target: int, length: int) -> None:
        self.rings[:, :, target, :length] = self.rings[:, :, source, :length]
        self.recurrent[target] = self.recurrent[source]


@dataclass
class Context:
    """What a rule is given beside its op. Indexing it by a buffer gives that buffer's values in f64."""

    weights: Mapping[str, Tensor]
    step: Step
    cache: Cache | None
    buffers: dict[ops.Buffer, np.ndarray]
    codes: MutableMapping[Tensor, Tensor]  # what latents were last rounded to

    def __getitem__(self, buffer: ops.Buffer) -> np.ndarray:
        return self.buffers[buffer].astype(np.float64)

    def matrix(self, name: str) -> Tensor:
        tensor = self.weights[name]
        if tensor.is_latent and tensor not in self.codes:
            self.codes[tensor] = from_latent(tensor)
        return self.codes.get(tensor, tensor)

    def sequences(self) -> list[slice]:
        """The rows of each sequence in a training step, which holds whole ones."""
        starts = np.flatnonzero(self.step.positions == 0)
        return [slice(start, end) for start, end in pairwise([*starts, len(self.step.positions)])]

    def vector(self, name: str | None) -> np.ndarray:
        return np.zeros(1) if name is None else self.weights[name].floats().ravel().astype(np.float64)


Rule = Callable[[Any, Context], np.ndarray | None]


def to_int8(x: np.ndarray, block: int) -> np.ndarray:
    """(rows, cols) rounded to -127..127 times one scale per block. The f32 steps decide ties, as in BitNet."""
    if not len(x):
        return x
    blocks = in_groups(x.astype(np.float32), block)
    factors = 127 / np.maximum(np.abs(blocks).max(axis=2, keepdims=True), _SMALLEST_PEAK)
    values = np.rint(blocks * factors).astype(np.float64) * (1 / factors)
    return values.reshape(len(x), -1)[:, : x.shape[1]]


def to_precision(x: np.ndarray, precision: Precision, block: int) -> np.ndarray:
    if precision is Precision.I8:
        return to_int8(x, block)
    return np.clip(x, -_LARGEST_F16, _LARGEST_F16).astype(np.float16) if precision is Precision.F16 else x


def product(x: np.ndarray, weight: Tensor, block: int = 0) -> np.ndarray:
    x = to_int8(x, min(block, x.shape[1])) if block else x
    return np.concatenate([x @ weight.floats(rows).T.astype(np.float64) for rows in row_blocks(*weight.shape)], axis=1)


def _activation(name: ops.Function, x: np.ndarray) -> np.ndarray:
    if name == "relu2":
        return np.maximum(x, 0) ** 2
    return x / (1 + np.exp(-x * (1.702 if name == "gelu" else 1)))


def _tanh_gelu(op: ops.TanhGelu, c: Context) -> np.ndarray:
    x = c[op.x]
    return x / (1 + np.exp(-GELU_SLOPE * (x + GELU_CUBE * x**3))) * (c[op.up] if op.up else 1)


def elementwise(name: ops.ElementwiseFunction, alpha: float, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An activation function's values at x, and its derivatives there."""
    match name:
        case "relu":
            return np.where(x > 0, x, alpha * x), np.where(x > 0, 1, alpha)
        case "elu":
            return np.where(x > 0, x, alpha * np.expm1(x)), np.where(x > 0, 1, alpha * np.exp(x))
        case "tanh":
            return np.tanh(x), np.cosh(x) ** -2
        case "sigmoid":
            return 1 / (1 + np.exp(-x)), np.cosh(x / 2) ** -2 / 4
        case "gelu_erf":
            share = np.vectorize(math.erfc, [float])(-x / math.sqrt(2)) / 2
            return x * share, share + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def _rotated(x: np.ndarray, table: np.ndarray, head_dim: int, backwards: bool) -> np.ndarray:
    """RoPE on as many of each head's columns as `table` (tokens, cosines and sines) has."""
    cos, sin = np.split(table[:, None], 2, axis=2)
    sin = -sin if backwards else sin
    heads = x.reshape(len(x), -1, head_dim)  # (tokens, heads, head_dim)
    a, b, rest = np.split(heads, [table.shape[1] // 2, table.shape[1]], axis=2)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=2).reshape(x.shape)


def hadamard(x: np.ndarray, block: int) -> np.ndarray:
    """H x for each run of `block` columns, by the fast transform."""
    y = x.reshape(-1, block)
    for stage in range(block.bit_length() - 1):
        a, b = np.split(y.reshape(-1, 2, 1 << stage), 2, axis=1)
        y = np.concatenate([a + b, a - b], axis=1)
    return y.reshape(x.shape) / np.sqrt(block)


def _hadamard(op: ops.Hadamard, c: Context) -> np.ndarray:
    return op.signs * hadamard(c[op.x], op.block) if op.inverse else hadamard(op.signs * c[op.x], op.block)


def _gather(op: ops.Gather, c: Context) -> np.ndarray:
    return c.matrix(op.table).floats(c.step.positions if op.by_position else c.step.ids)


def _position_table(op: ops.Waves, c: Context) -> np.ndarray:
    angles = (c.step.positions[:, None].astype(np.float32) * op.frequencies.astype(np.float32)).astype(np.float64)
    return np.where(op.cosines, np.cos(angles), np.sin(angles)) * op.amplitude


def _norm(op: ops.Norm, c: Context) -> np.ndarray:
    x = c[op.x]
    if op.shift:
        x -= x.mean(axis=1, keepdims=True)
    return x / np.sqrt((x * x).mean(axis=1, keepdims=True) + op.epsilon) * c.vector(op.gain) + c.vector(op.shift)


def _head_norm(op: ops.HeadNorm, c: Context) -> np.ndarray:
    x = c[op.x].reshape(-1, op.head_dim)
    return (x / np.sqrt((x * x).mean(axis=1, keepdims=True) + op.epsilon) * c.vector(op.gain)).reshape(-1, op.x.width)


def _running_norm(op: ops.RunningNorm, c: Context) -> np.ndarray:
    standard = (c[op.x] - c.vector(op.mean)) / np.sqrt(c.vector(op.variance) + op.epsilon)
    return standard * c.vector(op.gain) + c.vector(op.shift)


def _matmul_transposed(op: ops.MatMulTransposed, c: Context) -> np.ndarray:
    x = c[op.x]
    weight = c.matrix(op.weight)
    return sum((x[:, rows] @ weight.floats(rows) for rows in row_blocks(*weight.shape)), np.zeros(1))


def _screened_matmul(op: ops.ScreenedMatMul, c: Context) -> np.ndarray:
    weight = c.matrix(op.weight)
    assert weight.scales
    x = c[op.x]
    whole = c[op.prior] + product(x, weight, op.block)
    rough = c[op.prior]
    for rows in row_blocks(*weight.shape):
        values = (weight.codes(rows) // 4 * 4 + 1.5) * weight.scales.spread(rows, weight.shape[1])
        rough[:, rows] += product(x, Tensor.from_floats(values.astype(np.float32)), op.block)
    sample = np.sort(rough[:, :: op.stride])
    bar = sample[:, -op.keep, None] if op.keep <= sample.shape[1] else -np.inf
    return np.where(rough >= bar, whole, rough)


def _rescore(op: ops.Rescore, c: Context) -> np.ndarray:
    scores = c[op.scores]
    weight = c.matrix(op.weight)
    for row, x in zip(scores, c[op.x], strict=True):
        best = np.argsort(row)[-op.keep :]
        row[best] = weight.floats(best) @ x
    return scores


RULES: dict[type[ops.Op], Rule] = {
    ops.Gather: _gather,
    ops.Waves: _position_table,
    ops.Select: lambda op, c: c[op.x][c.step.rows],
    ops.Slice: lambda op, c: c[op.x][:, op.start : op.start + op.out.width],
    ops.Add: lambda op, c: c[op.x] + c[op.y],
    ops.Multiply: lambda op, c: c[op.x] * c[op.y],
    ops.Clip: lambda op, c: np.clip(c[op.x], np.float32(op.low), np.float32(op.high)),
    ops.Hadamard: _hadamard,
    ops.Scale: lambda op, c: c[op.x] * np.float32(op.factor),
    ops.Round: lambda op, c: to_precision(c[op.x], op.precision, min(op.block or op.x.width, op.x.width)),
    ops.Norm: _norm,
    ops.HeadNorm: _head_norm,
    ops.RunningNorm: _running_norm,
    ops.Activate: lambda op, c: _activation(op.function, c[op.x]) * (c[op.up] if op.up else 1),
    ops.TanhGelu: _tanh_gelu,
    ops.Elementwise: lambda op, c: elementwise(op.function, op.alpha, c[op.x])[0],
    ops.Rope: lambda op, c: _rotated(c[op.x], c[op.waves], op.waves.width, op.backwards),
    ops.PartialRope: lambda op, c: _rotated(c[op.x], c[op.table], op.head_dim, op.backwards),
    ops.MatMul: lambda op, c: product(c[op.x], c.matrix(op.weight), op.block) + c.vector(op.bias),
    ops.MatMulTransposed: _matmul_transposed,
    ops.ScreenedMatMul: _screened_matmul,
    ops.Rescore: _rescore,
}
