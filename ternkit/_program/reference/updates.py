"""What the ops that change weights compute."""

from collections.abc import Iterator

import numpy as np

from ternkit._program import ops
from ternkit._program.reference import compact
from ternkit._program.reference.forward import Context, Rule, to_precision
from ternkit._tensors import PACKED, Precision, Tensor, absmean_scales, row_blocks

_F16_FACTOR = 4096.0  # a first moment in f16 is stored times this, and a second times its square
_Update = ops.Update | ops.StochasticUpdate


def _scale_gradient(op: ops.ScaleGradient, c: Context) -> None:
    weight = c.weights[op.weight]
    assert weight.scales
    c.weights[op.gradient].data[:] *= np.abs(weight.scales.spread(slice(None), weight.shape[1]))


def _sum_squares(op: ops.SumSquares, c: Context) -> None:
    c.weights[op.total].data[:] = np.square(c.vector(op.weight)).sum()


def _advance(op: _Update, c: Context, index: int, new: np.ndarray, share: float) -> np.ndarray:
    """Moves a moment to beta times itself plus `share` of `new`, and returns it as it is stored."""
    moment = c.weights[op.moments[index]]
    beta = op.betas[index]
    before = after = np.full(1, _F16_FACTOR ** -(index + 1) if moment.precision is Precision.F16 else 1)
    if op.optimizer == "adamwquant":  # each row is f16 under a scale that bounds it from above
        scales = c.weights[op.moments[2 + index]].data
        before = scales.copy()
        after = scales
        scales[:] = np.maximum(beta * scales + 1.02 * share * np.abs(new).max(axis=1, keepdims=True), 1e-24)
    moment.data[:] = to_precision((beta * moment.floats() * before + share * new) / after, moment.precision, 0)
    return moment.floats() * after


def _orthogonal(x: np.ndarray) -> np.ndarray:
    """Orthogonalises x for Muon: five Newton-Schulz steps bring its singular values near 1."""
    x = x / max(float(np.linalg.norm(x)), 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x


def _update(op: _Update, c: Context) -> None:
    stored = c.weights[op.weight]
    gradient = c.weights[op.gradient].data
    schedule = c.vector(op.schedule)
    weight = stored.floats()
    rate, clip, *corrections = schedule[:4]
    beta1, beta2 = op.betas
    coupled = op.optimizer in ("sgd", "sgd_momentum", "adam")  # their weight decay joins the gradient
    step = g = gradient * clip + (op.decay if coupled else 0.0) * weight
    if op.optimizer == "sgd_momentum":
        step = _advance(op, c, 0, g, 1)
    elif op.optimizer == "muon":
        direction = beta1 * _advance(op, c, 0, g, 1 - beta1) + (1 - beta1) * g
        step = _orthogonal(direction.T).T if g.shape[0] > g.shape[1] else _orthogonal(direction)
        step *= 0.2 * max(g.shape) ** 0.5  # about as large as AdamW's
    elif isinstance(op, ops.StochasticUpdate) and op.optimizer in compact.LAYOUTS:
        step = compact.advance(op, c.weights[op.moments[0]].data, g, schedule)
    elif op.optimizer != "sgd":
        m = _advance(op, c, 0, g, 1 - beta1)
        v = _advance(op, c, 1, g * g, 1 - beta2)
        step = m * corrections[0] / (np.sqrt(v * corrections[1]) + op.epsilon)
    weight -= op.rate * rate * (step + (0.0 if coupled else op.decay) * weight)
    if isinstance(op, ops.StochasticUpdate) and stored.precision is Precision.BF16:
        random = compact.random_bits(op.seed, int(schedule[5]), stored.shape)
        stored.data.view(np.uint16)[:] = compact.round_stochastically(weight, random, 16)
    else:
        stored.data[:] = weight
    gradient[:] = 0


def _requantize(op: ops.Requantize, c: Context) -> None:
    latent = c.weights[op.weight]
    before = c.matrix(op.weight).codes()
    assert latent.scales
    if latent.rounds_to is Precision.T1_58 and np.isfinite(latent.data).all():
        latent.scales.values[:] = absmean_scales(latent, latent.scales).values
    del c.codes[latent]
    c.weights[op.changes].data[:] = np.count_nonzero(c.matrix(op.weight).codes() != before)


def low_rank_blocks(a: np.ndarray, b: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Runs of rows of B A, in f32. If `a` holds several experts' matrices, each serves its own rows of `b`."""
    experts = np.split(a, len(a) // b.shape[1])
    height = len(b) // len(experts)
    for index, own in enumerate(experts):
        exact = own.astype(np.float64)
        for block in row_blocks(height, a.shape[1]):
            rows = slice(index * height + block.start, index * height + block.stop)
            yield rows, (b[rows].astype(np.float64) @ exact).astype(np.float32)


@np.errstate(all="ignore")
def merged_codes(weight: Tensor, a: np.ndarray, b: np.ndarray, factor: float, seed: int) -> Tensor:
    """The weight that a Merge gives. Its f32 steps decide the ties."""
    assert weight.scales
    data = np.empty_like(weight.data)
    for rows, x in low_rank_blocks(a, b):
        scales = weight.scales.spread(rows, weight.shape[1])
        x *= np.where(scales == 0, 0, np.float32(factor) / scales)
        x += (compact.random_bits(seed, 0, x.shape, rows.start) >> 8).astype(np.float32) * np.float32(2**-24)
        codes = np.clip(np.floor(x, out=x) + weight.codes(rows), *weight.precision.code_range)
        data[rows] = PACKED[weight.precision].pack(codes.astype(np.int8))
    return Tensor(weight.precision, weight.shape, data, weight.scales)


def _merge(op: ops.Merge, c: Context) -> None:
    stored = c.weights[op.weight]
    before = c.matrix(op.weight).codes()
    c.codes[stored] = merged_codes(stored, c.weights[op.a].data, c.weights[op.b].data, op.factor, op.seed)
    c.weights[op.changes].data[:] = np.count_nonzero(c.codes[stored].codes() != before)


RULES: dict[type[ops.Op], Rule] = {
    ops.ScaleGradient: _scale_gradient,
    ops.SumSquares: _sum_squares,
    ops.Update: _update,
    ops.StochasticUpdate: _update,
    ops.Requantize: _requantize,
    ops.Merge: _merge,
}
