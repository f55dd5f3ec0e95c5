"""The products, a dispatch for each part of the weights."""

from typing import Any

from ternkit.plugin import ops, require
from ternkit_vulkan._context import Context, Rule
from ternkit_vulkan._fusion import Product
from ternkit_vulkan._inputs import function_of, is_quantized, norm_values, quantized
from ternkit_vulkan._plan import Operand, Plan, Temporary, groups
from ternkit_vulkan._shapes import own_rounding, shape_of
from ternkit_vulkan._weights import Matrix

FORWARD, TRANSPOSED, GRADIENT = range(3)  # the last two as in gemm_backward.comp
TILE = 64  # the side of a GEMM's workgroup, unless its constants say otherwise


def gemm(plan: Plan, product: int, left: Operand, **values: Any) -> None:
    """Runs one of a linear layer's three products on floats. `left` is x going forward, and otherwise dy."""
    rows = values["rows"]
    cols = values["cols"]
    tokens = plan.rows.count
    across, down = {FORWARD: (rows, tokens), TRANSPOSED: (cols, tokens), GRADIENT: (cols, rows)}[product]
    grid = (groups(across, TILE), groups(down, TILE))
    if product == FORWARD:
        plan.run("gemm", grid, rows * cols * tokens, ALIGNED=cols % 4 == 0, x=left, **values)
    else:
        plan.run("gemm_backward", grid, rows * cols * tokens, PRODUCT=product, dy=left, **values)


def input_values(c: Context, x: ops.Buffer, weight: Matrix, block: int, normed: bool = False) -> dict[str, Any]:
    """The values that give x to a forward product: as floats, which it may round for itself, or as int8.

    If `normed`, the product puts x through a norm first, so a rounding of x itself is of no use.
    """
    cols = weight.cols
    floats = {"x": c[x], "ALIGNED": cols % 4 == 0}
    if not block:
        return floats
    require(not weight.precision.is_float, "float weights take no int8 inputs")
    block = min(block, cols)
    room = own_rounding(c, cols, block)
    if room and (normed or not is_quantized(c, x, cols, block)):
        return floats | room | {"block": block}
    rounded = quantized(c, x, block, inputs=x.width // cols)
    return {"codes": rounded.codes, "steps": rounded.steps, "block": block}


def _product(op: Product, c: Context) -> None:
    product = op.product
    weight = c.matrix(product.weight)
    shape = shape_of(c, weight, product.block, c.rows, weight.rows, 2 if op.up else 1)
    values = input_values(c, op.x, weight, product.block, bool(op.norm)) | norm_values(c, op.norm) | shape.constants
    values |= {"biased": bool(product.bias), "bias": c.optional_vector(product.bias), "all_rows": weight.rows}
    values |= {"has_residual": bool(op.residual), "residual": c.optional(op.residual)}
    values["FUNCTION"] = function_of(op.activation)
    y = c.result(op)
    for number, part in enumerate(weight.parts):
        if op.up:
            up = c.matrix(op.up.weight).parts[number]
            values |= {"GATED": True, "up_words": up.words, "up_scales": up.scales}
        grid = (groups(part.rows, shape.rows), groups(c.rows, shape.tokens))
        work = part.rows * weight.cols * c.rows * (2 if op.up else 1)
        c.plan.run(shape.shader, grid, work, part_of=y, y=y, **values, **weight.operands(part))


def _transposed(op: ops.MatMulTransposed, c: Context) -> None:
    weight = c.matrix(op.weight)
    y = c.result(op)
    for part in weight.parts:
        gemm(c.plan, TRANSPOSED, c[op.x], y=y, all_rows=weight.rows, **weight.operands(part))


def _gradient(op: ops.MatMulGradient, c: Context) -> None:
    gradient = c.matrix(op.gradient, gradient=True)
    for part in gradient.parts:
        sizes = {"rows": part.rows, "cols": gradient.cols, "first_row": part.first_row, "all_rows": gradient.rows}
        gemm(c.plan, GRADIENT, c[op.dy], floats=c[op.x], y=part.values, **sizes)


def _rescore(op: ops.Rescore, c: Context) -> None:
    weight = c.matrix(op.weight)
    found = {"scores": c[op.scores], "thresholds": Temporary(4 * c.rows)}
    require(weight.precision.is_float, f"{op.weight} must hold floats to rescore a shortlist")
    c.plan.run("threshold", (1, c.rows), THREADS=c.threads(weight.rows), width=weight.rows, keep=op.keep, **found)
    values: dict[str, Any] = {"x": c[op.x], "y": c.result(op), "all_rows": weight.rows, "ALIGNED": weight.cols % 4 == 0}
    for part in weight.parts:
        c.plan.run("rescore", c.columns(part.rows), part_of=values["y"], **found, **values, **weight.operands(part))


RULES: dict[type[ops.Op], Rule] = {
    Product: _product,
    ops.MatMulTransposed: _transposed,
    ops.MatMulGradient: _gradient,
    ops.Rescore: _rescore,
}
