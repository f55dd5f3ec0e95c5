"""A mixture of experts: choosing them, and the products by those chosen. routes.glsl explains picks and batches."""

from typing import Any

from ternkit.plugin import ops
from ternkit_vulkan._context import Context, Rule
from ternkit_vulkan._inputs import dequantized
from ternkit_vulkan._plan import Temporary, groups
from ternkit_vulkan._products import GRADIENT, TILE, TRANSPOSED, input_values
from ternkit_vulkan._rows import SUM
from ternkit_vulkan._shapes import shape_of

_BY_PICK, _BY_BATCH = 1, 2  # as in product.glsl
_BATCH_HEADER = 2  # words

_ByExperts = ops.ExpertMatMul | ops.ExpertMatMulTransposed | ops.ExpertMatMulGradient


def _route(op: ops.Route, c: Context) -> None:
    experts = op.logits.width
    values: dict[str, Any] = {"logits": c[op.logits], "y": c.result(op), "experts": experts}
    constants = {"THREADS": c.threads(experts), "RENORMALIZE": op.renormalize}
    c.plan.run("route", (1, c.rows), chosen=op.out.width // 2, **values, **constants)


def _route_gradient(op: ops.RouteGradient, c: Context) -> None:
    values: dict[str, Any] = {"logits": c[op.logits], "routes": c[op.routes], "dy": c[op.dy], "y": c.result(op)}
    sizes = {"experts": op.logits.width, "chosen": op.routes.width // 2}
    c.plan.run("route_gradient", c.columns(op.out.width), RENORMALIZE=op.renormalize, **values, **sizes)


def _batch_count(op: _ByExperts, c: Context, size: int) -> int:
    return c.rows * (op.routes.width // 2) // size + op.experts


def _batches(op: _ByExperts, c: Context, size: int) -> dict[str, Temporary]:
    """The step's picks in batches of up to `size`. A layer's three products share them."""
    key = (c[op.routes], op.experts, size)
    if key not in c.batches:
        count = _batch_count(op, c, size)
        results = {"batches": Temporary(4 * count * (_BATCH_HEADER + size)), "by_expert": Temporary(8 * op.experts)}
        sizes: dict[str, Any] = {"experts": op.experts, "chosen": op.routes.width // 2, "size": size}
        c.plan.run("group_picks", (op.experts,), routes=c[op.routes], batch_count=count, **sizes | results)
        c.batches[key] = results
    return c.batches[key]


def _matmul(op: ops.ExpertMatMul, c: Context) -> None:
    """Picks are grouped by expert once they outnumber the experts. Until then, few would have one in common."""
    weight = c.matrix(op.weight)
    height = weight.rows // op.experts
    chosen = op.routes.width // 2
    picks = c.rows * chosen
    shape = shape_of(c, weight, op.block, groups(picks, op.experts), height * chosen)
    values = input_values(c, op.x, weight, op.block) | shape.constants | {"all_rows": height}
    values |= {"experts": op.experts, "chosen": chosen, "sharing": chosen if op.x.width == weight.cols else 1}
    if shape.tokens == 1:
        values |= {"ROUTING": _BY_PICK, "routes": c[op.routes]}
    else:
        values |= {"ROUTING": _BY_BATCH, "batches": _batches(op, c, shape.tokens)["batches"]}
    grid = (groups(height, shape.rows), picks if shape.tokens == 1 else _batch_count(op, c, shape.tokens))
    y = c.result(op)
    for part in weight.parts:
        work = picks * part.rows * weight.cols // op.experts
        c.plan.run(shape.shader, grid, work, part_of=y, y=y, **values, **weight.operands(part))


def _transposed(op: ops.ExpertMatMulTransposed, c: Context) -> None:
    weight = c.matrix(op.weight)
    chosen = op.routes.width // 2
    picks = c.rows * chosen
    y = c.result(op)
    by_pick = y if op.out.width == chosen * weight.cols else Temporary(4 * picks * weight.cols)
    values: dict[str, Any] = {"PRODUCT": TRANSPOSED, "BY_EXPERT": True, "all_rows": weight.rows // op.experts}
    values |= {"dy": c[op.x], "y": by_pick, **_batches(op, c, TILE)}
    grid = (groups(weight.cols, TILE), _batch_count(op, c, TILE))
    for part in weight.parts:
        work = picks * part.rows * weight.cols // op.experts
        c.plan.run("gemm_backward", grid, work, **values, **weight.operands(part))
    if by_pick is not y:
        c.plan.run("elements", c.columns(weight.cols), OP=SUM, x=by_pick, y=y, width=weight.cols, terms=chosen)


def _gradient(op: ops.ExpertMatMulGradient, c: Context) -> None:
    gradient = c.matrix(op.gradient, gradient=True)
    cols = gradient.cols
    height = gradient.rows // op.experts
    chosen = op.routes.width // 2
    values: dict[str, Any] = {"PRODUCT": GRADIENT, "BY_EXPERT": True, "all_rows": height, "cols": cols}
    values |= {"sharing": chosen if op.x.width == cols else 1, "dy": c[op.dy], **_batches(op, c, TILE)}
    values["floats"] = dequantized(c, op.x, op.block, inputs=op.x.width // cols) if op.block else c[op.x]
    grid = (groups(cols, TILE), groups(height, TILE), op.experts)
    for part in gradient.parts:
        work = c.rows * chosen * part.rows * cols // op.experts
        c.plan.run("gemm_backward", grid, work, y=part.values, rows=part.rows, first_row=part.first_row, **values)


def _weighted_sum_gradient(op: ops.WeightedSumGradient, c: Context) -> None:
    chosen = op.routes.width // 2
    values: dict[str, Any] = {"x": c[op.x], "routes": c[op.routes], "dy": c[op.dy], "y": c.result(op)}
    c.plan.run("weighted_sum_gradient", (chosen, c.rows), width=op.dy.width, chosen=chosen, **values)


RULES: dict[type[ops.Op], Rule] = {
    ops.Route: _route,
    ops.RouteGradient: _route_gradient,
    ops.ExpertMatMul: _matmul,
    ops.ExpertMatMulTransposed: _transposed,
    ops.ExpertMatMulGradient: _gradient,
    ops.WeightedSumGradient: _weighted_sum_gradient,
}
