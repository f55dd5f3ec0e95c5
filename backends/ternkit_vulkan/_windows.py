"""Convolution and pooling. A convolution is one of the usual products, with a row for each position of each image."""

import math
from typing import Any

from ternkit.plugin import ops, require
from ternkit_vulkan import _products
from ternkit_vulkan._context import Context, Rule
from ternkit_vulkan._fusion import Product
from ternkit_vulkan._plan import TOKENS, Grid, RowRange, Temporary

_COUNT, _UNFOLD, _FOLD, _POOL, _POOL_GRADIENT = range(5)  # as in windows.comp
_MOST_TERMS = 1 << 17  # of a weight's gradient, which is one loop in a shader, on a device that cuts loops


def _run(c: Context, kind: int, grid: Grid, w: ops.Window, **values: Any) -> None:
    names = "height width channels kernel_y kernel_x stride_y stride_x padding_y padding_x down across"
    sizes = zip(names.split(), (*w.image, *w.kernel, *w.stride, *w.padding, *w.positions), strict=True)
    c.plan.run("windows", grid, OP=kind, **dict(sizes), **values)


def _im2col(c: Context, x: ops.Buffer, w: ops.Window) -> ops.Buffer:
    patches = ops.Buffer("patches", w.patch)
    width = math.prod(w.positions) * w.patch
    c.buffers[patches] = Temporary(4 * c.rows * width)
    _run(c, _UNFOLD, c.columns(width), w, x=c[x], y=c[patches])
    return patches


def _multiply(c: Context, w: ops.Window, product: ops.Op) -> None:
    """Lowers `product` with a row for each position of each image."""
    counts = Temporary(32)  # the size of a Step of one token
    _run(c, _COUNT, (1,), w, product_counts=counts)
    outer = c.plan.step, c.plan.rows
    c.plan.step = counts
    c.plan.rows = RowRange(TOKENS, 0, c.rows * math.prod(w.positions))
    _products.RULES[type(product)](product, c)
    c.plan.step, c.plan.rows = outer


def _conv(op: ops.Conv, c: Context) -> None:
    y = ops.Buffer("pixels", c.weights[op.weight].shape[0])
    patches = _im2col(c, op.x, op.window)
    _multiply(c, op.window, Product(y, patches, ops.MatMul(y, patches, op.weight, op.bias)))
    c.buffers[op.out] = c[y]


def _conv_transposed(op: ops.ConvTransposed, c: Context) -> None:
    patches = ops.Buffer("patches", op.window.patch)
    _multiply(c, op.window, ops.MatMulTransposed(patches, op.x, op.weight))
    _run(c, _FOLD, c.columns(op.out.width), op.window, x=c[patches], y=c.result(op))


def _conv_gradient(op: ops.ConvGradient, c: Context) -> None:
    require(
        not c.gpu.cuts_loops or c.rows * math.prod(op.window.positions) <= _MOST_TERMS,
        f"{c.gpu.name} takes up to {_MOST_TERMS:,} pixels of a convolution; use a smaller --batch, and --accumulate",
    )
    _multiply(c, op.window, ops.MatMulGradient(op.out, op.dy, _im2col(c, op.x, op.window), op.gradient))


def _pool(op: ops.Pool | ops.PoolGradient, c: Context) -> None:
    dy = c.optional(getattr(op, "dy", None))
    operands = {"x": c[op.x], "dy": dy, "y": c.result(op)}
    _run(c, _POOL_GRADIENT if dy else _POOL, c.columns(op.out.width), op.window, LARGEST=op.largest, **operands)


RULES: dict[type[ops.Op], Rule] = {
    ops.Conv: _conv,
    ops.ConvTransposed: _conv_transposed,
    ops.ConvGradient: _conv_gradient,
    ops.Pool: _pool,
    ops.PoolGradient: _pool,
}
