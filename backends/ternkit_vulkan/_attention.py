"""Attention, over the whole sequence or a window of it, and its gradient."""

from dataclasses import replace
from typing import Any

from ternkit.plugin import ops, require
from ternkit_vulkan._cache import TILE
from ternkit_vulkan._context import Context, Rule
from ternkit_vulkan._plan import Temporary, groups, spans
from ternkit_vulkan._weights import FORMATS

_MOST_SPLITS = 16  # workgroups that share a token's keys; changing it changes the order of the sums
_SHARE_BYTES = 64 << 20  # of the partial results that are held at a time
_MOST_ITERATIONS = 65535  # of a thread's loops, on a device that cuts them
_NO_WINDOW = 1 << 30

_Forward = ops.Attention | ops.WindowAttention
_Backward = ops.AttentionGradient | ops.WindowAttentionGradient


def _shared_values(op: _Forward | _Backward, c: Context) -> dict[str, Any]:
    size = op.head_dim
    return {
        "queries": c[op.queries],
        "slopes": c.constant(op, op.slopes),
        "SLOPED": op.slopes is not None,
        "OWN_QUADS": groups(size, 4 * TILE),
        "ALIGNED": size % 4 == 0,
        "head_dim": size,
        "heads": op.queries.width // size,
        "kv_heads": op.keys.width // size,
        "factor": size**-0.5,
        "window": getattr(op, "window", _NO_WINDOW),
    }


def _attention(op: _Forward, c: Context) -> None:
    assert c.cache
    kept = c.cache.storage.rings if isinstance(op, ops.WindowAttention) else c.cache.storage.whole
    shared = _shared_values(op, c)
    quads = groups(op.head_dim, 4)
    heads = shared["heads"]
    window = shared["window"]
    # A window may begin and end in the same tile of a ring, which then counts twice.
    seen = groups(window - 1, TILE) + 1 if isinstance(op, ops.WindowAttention) else kept.tiles
    splits = min(seen, _MOST_SPLITS)
    layout = {"tiles": kept.tiles, "FORMAT": FORMATS[c.cache.shape.precision]}
    parts: list[dict[str, Any]] = [
        {"cache": tracks.region, "first_track": tracks.first, "tracks": tracks.count, **layout}
        for tracks in kept.layers[op.layer]
    ]
    sizes = {key: shared[key] for key in ("head_dim", "kv_heads", "ALIGNED")}
    grid = c.columns(shared["kv_heads"] * quads, 64)
    for part in parts:
        c.plan.run("cache_store", grid, keys=c[op.keys], values=c[op.values], **sizes, **part)

    whole = c.plan.rows
    y = c.result(op)
    row_bytes = 16 * heads * splits * (quads + 1)
    most = max(1, min(_SHARE_BYTES, c.gpu.binding_bytes) // row_bytes)
    shares = Temporary(min(most, whole.count) * row_bytes)
    for first, count in spans(whole.count, most):
        c.plan.rows = replace(whole, first=first, count=count)
        for part in parts:
            c.plan.run("attention", (groups(heads, 4), c.rows, splits), shares=shares, splits=splits, **shared, **part)
        grid = c.columns(heads * quads, 64)
        sizes = {"head_dim": op.head_dim, "heads": heads, "splits": splits, "window": window}
        c.plan.run("attention_join", grid, shares=shares, y=y, **sizes)
    c.plan.rows = whole


def _gradient(op: _Backward, c: Context) -> None:
    shared = _shared_values(op, c)
    heads = shared["heads"]
    kv_heads = shared["kv_heads"]
    longest = min(c.rows, c.cache.shape.capacity) if c.cache else c.rows
    seen = min(longest, shared["window"])
    iterations = heads // kv_heads * groups(seen, TILE) * (op.head_dim // 4 + 48)  # at most, in the pass KEYS
    require(
        not c.gpu.cuts_loops or iterations < _MOST_ITERATIONS,
        f"{c.gpu.name} cuts long loops short, so it cannot train on {longest} tokens a sequence; lower --context",
    )
    shared |= {"keys": c[op.keys], "values": c[op.values], "dy": c[op.dy], "sums": Temporary(8 * c.rows * heads)}
    y = c.result(op)
    for number, count in enumerate((heads, heads, kv_heads)):
        c.plan.run("attention_gradient", (count, c.rows), PASS=number, y=y if number else None, **shared)


RULES: dict[type[ops.Op], Rule] = {
    ops.Attention: _attention,
    ops.WindowAttention: _attention,
    ops.AttentionGradient: _gradient,
    ops.WindowAttentionGradient: _gradient,
}
