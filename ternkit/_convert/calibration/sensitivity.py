"""How much an error in each matrix would change a model's predictions, from one backward pass.

A small error E in a layer's weight costs a KL divergence of about half the mean of (g' E x)^2, where x is a token's
input and g the gradient of the loss at its output. Taking g's direction to be independent of x, that is the sum over
rows r of rows[r] * E[r] H E[r]' / 2, where H is the mean of |g|^2 x x'.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ternkit._base import progress_bar
from ternkit._convert.calibration.sample import in_chunks
from ternkit._convert.calibration.saved import Saved
from ternkit._measure.stream import Stream
from ternkit._networks import parameters_of
from ternkit._plugins.exporting import float_builder
from ternkit._program import Backend, Op, ops
from ternkit._tensors import Precision, check_result
from ternkit._training.gradients import Backward, gradient_of
from ternkit._weights import Source

_SUMS = "sensitivity"


@dataclass(frozen=True)
class Sensitivity:
    tokens: dict[str, np.ndarray]  # for each linear layer, |g|^2 at each token
    rows: dict[str, np.ndarray]  # for each linear layer, its outputs' shares of that
    # For each table, H. Looking up a row is like a product whose input is the gradient, so a tied head adds two.
    moments: dict[str, np.ndarray]


def sensitivity(source: Source, windows: np.ndarray, backend: Backend, saved: Saved) -> Sensitivity:
    """Measures the sensitivity of `source` on `windows`. It saves its sums after every few, and resumes from them."""
    found = dict(saved[_SUMS]) if _SUMS in saved else {"done": np.array(0)}
    chunks = in_chunks(windows, source.spec.network().as_language_model().vocabulary)
    with progress_bar("Weighing", len(chunks)) as advance:
        advance(int(found["done"]))
        for ids in chunks[found["done"] :]:
            for field, name, term in _terms(source, ids, windows.size, backend):
                key = f"{field} {name}"
                if key in found:
                    term = np.concatenate([found[key], term]) if field == "tokens" else found[key] + term
                found[key] = term
            found["done"] += 1
            saved[_SUMS] = found
            advance(1)

    def by_name(field: str) -> dict[str, np.ndarray]:
        return {key.removeprefix(f"{field} "): values for key, values in found.items() if key.startswith(f"{field} ")}

    shares = {name: sums / max(np.sum(sums), 1e-30) for name, sums in by_name("rows").items()}
    return Sensitivity(by_name("tokens"), shares, by_name("moments"))


def _terms(source: Source, ids: np.ndarray, tokens: int, backend: Backend) -> Iterator[tuple[str, str, np.ndarray]]:
    """The part of a `Sensitivity` that the windows `ids` give, as (field, matrix, values).

    `tokens` is the size of the whole sample, over which the moments are averaged.
    """
    tables = {gradient_of(p.name): p.name for p in parameters_of(source.spec) if p.role == "table"}
    head_inputs = np.empty(0)
    for op, stream in _both_passes(source, ids, backend):
        if isinstance(op, ops.MatMul) and op.weight in tables.values():
            head_inputs = stream.buffers[op.x]
        elif isinstance(op, ops.GatherGradient):
            yield "moments", tables[op.gradient], stream.buffers[op.dy].T @ stream.buffers[op.dy] / tokens
        elif isinstance(op, ops.MatMulTransposed | ops.ExpertMatMulTransposed):
            gradients = stream.buffers[op.x]
            squares = np.einsum("tr,tr->t", gradients, gradients)
            check_result(squares)
            if op.weight in tables.values():
                yield "moments", op.weight, head_inputs.T @ head_inputs * squares.mean() / tokens
            else:
                yield "tokens", op.weight, squares
                yield "rows", op.weight, np.einsum("tr,tr->r", gradients, gradients)


def _both_passes(source: Source, ids: np.ndarray, backend: Backend) -> Iterator[tuple[Op, Stream]]:
    """Each op of the forward and the backward pass, just before it runs on the windows `ids`.

    Only the blocks' inputs are kept between the passes, and a weight is in memory only while its op runs.
    """
    network = source.spec.network()
    b = float_builder(source, training=True)
    logits = network(b)
    targets = b.input(2)
    labels = b.selected(targets)
    loss = b.emit(ops.CrossEntropy, 2, logits, labels)
    gradient = b.emit(ops.CrossEntropyGradient, logits.width, logits, labels, loss)
    looked_up = [op.out for op in b.ops if isinstance(op, ops.Gather)]
    Backward(b, (), Precision.F32, recompute=True, inputs=looked_up).emit(logits, gradient)
    program = b.finish(gradient)

    counts = np.ones(ids.shape)
    counts[:, -1] = 0  # no token follows a window's last
    stream = Stream(program, network, ids, backend)
    stream.buffers[targets] = np.stack([np.roll(ids, -1, 1).ravel(), counts.ravel()], 1).astype(np.float32)
    for op in program.ops:
        yield op, stream
        if not op.weights_written:
            stream.advance(op, source.weights)
