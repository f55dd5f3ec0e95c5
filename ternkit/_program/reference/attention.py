"""Attention, over the whole sequence or a window of it, and its gradient."""

import numpy as np

from ternkit._program import ops
from ternkit._program.reference.forward import Context, Rule, to_precision

_Forward = ops.Attention | ops.WindowAttention
_Backward = ops.AttentionGradient | ops.WindowAttentionGradient


def _window(op: _Forward | _Backward) -> int:
    """The most keys that a token sees."""
    return op.window if isinstance(op, ops.WindowAttention | ops.WindowAttentionGradient) else 1 << 30


def _weights(op: _Forward | _Backward, queries: np.ndarray, keys: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """The softmax (heads, tokens, keys) of queries (heads, tokens, head_dim) and keys (heads, keys, head_dim).

    `distance` (tokens, keys) is each query's position minus each key's.
    """
    scores = queries @ keys.mT / np.sqrt(op.head_dim)
    if op.slopes is not None:
        scores -= op.slopes[:, None, None] * distance
    scores[:, (distance < 0) | (distance >= _window(op))] = -np.inf
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    return weights / weights.sum(axis=2, keepdims=True)


def _attention(op: _Forward, c: Context) -> np.ndarray:
    assert c.cache
    step = c.step
    by_head = (len(step.ids), -1, op.head_dim)
    stored = (c.cache.rings if isinstance(op, ops.WindowAttention) else c.cache.whole)[:, op.layer]
    held = stored.shape[2]  # positions; only a ring is ever too short for the sequence
    for array, new in zip(stored, (op.keys, op.values), strict=True):
        array[step.slots, step.positions % held] = to_precision(c[new], c.cache.precision, op.head_dim).reshape(by_head)
    queries = c[op.queries].reshape(by_head).transpose(1, 0, 2)  # (heads, tokens, head_dim)
    heads_per_kv = op.queries.width // op.keys.width
    mixed = np.empty_like(queries)
    for slot in np.unique(step.slots):
        in_slot = step.slots == slot
        positions = step.positions[in_slot]
        seen = np.arange(max(0, positions[0] + 1 - _window(op)), positions[-1] + 1)
        keys, values = stored[:, slot, seen % held].transpose(0, 2, 1, 3).repeat(heads_per_kv, axis=1).astype(float)
        mixed[:, in_slot] = _weights(op, queries[:, in_slot], keys, positions[:, None] - seen) @ values
    return mixed.transpose(1, 0, 2).reshape(len(step.ids), -1)


def _attention_gradient(op: _Backward, c: Context) -> np.ndarray:
    heads_per_kv = op.queries.width // op.keys.width
    results = []
    by_head = [c[x].reshape(len(c.step.ids), -1, op.head_dim).transpose(1, 0, 2) for x in op.reads]
    for rows in c.sequences():
        positions = c.step.positions[rows]
        q, k, v, dy = (x[:, rows] for x in by_head)  # (heads or kv_heads, tokens, head_dim)
        k = k.repeat(heads_per_kv, axis=0)
        v = v.repeat(heads_per_kv, axis=0)
        weights = _weights(op, q, k, positions[:, None] - positions)
        d_weights = dy @ v.mT
        d_scores = weights * (d_weights - (weights * d_weights).sum(axis=2, keepdims=True)) / np.sqrt(op.head_dim)
        shared = (x.reshape(-1, heads_per_kv, *x.shape[1:]).sum(axis=1) for x in (d_scores.mT @ q, weights.mT @ dy))
        results.append(np.concatenate([d_scores @ k, *shared]).transpose(1, 0, 2).reshape(len(positions), -1))
    return np.concatenate(results)


RULES: dict[type[ops.Op], Rule] = {
    ops.Attention: _attention,
    ops.WindowAttention: _attention,
    ops.AttentionGradient: _attention_gradient,
    ops.WindowAttentionGradient: _attention_gradient,
}
