"""The ops that treat each row alone."""

from typing import Any

import numpy as np

from ternkit.plugin import Precision, ops
from ternkit_vulkan._context import Context, Rule
from ternkit_vulkan._fusion import Activation, Rope, rope_head_dim
from ternkit_vulkan._inputs import dequantized, function_of
from ternkit_vulkan._plan import Temporary, groups

_SHIFT, _SELECT, _UNSELECT, _ADD, _SCALE, _TO_F16, _ACTIVATE, _SLOPE, _MULTIPLY = range(9)  # as in elements.comp
_CLIP, _CLIP_SLOPE, _WEIGHTED_SUM, SUM, _CONV_TRANSPOSED = range(9, 14)
_ELEMENTWISE = ("relu", "elu", "tanh", "sigmoid", "gelu_erf")  # as in elementwise.comp


def _by_element(shader: str, op: Any, c: Context, **values: Any) -> None:
    """Runs a shader in which each thread makes one element of the op's result."""
    c.plan.run(shader, c.columns(op.out.width), **values, y=c.result(op), width=op.out.width)


def _elements(op: Any, c: Context, kind: int, **values: Any) -> None:
    _by_element("elements", op, c, OP=kind, x=c[op.x], **values)


def _activate(op: Activation, c: Context) -> None:
    _elements(op, c, _ACTIVATE, FUNCTION=function_of(op), GATED=bool(op.up), other=c.optional(op.up))


def _activate_gradient(op: ops.ActivateGradient | ops.TanhGeluGradient, c: Context) -> None:
    _elements(op, c, _SLOPE, FUNCTION=function_of(op), GATED=bool(op.up), other=c.optional(op.up), dy=c[op.dy])


def _elementwise(op: ops.Elementwise | ops.ElementwiseGradient, c: Context) -> None:
    dy = c.optional(getattr(op, "dy", None))
    function = _ELEMENTWISE.index(op.function)
    _by_element("elementwise", op, c, FUNCTION=function, SLOPE=bool(dy), x=c[op.x], dy=dy, alpha=op.alpha)


def _by_head(op: Rope | ops.HeadNorm, c: Context, head_dim: int, **values: Any) -> None:
    heads = op.x.width // head_dim
    grid = c.columns(heads * groups(head_dim, 4), 64)
    values |= {"head_dim": head_dim, "heads": heads, "ALIGNED": head_dim % 4 == 0, "query_scale": 1}
    c.plan.run("heads", grid, queries=c[op.x], y=c.result(op), **values)


def _rope(op: Rope, c: Context) -> None:
    _, table = op.reads
    _by_head(op, c, rope_head_dim(op), table=c[table], turned=table.width, direction=-1 if op.backwards else 1)


def _head_norm(op: ops.HeadNorm, c: Context) -> None:
    _by_head(op, c, op.head_dim, NORMED=True, query_gain=c.vector(op.gain), epsilon=op.epsilon)


def _select(op: ops.Select, c: Context) -> None:
    if c.tokens == 1:
        c.buffers[op.out] = c[op.x]
    else:
        _elements(op, c, _SELECT)


def _unselect(op: ops.Unselect, c: Context) -> None:
    """Every range of selected rows writes into the same result."""
    width = op.out.width
    result = c.buffers.setdefault(op.out, Temporary(4 * c.tokens * width))
    c.plan.run("elements", c.columns(width), OP=_UNSELECT, x=c[op.x], y=result, width=width)


def _gather(op: ops.Gather, c: Context) -> None:
    table = c.matrix(op.table)
    y = c.result(op)
    for part in table.parts:
        c.plan.run("gather", c.columns(table.cols), **table.operands(part), by_position=op.by_position, y=y, part_of=y)


def _sinusoids(op: ops.Waves, c: Context) -> None:
    columns = c.constant(op, np.stack([op.frequencies, op.cosines], axis=1))
    _by_element("sinusoids", op, c, columns=columns, amplitude=op.amplitude)


def _round(op: ops.Round, c: Context) -> None:
    if op.precision is Precision.F16:
        _elements(op, c, _TO_F16)
    else:
        c.buffers[op.out] = dequantized(c, op.x, op.block) if op.precision is Precision.I8 else c[op.x]


def _conv_transposed(op: ops.CausalConvTransposed, c: Context) -> None:
    _elements(op, c, _CONV_TRANSPOSED, other=c.vector(op.weight), terms=op.taps)


def _running_norm(op: ops.RunningNorm, c: Context) -> None:
    vectors = {name: c.vector(getattr(op, name)) for name in ("gain", "shift", "mean", "variance")}
    _by_element("running_norm", op, c, x=c[op.x], epsilon=op.epsilon, **vectors)


def _norm_gradient(op: ops.NormGradient | ops.HeadNormGradient, c: Context) -> None:
    by_head = isinstance(op, ops.HeadNormGradient)
    width = getattr(op, "head_dim", op.x.width)
    operands: dict[str, Any] = {"x": c[op.x], "dy": c[op.dy], "gain": c.vector(op.gain), "y": c.result(op)}
    constants = {"THREADS": c.threads(width), "CENTRED": getattr(op, "centred", False), "BY_GAIN": by_head}
    sizes = {"width": width, "heads": op.x.width // width}
    c.plan.run("norm_gradient", (1, c.rows), epsilon=op.epsilon, **operands, **constants, **sizes)


def _targets(op: ops.CrossEntropy | ops.CrossEntropyGradient, c: Context) -> dict[str, Any]:
    return {"logits": c[op.logits], "width": op.logits.width, "targets": c[op.targets], "count": op.targets.width // 2}


def _cross_entropy(op: ops.CrossEntropy, c: Context) -> None:
    c.plan.run("cross_entropy", (1, c.rows), THREADS=c.threads(op.logits.width), y=c.result(op), **_targets(op, c))


def _cross_entropy_gradient(op: ops.CrossEntropyGradient, c: Context) -> None:
    c.plan.run("cross_entropy_gradient", c.columns(op.out.width), loss=c[op.loss], y=c.result(op), **_targets(op, c))


RULES: dict[type[ops.Op], Rule] = {
    ops.Gather: _gather,
    ops.Waves: _sinusoids,
    ops.Select: _select,
    ops.Unselect: _unselect,
    ops.Slice: lambda op, c: _elements(op, c, _SHIFT, other_width=op.x.width, start=op.start),
    ops.Pad: lambda op, c: _elements(op, c, _SHIFT, other_width=op.x.width, start=-op.start),
    ops.Add: lambda op, c: _elements(op, c, _ADD, other=c[op.y]),
    ops.Multiply: lambda op, c: _elements(op, c, _MULTIPLY, other=c[op.y]),
    ops.Clip: lambda op, c: _elements(op, c, _CLIP, low=op.low, high=op.high),
    ops.WeightedSum: lambda op, c: _elements(op, c, _WEIGHTED_SUM, other=c[op.routes], terms=op.routes.width // 2),
    ops.Scale: lambda op, c: _elements(op, c, _SCALE, factor=op.factor),
    ops.Round: _round,
    ops.HeadNorm: _head_norm,
    ops.RunningNorm: _running_norm,
    ops.Activate: _activate,
    ops.TanhGelu: _activate,
    ops.Elementwise: _elementwise,
    ops.Rope: _rope,
    ops.PartialRope: _rope,
    ops.CrossEntropy: _cross_entropy,
    ops.CrossEntropyGradient: _cross_entropy_gradient,
    ops.NormGradient: _norm_gradient,
    ops.HeadNormGradient: _norm_gradient,
    ops.ActivateGradient: _activate_gradient,
    ops.TanhGeluGradient: _activate_gradient,
    ops.ElementwiseGradient: _elementwise,
    ops.ClipGradient: lambda op, c: _elements(op, c, _CLIP_SLOPE, dy=c[op.dy], low=op.low, high=op.high),
    ops.CausalConvTransposed: _conv_transposed,
}
