"""The ops that treat each row alone."""

from typing import Any

import numpy as np

from ternkit.plugin import Precision, ops
from ternkit_vulkan._context import Coded, Context, Rule
from ternkit_vulkan._memory import round_up
from ternkit_vulkan._plan import Temporary, groups
from ternkit_vulkan._weights import UNIT

Mix = ops.Add | ops.Activate | ops.TanhGelu
_SHIFT, _SELECT, _UNSELECT, _ADD, _SCALE, _TO_F16, _ACTIVATE, _SLOPE, _ROTATE = range(9)  # as in elements.comp
_FUNCTIONS = {"gelu": 1, "silu": 2, "relu2": 3, "tanh_gelu": 4}
_CURVES = ("relu", "elu", "tanh", "sigmoid", "gelu_erf")


def _elements(op: Any, c: Context, kind: int, **values: Any) -> None:
    width = op.out.width
    c.plan.run("elements", c.columns(width), OP=kind, x=c[op.x], y=c.result(op), width=width, **values)


def _function(op: Any) -> int:
    return _FUNCTIONS[getattr(op, "function", "tanh_gelu")]


def _activate(op: ops.Activate | ops.TanhGelu, c: Context) -> None:
    _elements(op, c, _ACTIVATE, FUNCTION=_function(op), GATED=bool(op.up), other=c.optional(op.up))


def _activate_gradient(op: ops.ActivateGradient | ops.TanhGeluGradient, c: Context) -> None:
    _elements(op, c, _SLOPE, FUNCTION=_function(op), GATED=bool(op.up), other=c.optional(op.up), dy=c[op.dy])


def _curve(op: ops.Elementwise | ops.ElementwiseGradient, c: Context) -> None:
    dy = c.optional(getattr(op, "dy", None))
    width = op.out.width
    constants = {"FUNCTION": _CURVES.index(op.function), "SLOPE": bool(dy)}
    c.plan.run(
        "elementwise", c.columns(width), x=c[op.x], dy=dy, y=c.result(op), width=width, alpha=op.alpha, **constants
    )


def _rope(op: ops.Rope | ops.PartialRope, c: Context) -> None:
    _, table = op.reads
    size = op.head_dim if isinstance(op, ops.PartialRope) else table.width
    _elements(op, c, _ROTATE, other=c[table], other_width=table.width, head_dim=size, factor=-1 if op.backwards else 1)


def _unselect(op: ops.Unselect, c: Context) -> None:
    """Every window of selected rows writes into the same result."""
    width = op.out.width
    result = c.buffers.setdefault(op.out, Temporary(4 * c.tokens * width))
    c.plan.run("elements", c.columns(width), OP=_UNSELECT, x=c[op.x], y=result, width=width)


def _gather(op: ops.Gather, c: Context) -> None:
    table = c.matrix(op.table)
    y = c.result(op)
    for part in table.parts:
        c.plan.run("gather", c.columns(table.cols), **table.operands(part), by_position=op.by_position, y=y)


def _waves(op: ops.Waves, c: Context) -> None:
    waves = c.constant(op, np.stack([op.frequencies, op.cosines], axis=1))
    width = op.out.width
    c.plan.run("sinusoids", c.columns(width), columns=waves, y=c.result(op), width=width, amplitude=op.amplitude)


def _new_codes(c: Context, source: Temporary, width: int, block: int) -> dict[str, Temporary]:
    codes = Temporary(c.rows * round_up(width, UNIT))
    steps = Temporary(4 * c.rows * groups(width, block))
    c.coded = Coded(source, block, codes, steps)
    return {"codes": codes, "steps": steps}


def _row(c: Context, width: int, heads: int, /, **values: Any) -> None:
    c.plan.run("row", (heads, c.rows), THREADS=c.threads(width), ALIGNED=width % 4 == 0, width=width, **values)


def quantized(c: Context, x: ops.Buffer, block: int) -> Coded:
    width = x.width
    block = min(block or x.width, x.width)
    if not c.coded or (c.coded.source, c.coded.block) != (c[x], block):
        results = _new_codes(c, c[x], width, block)
        if block == width:
            _row(c, width, 1, x=c[x], CODED=True, **results)
        else:
            grid = c.columns(round_up(width, UNIT), 32 * 16)
            c.plan.run("quantize_blocks", grid, ALIGNED=width % 4 == 0, x=c[x], width=width, block=block, **results)
    assert c.coded
    return c.coded


def _round(op: ops.Round, c: Context) -> None:
    if op.precision is Precision.I8:
        coded = quantized(c, op.x, op.block)
        width = op.x.width
        operands = {"codes": coded.codes, "steps": coded.steps, "y": c.result(op)}
        c.plan.run("dequantize", c.columns(width), width=width, block=coded.block, **operands)
    elif op.precision is Precision.F16:
        _elements(op, c, _TO_F16)
    else:
        c.buffers[op.out] = c[op.x]


def norm(op: ops.Norm, c: Context, mix: Mix | None, coded: bool) -> None:
    """With the op that makes its input, if there is a `mix`, and with the rounding of its result if `coded`."""
    width = op.x.width
    normed = c.result(op)
    values: dict[str, Any] = {"CODED": True, **_new_codes(c, normed, width, width)} if coded else {}
    if mix:
        other, function = (mix.y, 0) if isinstance(mix, ops.Add) else (mix.up, _function(mix))
        values |= {"other": c.optional(other), "PAIRED": bool(other), "FUNCTION": function, "mixed": c.result(mix)}
    values |= {"gain": c.vector(op.gain), "shift": c.optional_vector(op.shift), "CENTRED": bool(op.shift)}
    _row(c, width, 1, x=c[mix.x if mix else op.x], NORMED=True, epsilon=op.epsilon, normed=normed, **values)


def _head_norm(op: ops.HeadNorm, c: Context) -> None:
    operands = {"x": c[op.x], "gain": c.vector(op.gain), "normed": c.result(op)}
    _row(c, op.head_dim, op.x.width // op.head_dim, NORMED=True, epsilon=op.epsilon, **operands)


def _running_norm(op: ops.RunningNorm, c: Context) -> None:
    vectors: dict[str, Any] = {name: c.vector(getattr(op, name)) for name in ("gain", "shift", "mean", "variance")}
    width = op.x.width
    c.plan.run("running_norm", c.columns(width), x=c[op.x], y=c.result(op), width=width, epsilon=op.epsilon, **vectors)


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
    ops.Waves: _waves,
    ops.Select: lambda op, c: _elements(op, c, _SELECT),
    ops.Unselect: _unselect,
    ops.Slice: lambda op, c: _elements(op, c, _SHIFT, other_width=op.x.width, start=op.start),
    ops.Pad: lambda op, c: _elements(op, c, _SHIFT, other_width=op.x.width, start=-op.start),
    ops.Add: lambda op, c: _elements(op, c, _ADD, other=c[op.y]),
    ops.Scale: lambda op, c: _elements(op, c, _SCALE, factor=op.factor),
    ops.Round: _round,
    ops.Norm: lambda op, c: norm(op, c, None, False),
    ops.HeadNorm: _head_norm,
    ops.RunningNorm: _running_norm,
    ops.Activate: _activate,
    ops.TanhGelu: _activate,
    ops.Elementwise: _curve,
    ops.Rope: _rope,
    ops.PartialRope: _rope,
    ops.CrossEntropy: _cross_entropy,
    ops.CrossEntropyGradient: _cross_entropy_gradient,
    ops.NormGradient: _norm_gradient,
    ops.HeadNormGradient: _norm_gradient,
    ops.ActivateGradient: _activate_gradient,
    ops.TanhGeluGradient: _activate_gradient,
    ops.ElementwiseGradient: _curve,
}
