"""The products, a dispatch for each part of the weights."""

import math
from typing import Any

from ternkit.plugin import ops, require
from ternkit_vulkan._context import Context, Rule
from ternkit_vulkan._plan import Operand, Plan, Temporary, groups
from ternkit_vulkan._rows import quantized
from ternkit_vulkan._weights import UNIT

FORWARD, TRANSPOSED, GRADIENT = range(3)  # as in gemm.comp
_MOST_NARROW = 16  # tokens; a GEMV takes 4 at a time, and reads the weights again for the next
_NARROW_ROWS = 16
_NARROW_TOKENS = 4
_TILE = 64


def gemm(plan: Plan, product: int, **values: Any) -> None:
    rows = values["rows"]
    cols = values["cols"]
    tokens = plan.window.rows
    across, down = {FORWARD: (rows, tokens), TRANSPOSED: (cols, tokens), GRADIENT: (cols, rows)}[product]
    aligned = cols % 4 == 0 and product == FORWARD  # the others read single values
    plan.run("gemm", (groups(across, _TILE), groups(down, _TILE)), PRODUCT=product, ALIGNED=aligned, **values)


def _matmul(op: ops.MatMul, c: Context) -> None:
    weight = c.matrix(op.weight)
    cols = weight.cols
    narrow = c.rows <= _MOST_NARROW
    values: dict[str, Operand | int | None] = {"all_rows": weight.rows, "biased": bool(op.bias)}
    if op.block:
        require(not weight.precision.is_float, f"float weight {op.weight} takes no int8 inputs")
        coded = quantized(c, op.x, op.block)
        cuts = [size for size in (weight.group, op.block) if size < cols]
        runs = math.gcd(UNIT, *cuts) // 16 if cuts else 0
        values |= {"codes": coded.codes, "steps": coded.steps, "block": coded.block, "RUNS": runs}
        suffix = "_int8_dot" if c.int8_dot else "_int8"
    else:
        values |= {"x": c[op.x], "ALIGNED": cols % 4 == 0}
        suffix = ""
    values |= {"bias": c.optional_vector(op.bias), "y": c.result(op)}
    for part in weight.parts:
        if narrow:
            tokens = 1 if c.rows == 1 else _NARROW_TOKENS
            grid = (groups(part.rows, _NARROW_ROWS), groups(c.rows, tokens))
            c.plan.run(f"gemv{suffix}", grid, TOKENS=tokens, **values, **weight.operands(part))
        else:
            grid = (groups(part.rows, _TILE), groups(c.rows, _TILE))
            c.plan.run(f"gemm{suffix}", grid, **values, **weight.operands(part))


def _transposed(op: ops.MatMulTransposed, c: Context) -> None:
    weight = c.matrix(op.weight)
    y = c.result(op)
    for part in weight.parts:
        gemm(c.plan, TRANSPOSED, x=c[op.x], y=y, all_rows=weight.rows, **weight.operands(part))


def _gradient(op: ops.MatMulGradient, c: Context) -> None:
    gradient = c.matrix(op.gradient, gradient=True)
    for part in gradient.parts:
        sizes = {"rows": part.rows, "cols": gradient.cols, "first_row": part.first_row, "all_rows": gradient.rows}
        gemm(c.plan, GRADIENT, x=c[op.dy], floats=c[op.x], y=part.values, **sizes)


def _rescore(op: ops.Rescore, c: Context) -> None:
    weight = c.matrix(op.weight)
    found = {"scores": c[op.scores], "thresholds": Temporary(4 * c.rows)}
    require(weight.precision.is_float, f"{op.weight} must hold floats to rescore a shortlist")
    c.plan.run("threshold", (1, c.rows), THREADS=c.threads(weight.rows), width=weight.rows, keep=op.keep, **found)
    values: dict[str, Any] = {"x": c[op.x], "y": c.result(op), "all_rows": weight.rows, "ALIGNED": weight.cols % 4 == 0}
    for part in weight.parts:
        c.plan.run("rescore", c.columns(part.rows), **found, **values, **weight.operands(part))


RULES: dict[type[ops.Op], Rule] = {
    ops.MatMul: _matmul,
    ops.MatMulTransposed: _transposed,
    ops.MatMulGradient: _gradient,
    ops.Rescore: _rescore,
}
