"""The recurrent ops, which carry a state from token to token, and their gradients."""

from collections.abc import Iterator

import numpy as np

from ternkit._program import ops
from ternkit._program.reference.forward import Context, Rule

_Delta = ops.DeltaRule | ops.DeltaRuleGradient


def _states(c: Context, start: int, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """For each token in turn, a writable view of the op's part of its sequence's state."""
    assert c.cache
    for slot, position in zip(c.step.slots, c.step.positions, strict=True):
        state = c.cache.recurrent[slot, start : start + int(np.prod(shape))].reshape(shape)
        if position == 0:
            state[:] = 0
        yield state


def _causal_conv(op: ops.CausalConv, c: Context) -> np.ndarray:
    x = c[op.x]
    weight = c.vector(op.weight).reshape(op.taps, -1)
    y = np.empty_like(x)
    for t, earlier in enumerate(_states(c, op.state, (op.taps - 1, op.x.width))):
        rows = np.vstack([earlier, x[t]])
        y[t] = (rows * weight).sum(axis=0)
        earlier[:] = rows[1:]
    return y


def _pairs(c: Context, taps: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each tap of a convolution in training: the rows of the result that it adds to, and the rows that it reads."""
    for tap in range(taps):
        back = taps - 1 - tap
        rows = np.flatnonzero(c.step.positions >= back)
        yield tap, rows, rows - back


def _causal_conv_transposed(op: ops.CausalConvTransposed, c: Context) -> np.ndarray:
    dy = c[op.x]
    weight = c.vector(op.weight).reshape(op.taps, -1)
    dx = np.zeros_like(dy)
    for tap, results, inputs in _pairs(c, op.taps):
        dx[inputs] += weight[tap] * dy[results]
    return dx


def _causal_conv_gradient(op: ops.CausalConvGradient, c: Context) -> None:
    for tap, results, inputs in _pairs(c, op.taps):
        c.weights[op.gradient].data[tap] += (c[op.dy][results] * c[op.x][inputs]).sum(axis=0)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _length(x: np.ndarray) -> np.ndarray:
    return np.sqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6)


class _Operands:
    """A delta rule's inputs, each as (tokens, value heads, columns)."""

    def __init__(self, op: _Delta, c: Context) -> None:
        heads = op.heads
        q, k, v = np.split(c[op.x], np.cumsum(heads.widths[:2]), axis=1)
        sharing = heads.value_heads // heads.key_heads
        self.raw_q, self.raw_k = (x.reshape(len(x), -1, heads.key_dim).repeat(sharing, axis=1) for x in (q, k))
        self.q = self.raw_q / _length(self.raw_q) / np.sqrt(heads.key_dim)
        self.k = self.raw_k / _length(self.raw_k)
        self.v = v.reshape(len(v), -1, heads.value_dim)
        self.rate = np.exp(c.vector(op.log_rate))[:, None]
        self.log_keep = -self.rate * np.logaddexp(0, c[op.decay][..., None])
        self.keep = np.exp(self.log_keep)  # the share of S that stays
        self.beta = _sigmoid(c[op.beta][..., None])

    def error(self, t: int, state: np.ndarray) -> np.ndarray:
        """Token t's value, less what the decayed `state` (heads, key_dim, value_dim) holds under its key."""
        return self.v[t] - self.keep[t] * np.einsum("hk,hkv->hv", self.k[t], state)

    def advanced(self, t: int, state: np.ndarray) -> np.ndarray:
        """`state` after token t."""
        change = self.beta[t] * self.error(t, state)
        return self.keep[t, :, None] * state + self.k[t, :, :, None] * change[:, None]


def _delta_rule(op: ops.DeltaRule, c: Context) -> np.ndarray:
    x = _Operands(op, c)
    y = np.empty_like(x.v)
    for t, state in enumerate(_states(c, op.state, (op.heads.value_heads, op.heads.key_dim, op.heads.value_dim))):
        state[:] = x.advanced(t, state)  # in f32 after every token, wherever a step may end
        y[t] = np.einsum("hk,hkv->hv", x.q[t], state)
    return y.reshape(len(y), -1)


def _delta_rule_gradient(op: ops.DeltaRuleGradient, c: Context) -> np.ndarray:
    heads = op.heads
    x = _Operands(op, c)
    dy = c[op.dy].reshape(x.v.shape)
    dq, dk, dv, d_keep, d_beta = (np.empty_like(each) for each in (x.q, x.k, x.v, x.keep, x.beta))
    for rows in c.sequences():
        tokens = range(rows.start, rows.stop)
        states = [np.zeros((heads.value_heads, heads.key_dim, heads.value_dim))]
        for t in tokens:
            states.append(x.advanced(t, states[-1]))
        d_state = np.zeros_like(states[0])
        for t in reversed(tokens):
            after = states.pop()
            before = states[-1]
            error = x.error(t, before)
            dq[t] = np.einsum("hkv,hv->hk", after, dy[t])
            d_state += x.q[t, :, :, None] * dy[t, :, None]
            d_change = np.einsum("hk,hkv->hv", x.k[t], d_state)
            d_beta[t] = (d_change * error).sum(axis=1, keepdims=True)
            dv[t] = x.beta[t] * d_change
            dk[t] = np.einsum("hkv,hv->hk", d_state, x.beta[t] * error)
            dk[t] -= x.keep[t] * np.einsum("hkv,hv->hk", before, dv[t])
            d_state -= x.k[t, :, :, None] * dv[t, :, None]  # now that of the decayed state
            d_keep[t] = (d_state * before).sum(axis=(1, 2))[:, None]
            d_state *= x.keep[t, :, None]

    def before_norm(gradient: np.ndarray, raw: np.ndarray) -> np.ndarray:
        """From the gradient of unit vectors, by value head, to that of the key heads' own."""
        unit = raw / _length(raw)
        gradient = (gradient - unit * (gradient * unit).sum(axis=2, keepdims=True)) / _length(raw)
        return gradient.reshape(len(raw), heads.key_heads, -1, heads.key_dim).sum(axis=2)

    d_log_keep = d_keep * x.keep
    parts = [
        before_norm(dq / np.sqrt(heads.key_dim), x.raw_q),
        before_norm(dk, x.raw_k),
        dv,
        -d_log_keep * x.rate * _sigmoid(c[op.decay][..., None]),
        d_beta * x.beta * (1 - x.beta),
        d_log_keep * x.log_keep,
    ]
    return np.concatenate([part.reshape(len(dy), -1) for part in parts], axis=1)


RULES: dict[type[ops.Op], Rule] = {
    ops.CausalConv: _causal_conv,
    ops.CausalConvTransposed: _causal_conv_transposed,
    ops.CausalConvGradient: _causal_conv_gradient,
    ops.DeltaRule: _delta_rule,
    ops.DeltaRuleGradient: _delta_rule_gradient,
}
