"""Attention, over the whole sequence or a window of it, and its gradient."""

from dataclasses import replace
from typing import Any

from ternkit.plugin import ops, require
from ternkit_vulkan._cache import TILE
from ternkit_vulkan._context import Context, Rule
from ternkit_vulkan._fusion import Attending
from ternkit_vulkan._plan import Temporary, groups, spans
from ternkit_vulkan._shapes import MOST_GEMV_TOKENS
from ternkit_vulkan._weights import FORMATS

_SPLITS = 16  # as in shares.glsl
_JOINING_TOKENS = 128  # from this many on, the tokens alone give a GPU enough workgroups
_SHARE_BYTES = 64 << 20  # of the partial results that are held at a time
_MOST_ITERATIONS = 65535  # of a thread's loops, on a device that cuts them
_NO_WINDOW = 1 << 30

_Backward = ops.AttentionGradient | ops.WindowAttentionGradient


def _head_values(op: Attending, c: Context) -> dict[str, Any]:
    """The values of heads.glsl and cache.glsl that are the same for each part of the cache."""
    assert c.cache
    size = op.attention.head_dim
    values: dict[str, Any] = {"head_dim": size, "ALIGNED": size % 4 == 0, "FORMAT": FORMATS[c.cache.shape.precision]}
    values |= {"queries": c[op.queries], "keys": c[op.keys], "values": c[op.values], "kv_heads": op.keys.width // size}
    if op.table:
        values |= {"turned": op.table.width, "table": c[op.table], "direction": 1}
    if op.query_norm and op.key_norm:
        gains = {"query_gain": c.vector(op.query_norm.gain), "key_gain": c.vector(op.key_norm.gain)}
        values |= {"NORMED": True, "epsilon": op.key_norm.epsilon, **gains}
    return values | {"query_scale": op.query_scale}


def _shared_bytes(head_dim: int, tokens: int, stores: bool) -> int:
    """Of attention.comp."""
    quads = groups(head_dim, 4 * TILE) * TILE
    return 64 * quads * tokens + 128 * (quads if stores else 1) + 544 * tokens


def _tokens_at_once(c: Context, head_dim: int) -> int:
    """The few tokens of a decode step are mostly of different sequences, and so have no keys in common."""
    tokens: int = c.kernel.tiles.attention_tokens if c.rows > MOST_GEMV_TOKENS else 1
    while tokens and _shared_bytes(head_dim, tokens, stores=False) > c.gpu.shared_bytes:
        tokens //= 2
    require(tokens, f"heads of {head_dim} are too large for the shared memory of {c.gpu.name}")
    return tokens


def _attention(op: Attending, c: Context) -> None:
    assert c.cache
    attention = op.attention
    windowed = isinstance(attention, ops.WindowAttention)
    kept = c.cache.storage.rings if windowed else c.cache.storage.whole
    size = attention.head_dim
    quads = groups(size, 4)
    heads = op.queries.width // size
    window = getattr(attention, "window", _NO_WINDOW)
    values = _head_values(op, c) | {"tiles": kept.tiles}
    parts = [
        (tracks.region, {"first_track": tracks.first, "tracks": tracks.count})
        for tracks in kept.layers[attention.layer]
    ]
    stores = c.rows == 1 and _shared_bytes(size, 1, stores=True) <= c.gpu.shared_bytes
    for region, part in [] if stores else parts:
        c.plan.run("cache_store", c.columns(values["kv_heads"] * quads, 64), new_cache=region, **values, **part)

    tokens = _tokens_at_once(c, size)
    values |= {"TOKENS": tokens, "STORES": stores, "OWN_QUADS": groups(quads, TILE)}
    values |= {"heads": heads, "window": window, "factor": size**-0.5}
    values |= {"sloped": attention.slopes is not None, "slopes": c.constant(attention, attention.slopes)}

    def attend(splits: int, **result: Any) -> None:
        grid = (groups(heads, 4), groups(c.rows, tokens), splits)
        work = 2 * c.rows * op.queries.width * min(window, kept.tiles * TILE) // len(parts)
        whole = object()
        for region, part in parts:
            caches = {"cache": region, "new_cache": region if stores else None}
            c.plan.run("attention", grid, work, part_of=whole, **values | caches | part | result)

    y = c.result(op)
    iterations = tokens * (kept.tiles + 1) * (quads + 2 * TILE + 8)  # at most, of a thread that takes all splits
    if c.rows >= _JOINING_TOKENS and not (c.gpu.cuts_loops and iterations >= _MOST_ITERATIONS):
        attend(1, JOINS=True, y=y)
        return
    splits = _SPLITS if windowed else min(kept.tiles, _SPLITS)
    rows = c.plan.rows
    row_bytes = 16 * heads * splits * (quads + 1)
    most = max(1, min(_SHARE_BYTES, c.gpu.binding_bytes) // row_bytes)
    shares = Temporary(min(most, rows.count) * row_bytes)
    for first, count in spans(rows.count, most):
        c.plan.rows = replace(rows, first=first, count=count)
        attend(splits, shares=shares)
        sizes = {"head_dim": size, "heads": heads, "splits": splits, "window": window}
        c.plan.run("attention_join", c.columns(heads * quads, 64), shares=shares, y=y, **sizes)
    c.plan.rows = rows


def _gradient(op: _Backward, c: Context) -> None:
    size = op.head_dim
    heads = op.queries.width // size
    kv_heads = op.keys.width // size
    window = getattr(op, "window", _NO_WINDOW)
    longest = min(c.rows, c.cache.shape.capacity) if c.cache else c.rows
    seen = min(longest, window)
    iterations = heads // kv_heads * groups(seen, TILE) * (size // 4 + 48)  # at most, in the pass KEYS
    require(
        not c.gpu.cuts_loops or iterations < _MOST_ITERATIONS,
        f"{c.gpu.name} cuts long loops short, so it cannot train on {longest} tokens a sequence; lower --context",
    )
    values: dict[str, Any] = {"queries": c[op.queries], "keys": c[op.keys], "values": c[op.values], "dy": c[op.dy]}
    values |= {"head_dim": size, "heads": heads, "kv_heads": kv_heads, "window": window, "factor": size**-0.5}
    values |= {"SLOPED": op.slopes is not None, "slopes": c.constant(op, op.slopes), "ALIGNED": size % 4 == 0}
    values |= {"OWN_QUADS": groups(size, 4 * TILE), "sums": Temporary(8 * c.rows * heads)}
    y = c.result(op)
    work = 2 * c.rows * op.queries.width * seen
    for number, count in enumerate((heads, heads, kv_heads)):
        c.plan.run("attention_gradient", (count, c.rows), work, PASS=number, y=y if number else None, **values)


RULES: dict[type[ops.Op], Rule] = {
    Attending: _attention,
    ops.AttentionGradient: _gradient,
    ops.WindowAttentionGradient: _gradient,
}
