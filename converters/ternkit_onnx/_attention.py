"""A decoder's inputs, and attention over its cache. Names and shapes are those of Optimum's exports."""

import numpy as np
from onnx import TensorProto

from ternkit.plugin import ops
from ternkit_onnx._graph import Graph

IDS = "input_ids"
MASK = "attention_mask"
POSITIONS = "position_ids"
PAST = "past_key_values"
PRESENT = "present"
AnyAttention = ops.Attention | ops.WindowAttention
_MASKED = -1e30  # with -inf, a row of padding would give NaN


def declare_inputs(g: Graph) -> None:
    for name, length in ((IDS, "sequence"), (MASK, "total"), (POSITIONS, "sequence")):
        g.input(name, TensorProto.INT64, "batch", length)


def in_sequences(g: Graph, x: str, *shape: int, out: str | None = None) -> str:
    """(tokens, width) to (batch, sequence, *shape)."""
    return g("Reshape", x, g("Concat", g("Shape", IDS), shape, axis=0), out=out)


def _distances(g: Graph) -> str:
    """(sequence, total): how far each key lies behind each query."""
    zero = np.array(0, np.int64)
    one = np.array(1, np.int64)
    new, total = (g("Gather", g("Shape", name), one) for name in (IDS, MASK))
    queries = g("Unsqueeze", g("Range", g("Sub", total, new), total, one), [1])
    return g("Cast", g("Sub", queries, g("Range", zero, total, one)), to=TensorProto.FLOAT)


def _append_to_cache(g: Graph, op: AnyAttention, layer: int, new: str, kind: str) -> str:
    """The cached keys or values followed by the new ones: (batch, kv_heads, 1, total, head_dim)."""
    heads = op.keys.width // op.head_dim
    past = g.input(f"{PAST}.{layer}.{kind}", TensorProto.FLOAT, "batch", heads, "past", op.head_dim)
    present = g.output(f"{PRESENT}.{layer}.{kind}", "batch", heads, "total", op.head_dim)
    by_head = g("Transpose", in_sequences(g, new, heads, op.head_dim), perm=[0, 2, 1, 3])
    return g("Unsqueeze", g("Concat", past, by_head, axis=2, out=present), [2])


def attend(g: Graph, op: AnyAttention, layer: int, queries: str, keys: str, values: str) -> str:
    """Attention in the graph's `layer`. A window only masks keys: the cache keeps them all, so one mask fits all."""
    heads = op.keys.width // op.head_dim
    group = op.queries.width // op.keys.width  # query heads for each key-value head
    keys = _append_to_cache(g, op, layer, keys, "key")
    values = _append_to_cache(g, op, layer, values, "value")
    queries = in_sequences(g, g("Mul", queries, op.head_dim**-0.5), heads, group, op.head_dim)
    queries = g("Transpose", queries, perm=[0, 2, 3, 1, 4])  # (batch, kv_heads, group, sequence, head_dim)
    scores = g("MatMul", queries, g("Transpose", keys, perm=[0, 1, 2, 4, 3]))  # (..., sequence, total)
    if op.slopes is not None:
        scores = g("Sub", scores, g("Mul", _distances(g), op.slopes.reshape(heads, group, 1, 1)))
    real = g("Unsqueeze", g("Cast", MASK, to=TensorProto.BOOL), [1, 2, 3])
    visible = g("And", real, g("GreaterOrEqual", _distances(g), 0.0))
    if isinstance(op, ops.WindowAttention):
        visible = g("And", visible, g("Less", _distances(g), float(op.window)))
    weights = g("Softmax", g("Add", scores, g("Where", visible, 0.0, _MASKED)), axis=-1)
    return g("Reshape", g("Transpose", g("MatMul", weights, values), perm=[0, 3, 1, 2, 4]), [-1, op.out.width])
