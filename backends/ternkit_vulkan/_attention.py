"""Attention and its gradient."""

from dataclasses import replace
from typing import Any

from ternkit.plugin import ops, require
from ternkit_vulkan._cache import TILE
from ternkit_vulkan._context import Context, Rule
from ternkit_vulkan._plan import Temporary, groups
from ternkit_vulkan._weights import FORMATS

_MOST_SPLITS = 16  # changing it changes the order of the sums
_SHARE_BYTES = 64 << 20  # of the partial results that are held at a time
_MOST_TURNS = 65535  # of a thread's loops, on a device that cuts them


def _shared(op: ops.Attention | ops.AttentionGradient, c: Context) -> dict[str, Any]:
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
    }


def _attention(op: ops.Attention, c: Context) -> None:
    assert c.cache
    plan = c.plan
    storage = c.cache.storage
    shared = _shared(op, c)
    quads = groups(op.head_dim, 4)
    heads = shared["heads"]
    splits = min(storage.tiles, _MOST_SPLITS)
    layout = {"tiles": storage.tiles, "FORMAT": FORMATS[storage.form.precision]}
    parts: list[dict[str, Any]] = [
        {"cache": tracks.region, "first_track": tracks.first, "tracks": tracks.count, **layout}
        for tracks in storage.layers[op.layer]
    ]
    for part in parts:
        sizes = {key: shared[key] for key in ("head_dim", "kv_heads", "ALIGNED")}
        grid = c.columns(shared["kv_heads"] * quads, 64)
        plan.run("cache_store", grid, keys=c[op.keys], values=c[op.values], **sizes, **part)

    whole = plan.window
    y = c.result(op)
    row_bytes = 16 * heads * splits * (quads + 1)
    step = max(1, min(_SHARE_BYTES, c.gpu.binding_bytes) // row_bytes)
    shares = Temporary(min(step, whole.rows) * row_bytes)
    for first in range(0, whole.rows, step):
        plan.window = replace(whole, first=first, rows=min(step, whole.rows - first))
        for part in parts:
            plan.run("attention", (groups(heads, 4), c.rows, splits), shares=shares, splits=splits, **shared, **part)
        grid = c.columns(heads * quads, 64)
        plan.run("attention_join", grid, shares=shares, y=y, head_dim=op.head_dim, heads=heads, splits=splits)
    plan.window = whole


def _gradient(op: ops.AttentionGradient, c: Context) -> None:
    shared = _shared(op, c)
    gpu = c.gpu
    heads = shared["heads"]
    kv_heads = shared["kv_heads"]
    longest = min(c.rows, c.cache.shape.capacity) if c.cache else c.rows
    turns = heads // kv_heads * groups(longest, TILE) * (op.head_dim // 4 + 48)  # at most, in the pass for the keys
    require(
        not gpu.cuts_loops or turns < _MOST_TURNS,
        f"{gpu.name} cuts long loops short, so it cannot train on {longest} tokens a sequence; lower --context",
    )
    shared |= {"keys": c[op.keys], "values": c[op.values], "dy": c[op.dy], "sums": Temporary(8 * c.rows * heads)}
    y = c.result(op)
    for number, count in enumerate((heads, heads, kv_heads)):
        c.plan.run("attention_gradient", (count, c.rows), PASS=number, y=y if number else None, **shared)


RULES: dict[type[ops.Op], Rule] = {ops.Attention: _attention, ops.AttentionGradient: _gradient}
