"""What a product's input goes through: an activation, a norm, a rotation, and rounding to int8."""

from typing import Any

from ternkit.plugin import ops
from ternkit_vulkan._context import Context, Quantized, Rule
from ternkit_vulkan._fusion import Activation, Rotation, Row
from ternkit_vulkan._memory import round_up
from ternkit_vulkan._plan import Temporary, groups
from ternkit_vulkan._weights import UNIT

_SPAN = 512  # as in hadamard.comp
_FUNCTIONS = {"gelu": 1, "silu": 2, "relu2": 3, "tanh_gelu": 4}  # as in activation.glsl


def function_of(op: Activation | ops.ActivateGradient | ops.TanhGeluGradient | None) -> int:
    return _FUNCTIONS[getattr(op, "function", "tanh_gelu")] if op else 0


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


RULES: dict[type[ops.Op], Rule] = {Row: _row, Rotation: _rotation}
