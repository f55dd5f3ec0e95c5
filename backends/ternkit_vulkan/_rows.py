"""The ops that treat each row alone."""

from typing import Any

import numpy as np

from ternkit.plugin import Precision, ops
from ternkit_vulkan._context import Context, Quantized, Rule
from ternkit_vulkan._memory import round_up
from ternkit_vulkan._plan import Temporary, groups
from ternkit_vulkan._weights import UNIT

Mix = ops.Add | ops.Activate | ops.TanhGelu  # the ops that a norm after them can take in
_SHIFT, _SELECT, _UNSELECT, _ADD, _SCALE, _TO_F16, _ACTIVATE, _SLOPE, _ROTATE = range(9)  # as in elements.comp
_MULTIPLY, _CLIP, _WEIGHTED_SUM = range(9, 12)
_SPAN = 512  # as in hadamard.comp
_FUNCTIONS = {"gelu": 1, "silu": 2, "relu2": 3, "tanh_gelu": 4}  # as in activation.glsl
_ELEMENTWISE = ("relu", "elu", "tanh", "sigmoid", "gelu_erf")  # as in elementwise.comp


def _by_element(shader: str, op: Any, c: Context, **values: Any) -> None:
    """Runs a shader in which each thread makes one element of the op's result."""
    c.plan.run(shader, c.columns(op.out.width), **values, y=c.result(op), width=op.out.width)


def _elements(op: Any, c: Context, kind: int, **values: Any) -> None:
    _by_element("elements", op, c, OP=kind, x=c[op.x], **values)


def _function(op: Any) -> int:
    return _FUNCTIONS[getattr(op, "function", "tanh_gelu")]


def _activate(op: ops.Activate | ops.TanhGelu, c: Context) -> None:
    _elements(op, c, _ACTIVATE, FUNCTION=_function(op), GATED=bool(op.up), other=c.optional(op.up))


def _activate_gradient(op: ops.ActivateGradient | ops.TanhGeluGradient, c: Context) -> None:
    _elements(op, c, _SLOPE, FUNCTION=_function(op), GATED=bool(op.up), other=c.optional(op.up), dy=c[op.dy])


def _elementwise(op: ops.Elementwise | ops.ElementwiseGradient, c: Context) -> None:
    dy = c.optional(getattr(op, "dy", None))
    function = _ELEMENTWISE.index(op.function)
    _by_element("elementwise", op, c, FUNCTION=function, SLOPE=bool(dy), x=c[op.x], dy=dy, alpha=op.alpha)


def _rope(op: ops.Rope | ops.PartialRope, c: Context) -> None:
    _, table = op.reads
    size = op.head_dim if isinstance(op, ops.PartialRope) else table.width
    _elements(op, c, _ROTATE, other=c[table], other_width=table.width, head_dim=size, factor=-1 if op.backwards else 1)


def _unselect(op: ops.Unselect, c: Context) -> None:
    """Every range of selected rows writes into the same result."""
    width = op.out.width
    result = c.buffers.setdefault(op.out, Temporary(4 * c.tokens * width))
    c.plan.run("elements", c.columns(width), OP=_UNSELECT, x=c[op.x], y=result, width=width)


def _gather(op: ops.Gather, c: Context) -> None:
    table = c.matrix(op.table)
    y = c.result(op)
    for part in table.parts:
        c.plan.run("gather", c.columns(table.cols), **table.operands(part), by_position=op.by_position, y=y)


def _sinusoids(op: ops.Waves, c: Context) -> None:
    columns = c.constant(op, np.stack([op.frequencies, op.cosines], axis=1))
    _by_element("sinusoids", op, c, columns=columns, amplitude=op.amplitude)


def _new_codes(c: Context, source: Temporary, width: int, block: int, inputs: int = 1) -> dict[str, Temporary]:
    codes = Temporary(c.rows * inputs * round_up(width, UNIT))
    steps = Temporary(4 * c.rows * inputs * groups(width, block))
    c.quantized = Quantized(source, width, block, codes, steps)
    return {"codes": codes, "steps": steps}


def _row(c: Context, width: int, heads: int, /, **values: Any) -> None:
    c.plan.run("row", (heads, c.rows), THREADS=c.threads(width), ALIGNED=width % 4 == 0, width=width, **values)


def quantized(c: Context, x: ops.Buffer, block: int, inputs: int = 1) -> Quantized:
    """`x` rounded to int8, each of a row's `inputs` alone. Products that share their input reuse the last rounding."""
    width = x.width // inputs
    block = min(block or width, width)
    last = c.quantized
    if not last or (last.source, last.width, last.block) != (c[x], width, block):
        results = _new_codes(c, c[x], width, block, inputs)
        if block == width:
            _row(c, width, inputs, x=c[x], CODED=True, **results)
        else:
            grid = (*c.columns(round_up(width, UNIT), 32 * 16), inputs)
            c.plan.run("quantize_blocks", grid, ALIGNED=width % 4 == 0, x=c[x], width=width, block=block, **results)
    assert c.quantized
    return c.quantized


def _round(op: ops.Round, c: Context) -> None:
    if op.precision is Precision.I8:
        x = quantized(c, op.x, op.block)
        _by_element("dequantize", op, c, codes=x.codes, steps=x.steps, block=x.block)
    elif op.precision is Precision.F16:
        _elements(op, c, _TO_F16)
    else:
        c.buffers[op.out] = c[op.x]


def norm(op: ops.Norm, c: Context, mix: Mix | None, quantize: bool) -> None:
    """One dispatch for a norm, the `mix` that makes its input, and with `quantize` the rounding of its result."""
    width = op.x.width
    normed = c.result(op)
    values: dict[str, Any] = {"CODED": True, **_new_codes(c, normed, width, width)} if quantize else {}
    if mix:
        other = mix.y if isinstance(mix, ops.Add) else mix.up
        function = 0 if isinstance(mix, ops.Add) else _function(mix)
        values |= {"other": c.optional(other), "PAIRED": bool(other), "FUNCTION": function, "mixed": c.result(mix)}
    values |= {"gain": c.vector(op.gain), "shift": c.vector(op.shift) if op.shift else None, "CENTRED": bool(op.shift)}
    _row(c, width, 1, x=c[mix.x if mix else op.x], NORMED=True, epsilon=op.epsilon, normed=normed, **values)


def hadamard(op: ops.Hadamard, c: Context, block: int) -> None:
    """One dispatch for a rotation and, if `block` is not 0 and lies within a workgroup, the rounding of its result."""
    width = op.x.width
    y = c.result(op)
    values: dict[str, Any] = {"x": c[op.x], "signs": c.constant(op, op.signs), "y": y, "width": width, "run": op.block}
    if block and (_SPAN % block == 0 or width <= _SPAN):
        values |= {"CODED": True, "block": block, **_new_codes(c, y, width, block)}
    constants = {"ALIGNED": width % 4 == 0, "INVERSE": op.inverse}
    c.plan.run("hadamard", c.columns(width, _SPAN), factor=op.block**-0.5, **values, **constants)


def _head_norm(op: ops.HeadNorm, c: Context) -> None:
    operands = {"x": c[op.x], "gain": c.vector(op.gain), "normed": c.result(op)}
    _row(c, op.head_dim, op.x.width // op.head_dim, NORMED=True, epsilon=op.epsilon, **operands)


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
    ops.Select: lambda op, c: _elements(op, c, _SELECT),
    ops.Unselect: _unselect,
    ops.Slice: lambda op, c: _elements(op, c, _SHIFT, other_width=op.x.width, start=op.start),
    ops.Pad: lambda op, c: _elements(op, c, _SHIFT, other_width=op.x.width, start=-op.start),
    ops.Add: lambda op, c: _elements(op, c, _ADD, other=c[op.y]),
    ops.Multiply: lambda op, c: _elements(op, c, _MULTIPLY, other=c[op.y]),
    ops.Clip: lambda op, c: _elements(op, c, _CLIP, low=op.low, high=op.high),
    ops.WeightedSum: lambda op, c: _elements(op, c, _WEIGHTED_SUM, other=c[op.routes], chosen=op.routes.width // 2),
    ops.Hadamard: lambda op, c: hadamard(op, c, 0),
    ops.Scale: lambda op, c: _elements(op, c, _SCALE, factor=op.factor),
    ops.Round: _round,
    ops.Norm: lambda op, c: norm(op, c, None, False),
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
}
