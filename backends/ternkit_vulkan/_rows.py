"""The ops that treat each row alone."""

from typing import Any

import numpy as np

from ternkit.plugin import Precision, ops
from ternkit_vulkan._context import Context, Quantized, Rule
from ternkit_vulkan._fusion import Activation, Rope, Rotation, Row, rope_head_dim
from ternkit_vulkan._memory import round_up
from ternkit_vulkan._plan import Temporary, groups
from ternkit_vulkan._weights import UNIT

_SHIFT, _SELECT, _UNSELECT, _ADD, _SCALE, _TO_F16, _ACTIVATE, _SLOPE, _MULTIPLY = range(9)  # as in elements.comp
_CLIP, _CLIP_SLOPE, _WEIGHTED_SUM, SUM, _CONV_TRANSPOSED = range(9, 14)
_SPAN = 512  # as in hadamard.comp
_FUNCTIONS = {"gelu": 1, "silu": 2, "relu2": 3, "tanh_gelu": 4}  # as in activation.glsl
_ELEMENTWISE = ("relu", "elu", "tanh", "sigmoid", "gelu_erf")  # as in elementwise.comp


def _by_element(shader: str, op: Any, c: Context, **values: Any) -> None:
    """Runs a shader in which each thread makes one element of the op's result."""
    c.plan.run(shader, c.columns(op.out.width), **values, y=c.result(op), width=op.out.width)


def _elements(op: Any, c: Context, kind: int, **values: Any) -> None:
    _by_element("elements", op, c, OP=kind, x=c[op.x], **values)


def function_of(op: Activation | ops.ActivateGradient | ops.TanhGeluGradient | None) -> int:
    return _FUNCTIONS[getattr(op, "function", "tanh_gelu")] if op else 0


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


def _new_codes(c: Context, source: Temporary, width: int, block: int, inputs: int = 1) -> dict[str, Temporary]:
    codes = Temporary(c.rows * inputs * round_up(width, UNIT))
    steps = Temporary(4 * c.rows * inputs * groups(width, block))
    c.quantized = Quantized(source, width, block, codes, steps)
    return {"codes": codes, "steps": steps}


def _run_row(c: Context, width: int, inputs: int, /, **values: Any) -> None:
    c.plan.run("row", (inputs, c.rows), ALIGNED=width % 4 == 0, width=width, **values)


def is_quantized(c: Context, x: ops.Buffer, width: int, block: int) -> bool:
    last = c.quantized
    return last is not None and (last.source, last.width, last.block) == (c[x], width, block)


def quantized(c: Context, x: ops.Buffer, block: int, inputs: int = 1) -> Quantized:
    """`x` rounded to int8, each of a row's `inputs` alone. Products that share their input reuse the last rounding."""
    width = x.width // inputs
    block = min(block or width, width)
    if not is_quantized(c, x, width, block):
        results = _new_codes(c, c[x], width, block, inputs)
        if block == width:
            _run_row(c, width, inputs, x=c[x], CODED=True, **results)
        else:
            grid = (*c.columns(round_up(width, UNIT), 32 * 16), inputs)
            c.plan.run("quantize_blocks", grid, ALIGNED=width % 4 == 0, x=c[x], width=width, block=block, **results)
    assert c.quantized
    return c.quantized


def dequantized(c: Context, x: ops.Buffer, block: int, inputs: int = 1) -> Temporary:
    """The floats that `quantized` stands for."""
    rounded = quantized(c, x, block, inputs)
    y = Temporary(4 * c.rows * x.width)
    values: dict[str, Any] = {"codes": rounded.codes, "steps": rounded.steps, "block": rounded.block}
    c.plan.run("dequantize", (*c.columns(rounded.width), inputs), y=y, width=rounded.width, **values)
    return y


def _round(op: ops.Round, c: Context) -> None:
    if op.precision is Precision.F16:
        _elements(op, c, _TO_F16)
    else:
        c.buffers[op.out] = dequantized(c, op.x, op.block) if op.precision is Precision.I8 else c[op.x]


def norm_values(c: Context, op: ops.Norm | None) -> dict[str, Any]:
    """The values that give a norm, if there is one, to a shader that includes norm.glsl."""
    if not op:
        return {}
    vectors = {"gain": c.vector(op.gain), "shift": c.optional_vector(op.shift)}
    return {"NORMED": True, "CENTRED": bool(op.shift), "epsilon": op.epsilon, **vectors}


def _row(op: Row, c: Context) -> None:
    width = op.x.width
    y = c.result(op)
    values = norm_values(c, op.norm) | {"FUNCTION": function_of(op.activation), "GATED": bool(op.up)}
    if op.block == width:
        values |= {"CODED": True, **_new_codes(c, y, width, width)}
    _run_row(c, width, 1, x=c[op.x], up=c.optional(op.up), y=y, **values)


def _rotation(op: Rotation, c: Context) -> None:
    """It rounds its result too, if no block of that lies in two workgroups."""
    hadamard = op.hadamard
    width = op.x.width
    y = c.result(op)
    values = norm_values(c, op.norm) | {"x": c[op.x], "signs": c.constant(hadamard, hadamard.signs), "y": y}
    if op.block and (_SPAN % op.block == 0 or width <= _SPAN):
        values |= {"CODED": True, "block": op.block, **_new_codes(c, y, width, op.block)}
    values |= {"ALIGNED": width % 4 == 0, "INVERSE": hadamard.inverse, "width": width, "run": hadamard.block}
    c.plan.run("hadamard", c.columns(width, _SPAN), factor=hadamard.block**-0.5, **values)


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
    Rotation: _rotation,
    ops.Scale: lambda op, c: _elements(op, c, _SCALE, factor=op.factor),
    ops.Round: _round,
    Row: _row,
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
