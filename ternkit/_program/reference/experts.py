"""The ops of a mixture of experts, and their gradients."""

from collections.abc import Iterator

import numpy as np

from ternkit._program import ops
from ternkit._program.reference.forward import Context, Rule, to_int8


def _routes(c: Context, routes: ops.Buffer) -> tuple[np.ndarray, np.ndarray]:
    """The chosen experts and their probabilities, each (rows, choices)."""
    numbers, probabilities = np.split(c[routes], 2, axis=1)
    return numbers.astype(int), probabilities


def _by_expert(numbers: np.ndarray, height: int) -> Iterator[tuple[slice, np.ndarray]]:
    """For each chosen expert: its `height` rows of the weight, and a mask (rows, choices) of where it is chosen."""
    return ((slice(expert * height, (expert + 1) * height), numbers == expert) for expert in np.unique(numbers))


def _inputs(x: np.ndarray, choices: int, cols: int, block: int) -> np.ndarray:
    """An ExpertMatMul's inputs as (rows, choices, cols), rounded if there is a `block`."""
    inputs = x.reshape(-1, cols)
    inputs = to_int8(inputs, min(block, cols)) if block else inputs
    return np.broadcast_to(inputs.reshape(len(x), x.shape[1] // cols, cols), (len(x), choices, cols))


def _softmax(logits: np.ndarray, numbers: np.ndarray, renormalize: bool) -> np.ndarray:
    """A probability for every expert. With `renormalize`, only those among `numbers` get any."""
    if renormalize:
        chosen = np.full_like(logits, -np.inf)
        np.put_along_axis(chosen, numbers, np.take_along_axis(logits, numbers, axis=1), axis=1)
        logits = chosen
    return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))


def _route(op: ops.Route, c: Context) -> np.ndarray:
    logits = c[op.logits]
    numbers = np.argsort(-logits, axis=1, kind="stable")[:, : op.out.width // 2]
    probabilities = np.take_along_axis(_softmax(logits, numbers, op.renormalize), numbers, axis=1)
    return np.concatenate([numbers, probabilities], axis=1)


def _route_gradient(op: ops.RouteGradient, c: Context) -> np.ndarray:
    numbers, _ = _routes(c, op.routes)
    probabilities = _softmax(c[op.logits], numbers, op.renormalize)
    dy = np.zeros_like(probabilities)
    np.put_along_axis(dy, numbers, c[op.dy][:, numbers.shape[1] :], axis=1)
    return probabilities * (dy - (probabilities * dy).sum(axis=1, keepdims=True))


def _matmul(op: ops.ExpertMatMul, c: Context) -> np.ndarray:
    weight = c.matrix(op.weight)
    numbers, _ = _routes(c, op.routes)
    height = weight.shape[0] // op.experts
    x = _inputs(c[op.x], numbers.shape[1], weight.shape[1], op.block)
    y = np.empty((*numbers.shape, height))
    for rows, chosen in _by_expert(numbers, height):
        y[chosen] = x[chosen] @ weight.floats(rows).T
    return y.reshape(len(y), op.out.width)


def _matmul_transposed(op: ops.ExpertMatMulTransposed, c: Context) -> np.ndarray:
    weight = c.matrix(op.weight)
    numbers, _ = _routes(c, op.routes)
    dy = c[op.x].reshape(*numbers.shape, -1)
    dx = np.empty((*numbers.shape, weight.shape[1]))
    for rows, chosen in _by_expert(numbers, dy.shape[2]):
        dx[chosen] = dy[chosen] @ weight.floats(rows)
    return dx.sum(axis=1) if op.out.width == weight.shape[1] else dx.reshape(len(dx), -1)


def _matmul_gradient(op: ops.ExpertMatMulGradient, c: Context) -> None:
    gradient = c.weights[op.gradient].data
    numbers, _ = _routes(c, op.routes)
    dy = c[op.dy].reshape(*numbers.shape, -1)
    x = _inputs(c[op.x], numbers.shape[1], gradient.shape[1], op.block)
    for rows, chosen in _by_expert(numbers, dy.shape[2]):
        gradient[rows] += dy[chosen].T @ x[chosen]


def _weighted_sum(op: ops.WeightedSum, c: Context) -> np.ndarray:
    _, probabilities = _routes(c, op.routes)
    return (c[op.x].reshape(*probabilities.shape, op.out.width) * probabilities[..., None]).sum(axis=1)


def _weighted_sum_gradient(op: ops.WeightedSumGradient, c: Context) -> np.ndarray:
    _, probabilities = _routes(c, op.routes)
    dy = c[op.dy][:, None]
    dx = (probabilities[..., None] * dy).reshape(len(dy), -1)
    d_probabilities = (c[op.x].reshape(*probabilities.shape, -1) * dy).sum(axis=2)
    return np.concatenate([dx, np.zeros_like(probabilities), d_probabilities], axis=1)


RULES: dict[type[ops.Op], Rule] = {
    ops.Route: _route,
    ops.RouteGradient: _route_gradient,
    ops.ExpertMatMul: _matmul,
    ops.ExpertMatMulTransposed: _matmul_transposed,
    ops.ExpertMatMulGradient: _matmul_gradient,
    ops.WeightedSum: _weighted_sum,
    ops.WeightedSumGradient: _weighted_sum_gradient,
}
