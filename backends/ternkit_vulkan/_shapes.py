"""Which shader runs a forward product, and how its workgroups share the work."""

import math
from dataclasses import dataclass

from ternkit.plugin import Precision
from ternkit_vulkan._context import Context
from ternkit_vulkan._plan import groups
from ternkit_vulkan._weights import UNIT, Matrix

MOST_GEMV_TOKENS = 16
_GEMV_TOKENS = 4  # at a time; it reads the weights again for the next
_GEMV_SHARED_BYTES = 4096  # beside the rounded input
_THREADS = 128  # of a product's workgroup
_LANES = 16  # as in lanes.glsl
_LARGEST_TEAM = 64


@dataclass(frozen=True)
class Shape:
    shader: str
    rows: int  # of a workgroup
    tokens: int
    constants: dict[str, int]


def _room_for(count: int) -> int:
    """Rounded up, so that most widths share a pipeline."""
    return max(64, 1 << (count - 1).bit_length())


def own_rounding(c: Context, cols: int, block: int) -> dict[str, int] | None:
    """The constants that make gemv_int8 round its own input. None unless one token's codes fit shared memory."""
    units = _room_for(groups(cols, UNIT))
    blocks = _room_for(groups(cols, block))
    fits = UNIT * units + 12 * blocks + _GEMV_SHARED_BYTES <= c.gpu.shared_bytes
    return {"ROUNDS": True, "MOST_UNITS": units, "MOST_BLOCKS": blocks} if c.rows == 1 and fits else None


def shape_of(c: Context, weight: Matrix, block: int, tokens: int, rows: int, matrices: int = 1) -> Shape:
    """For `tokens` that meet the same weights. `rows` are those of each of the `matrices` that a token meets."""
    kernel = c.kernel
    cuts = [length for length in (weight.group, block) if length < weight.cols]
    segment = math.gcd(UNIT, *cuts) if cuts else 0  # the inputs under one pair of scales; 0 for a whole row
    constants = {"RUNS": segment // 16} if block else {}
    ending = "" if not block else "_int8_dot" if kernel.int8_dot else "_int8"
    if tokens <= MOST_GEMV_TOKENS:
        own = kernel.tiles.gemv_rows
        team = _team_size(c, rows * matrices, weight.cols) if block and not segment else _LANES
        size = 1 if tokens == 1 else _GEMV_TOKENS
        constants |= {"TOKENS": size, "ROWS": own, "TEAM_SIZE": team}
        return Shape(f"gemv{ending}", _THREADS // team * own // matrices, size, constants)
    fragments = c.gpu.fragments
    if fragments and kernel.int8_matrices and block and segment % fragments.int8_terms == 0:
        return _on_matrices(c, "matrix_int8", constants | {"K": fragments.int8_terms})
    if fragments and kernel.f16_matrices and weight.precision is Precision.F16:
        return _on_matrices(c, "matrix_f16", {"K": fragments.f16_terms})
    return _tiled(f"gemm{ending}", kernel.tiles.gemm, constants)


def _team_size(c: Context, rows: int, cols: int) -> int:
    """The threads that share a row's integer sum: more of them where the rows are too few to fill a GPU."""
    tiles = c.kernel.tiles
    team = _LANES
    while team < min(_LARGEST_TEAM, cols / UNIT) and rows * team < tiles.gemv_groups * tiles.gemv_rows * _THREADS:
        team *= 2
    return team


def _tiled(shader: str, tile: str, constants: dict[str, int]) -> Shape:
    rows, tokens = map(int, tile.split("x"))
    return Shape(shader, rows, tokens, constants | {"TILE_ROWS": rows, "TILE_TOKENS": tokens})


def _on_matrices(c: Context, shader: str, constants: dict[str, int]) -> Shape:
    """The subgroups share the tile as a grid that is about square, and that fits the smallest tile."""
    fragments = c.gpu.fragments
    assert fragments
    subgroups = _THREADS // c.gpu.subgroup_size
    across = min(1 << subgroups.bit_length() // 2, 64 // fragments.rows)
    down = min(subgroups // across, 64 // fragments.tokens)
    grid = {"SUBGROUPS_ACROSS": subgroups // down, "SUBGROUPS_DOWN": down}
    return _tiled(shader, c.kernel.tiles.matrix, constants | grid | {"M": fragments.tokens, "N": fragments.rows})
