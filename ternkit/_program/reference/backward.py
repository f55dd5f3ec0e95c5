"""What the ops of the loss and of the backward pass compute."""

import numpy as np

from ternkit._program import ops
from ternkit._program.reference.forward import GELU_CUBE, GELU_SLOPE, Context, Rule, elementwise


def _pad(op: ops.Pad, c: Context) -> np.ndarray:
    return np.pad(c[op.x], ((0, 0), (op.start, op.out.width - op.start - op.x.width)))


def _round_to_width(op: ops.RoundToWidth, c: Context) -> np.ndarray:
    x = c[op.x].astype(np.float32)
    top = np.float32(2 ** (c.vector(op.widths)[op.index] - 1) - 1)
    factors = top / np.maximum(np.abs(x).max(axis=1, keepdims=True), np.float32(1e-20))
    return np.rint(x * factors) * (1 / factors)


def _distribution(targets: np.ndarray, classes: int) -> np.ndarray:
    """CrossEntropy's sparse targets as a weight for every class: (rows, classes)."""
    numbers, weights = np.split(targets, 2, axis=1)
    dense = np.zeros((len(targets), classes))
    np.add.at(dense, (np.arange(len(targets))[:, None], numbers.astype(int)), weights)
    return dense


def _cross_entropy(op: ops.CrossEntropy, c: Context) -> np.ndarray:
    logits = c[op.logits]
    shift = np.logaddexp.reduce(logits, axis=1, keepdims=True)
    loss = (_distribution(c[op.targets], op.logits.width) * (shift - logits)).sum(axis=1, keepdims=True)
    return np.concatenate([loss, shift], axis=1)


def _cross_entropy_gradient(op: ops.CrossEntropyGradient, c: Context) -> np.ndarray:
    wanted = _distribution(c[op.targets], op.logits.width)
    return np.exp(c[op.logits] - c[op.loss][:, 1:]) * wanted.sum(axis=1, keepdims=True) - wanted


def _norm_gradient(op: ops.NormGradient, c: Context) -> np.ndarray:
    x = c[op.x]
    g = c[op.dy] * c.vector(op.gain)
    if op.centred:
        x = x - x.mean(axis=1, keepdims=True)
        g = g - g.mean(axis=1, keepdims=True)
    variance = (x * x).mean(axis=1, keepdims=True) + op.epsilon
    return (g - x * (g * x).mean(axis=1, keepdims=True) / variance) / np.sqrt(variance)


def _head_norm_gradient(op: ops.HeadNormGradient, c: Context) -> np.ndarray:
    x, dy = (c[buffer].reshape(-1, op.x.width // op.head_dim, op.head_dim) for buffer in op.reads)
    rms = np.sqrt((x * x).mean(axis=2, keepdims=True) + op.epsilon)
    unit = x / rms
    g = dy * c.vector(op.gain)
    dx = (g - unit * (g * unit).mean(axis=2, keepdims=True)) / rms
    return np.concatenate([dx.reshape(-1, op.x.width), (dy * unit).sum(axis=1)], axis=1)


def _activate_gradient(op: ops.ActivateGradient, c: Context) -> np.ndarray:
    x = c[op.x] * (1.702 if op.function == "gelu" else 1)
    sigmoid = 1 / (1 + np.exp(-x))
    slope = 2 * np.maximum(x, 0) if op.function == "relu2" else sigmoid * (1 + x * (1 - sigmoid))
    return slope * c[op.dy] * (c[op.up] if op.up else 1)


def _tanh_gelu_gradient(op: ops.TanhGeluGradient, c: Context) -> np.ndarray:
    x = c[op.x]
    sigmoid = 1 / (1 + np.exp(-GELU_SLOPE * (x + GELU_CUBE * x**3)))
    slope = sigmoid * (1 + (1 - sigmoid) * GELU_SLOPE * (x + 3 * GELU_CUBE * x**3))
    return slope * c[op.dy] * (c[op.up] if op.up else 1)


def _clip_gradient(op: ops.ClipGradient, c: Context) -> np.ndarray:
    return np.where((c[op.x] >= np.float32(op.low)) & (c[op.x] <= np.float32(op.high)), c[op.dy], 0)


def _matmul_gradient(op: ops.MatMulGradient, c: Context) -> None:
    c.weights[op.gradient].data[:] += c[op.dy].T @ c[op.x]


def _sum_rows(op: ops.SumRows, c: Context) -> None:
    c.weights[op.gradient].data[:, 0] += (c[op.dy] * (c[op.x] if op.x else 1)).sum(axis=0)


def _gather_gradient(op: ops.GatherGradient, c: Context) -> None:
    np.add.at(c.weights[op.gradient].data, c.step.positions if op.by_position else c.step.ids, c[op.dy])


RULES: dict[type[ops.Op], Rule] = {
    ops.Unselect: lambda op, c: c[op.x],
    ops.Pad: _pad,
    ops.RoundToWidth: _round_to_width,
    ops.CrossEntropy: _cross_entropy,
    ops.CrossEntropyGradient: _cross_entropy_gradient,
    ops.NormGradient: _norm_gradient,
    ops.HeadNormGradient: _head_norm_gradient,
    ops.ActivateGradient: _activate_gradient,
    ops.TanhGeluGradient: _tanh_gelu_gradient,
    ops.ElementwiseGradient: lambda op, c: elementwise(op.function, op.alpha, c[op.x])[1] * c[op.dy],
    ops.ClipGradient: _clip_gradient,
    ops.MatMulGradient: _matmul_gradient,
    ops.SumRows: _sum_rows,
    ops.GatherGradient: _gather_gradient,
}
