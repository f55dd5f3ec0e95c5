"""A mixture of experts: choosing them, and the products by those chosen. routes.glsl explains picks and batches."""

from typing import Any

from ternkit.plugin import ops
from ternkit_vulkan._context import Context, Rule
from ternkit_vulkan._plan import Temporary, groups
from ternkit_vulkan._products import multiply, tokens_at_once

_BY_PICK, _BY_BATCH = 1, 2  # as in product.glsl
_BATCH_HEADER = 2  # words


def _route(op: ops.Route, c: Context) -> None:
    experts = op.logits.width
    values: dict[str, Any] = {"logits": c[op.logits], "y": c.result(op), "experts": experts}
    constants = {"THREADS": c.threads(experts), "RENORMALIZE": op.renormalize}
    c.plan.run("route", (1, c.rows), chosen=op.out.width // 2, **values, **constants)


def _batches(op: ops.ExpertMatMul, c: Context, size: int, count: int) -> Temporary:
    """The step's picks in `count` batches of up to `size`. A layer's three products share them."""
    routes = c[op.routes]
    if (routes, op.experts) not in c.batches:
        batches = Temporary(4 * count * (_BATCH_HEADER + size))
        sizes = {"experts": op.experts, "chosen": op.routes.width // 2, "size": size, "batch_count": count}
        c.plan.run("group_picks", (op.experts,), routes=routes, batches=batches, **sizes)
        c.batches[routes, op.experts] = batches
    return c.batches[routes, op.experts]


def _matmul(op: ops.ExpertMatMul, c: Context) -> None:
    """Picks are grouped by expert once they outnumber the experts. Until then, few would have one in common."""
    chosen = op.routes.width // 2
    picks = c.rows * chosen
    shares_input = op.x.width == c.matrix(op.weight).cols
    sizes = {"experts": op.experts, "chosen": chosen, "sharing": chosen if shares_input else 1}
    size = tokens_at_once(groups(picks, op.experts))
    if size == 1:
        multiply(op, c, size, picks, ROUTING=_BY_PICK, routes=c[op.routes], **sizes)
    else:
        count = picks // size + op.experts
        multiply(op, c, size, count, ROUTING=_BY_BATCH, batches=_batches(op, c, size, count), **sizes)


RULES: dict[type[ops.Op], Rule] = {ops.Route: _route, ops.ExpertMatMul: _matmul}
