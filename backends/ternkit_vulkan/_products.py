"""The products, a dispatch for each part of the weights."""

import math
from typing import Any

import numpy as np

from ternkit.plugin import Backend, Precision, Program, Scales, Step, Tensor, ops, require
from ternkit_vulkan._context import Context, Rule
from ternkit_vulkan._plan import Plan, Temporary, groups
from ternkit_vulkan._rows import quantized
from ternkit_vulkan._weights import UNIT

FORWARD, TRANSPOSED, GRADIENT = range(3)  # as in gemm.comp
_GEMV_ROWS = 16  # of a workgroup
_GEMV_TOKENS = 4  # at a time; it reads the weights again for the next
_MOST_GEMV_TOKENS = 16
_TILE = 64  # the side of a GEMM's workgroup


def gemm(plan: Plan, product: int, **values: Any) -> None:
    rows = values["rows"]
    cols = values["cols"]
    tokens = plan.rows.count
    across, down = {FORWARD: (rows, tokens), TRANSPOSED: (cols, tokens), GRADIENT: (cols, rows)}[product]
    aligned = cols % 4 == 0 and product == FORWARD  # the others read single values
    plan.run("gemm", (groups(across, _TILE), groups(down, _TILE)), PRODUCT=product, ALIGNED=aligned, **values)


def tokens_at_once(tokens: int) -> int:
    """How many of so many tokens, which meet the same weights, a workgroup should take."""
    return 1 if tokens == 1 else _GEMV_TOKENS if tokens <= _MOST_GEMV_TOKENS else _TILE


def multiply(op: ops.MatMul | ops.ExpertMatMul, c: Context, size: int, runs: int, /, **values: Any) -> None:
    """Runs a forward product on `runs` runs of `size` tokens. `values` are further ones of product.glsl."""
    weight = c.matrix(op.weight)
    cols = weight.cols
    height = weight.rows // values.get("experts", 1)
    name = "gemm" if size == _TILE else "gemv"
    if op.block:
        require(not weight.precision.is_float, f"float weight {op.weight} takes no int8 inputs")
        x = quantized(c, op.x, op.block, inputs=op.x.width // cols)
        cuts = [length for length in (weight.group, op.block) if length < cols]
        segment = math.gcd(UNIT, *cuts) // 16 if cuts else 0
        values |= {"codes": x.codes, "steps": x.steps, "block": x.block, "RUNS": segment}
        name += "_int8_dot" if c.int8_dot else "_int8"
    else:
        values |= {"x": c[op.x], "ALIGNED": cols % 4 == 0}
    values |= {"all_rows": height, "y": c.result(op), "TOKENS": None if size == _TILE else size}
    for part in weight.parts:
        rows = height if isinstance(op, ops.ExpertMatMul) else part.rows
        grid = (groups(rows, _TILE if size == _TILE else _GEMV_ROWS), runs)
        c.plan.run(name, grid, **values, **weight.operands(part))


def _matmul(op: ops.MatMul, c: Context) -> None:
    size = tokens_at_once(c.rows)
    multiply(op, c, size, groups(c.rows, size), biased=bool(op.bias), bias=c.vector(op.bias) if op.bias else None)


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


def sums_are_right(backend: Backend) -> bool:
    """Checks one integer product against numpy. A driver that miscompiles it would just write worse text."""
    random = np.random.default_rng(0)
    codes = random.integers(-1, 2, (19, 1100), np.int8)
    x = random.integers(-127, 128, (1, 1100))
    x[0, 0] = 127  # which makes the inputs' scale 1
    weight = Tensor.from_codes(Precision.T1_58, codes, Scales(np.ones((1, 1), np.float32), 1100))
    given = ops.Buffer("x", 1100)
    product = ops.MatMul(ops.Buffer("y", 19), given, "weight", None, 1100)
    executable = backend.compile(Program((product,), {"weight": weight}, (given,), product.out))
    return np.array_equal(executable.run(Step.of_rows(x), None), x @ codes.T)


RULES: dict[type[ops.Op], Rule] = {
    ops.MatMul: _matmul,
    ops.MatMulTransposed: _transposed,
    ops.MatMulGradient: _gradient,
    ops.Rescore: _rescore,
}
