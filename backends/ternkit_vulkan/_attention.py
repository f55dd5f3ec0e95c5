"""Attention, over the whole sequence or a window of it, and its gradient."""

from dataclasses import replace
from typing import Any

from ternkit.plugin import ops, require
from ternkit_vulkan._cache import TILE, KeysAndValues, Tracks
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


def _attend(op: Attending, c: Context, kept: KeysAndValues, splits: int, values: dict[str, Any]) -> None:
    """Runs attention.comp on each part of the cache. The parts have different heads or sequences."""
    grid = (groups(values["heads"], 4), groups(c.rows, values["TOKENS"]), splits)
    parts = kept.layers[op.attention.layer]
    work = 2 * c.rows * op.queries.width * min(values["window"], kept.tiles * TILE) // len(parts)
    whole = object()
    for tracks in parts:
        own = _part_values(tracks, stores=values["STORES"]) | {"cache": tracks.region}
        c.plan.run("attention", grid, work, part_of=whole, **values, **own)


def _part_values(tracks: Tracks, stores: bool) -> dict[str, Any]:
    return {"first_track": tracks.first, "tracks": tracks.count, "new_cache": tracks.region if stores else None}


def _attend_by_splits(op: Attending, c: Context, kept: KeysAndValues, values: dict[str, Any]) -> None:
    """Each split has its own workgroups, and a second dispatch joins their shares."""
    splits = _SPLITS if isinstance(op.attention, ops.WindowAttention) else min(kept.tiles, _SPLITS)
    sizes = {name: values[name] for name in ("head_dim", "heads", "window")}
    quads = groups(sizes["head_dim"], 4)
    row_bytes = 16 * sizes["heads"] * splits * (quads + 1)
    most = max(1, min(_SHARE_BYTES, c.gpu.binding_bytes) // row_bytes)
    rows = c.plan.rows
    shares = Temporary(min(most, rows.count) * row_bytes)
    y = c.result(op)
    for first, count in spans(rows.count, most):
        c.plan.rows = replace(rows, first=first, count=count)
        _attend(op, c, kept, splits, values | {"shares": shares})
        c.plan.run("attention_join", c.columns(sizes["heads"] * quads, 64), shares=shares, y=y, splits=splits, **sizes)
    c.plan.rows = rows


def _attention(op: Attending, c: Context) -> None:
    assert c.cache
    attention = op.attention
    kept = c.cache.storage.rings if isinstance(attention, ops.WindowAttention) else c.cache.storage.whole
    size = attention.head_dim
    quads = groups(size, 4)
    values = _head_values(op, c) | {"tiles": kept.tiles}
    stores = c.rows == 1 and _shared_bytes(size, 1, stores=True) <= c.gpu.shared_bytes
    if not stores:
        grid = c.columns(values["kv_heads"] * quads, 64)
        for tracks in kept.layers[attention.layer]:
            c.plan.run("cache_store", grid, **values, **_part_values(tracks, stores=True))

    tokens = _tokens_at_once(c, size)
    values |= {"TOKENS": tokens, "STORES": stores, "OWN_QUADS": groups(quads, TILE), "factor": size**-0.5}
    values |= {"heads": op.queries.width // size, "window": getattr(attention, "window", _NO_WINDOW)}
    values |= {"sloped": attention.slopes is not None, "slopes": c.constant(attention, attention.slopes)}
    iterations = tokens * (kept.tiles + 1) * (quads + 2 * TILE + 8)  # at most, of a thread that takes all splits
    if c.rows >= _JOINING_TOKENS and not (c.gpu.cuts_loops and iterations >= _MOST_ITERATIONS):
        _attend(op, c, kept, 1, values | {"JOINS": True, "y": c.result(op)})
    else:
        _attend_by_splits(op, c, kept, values)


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
