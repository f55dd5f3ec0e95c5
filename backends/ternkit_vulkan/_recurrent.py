"""The recurrent ops, which carry a state from token to token, and the delta rule's gradient."""

from typing import Any

import numpy as np

from ternkit.plugin import ops, require
from ternkit_vulkan._context import Context, Rule
from ternkit_vulkan._plan import Temporary, groups

_COLUMNS = 16  # these two as in delta_rule.comp
_LANES = 8
_GATES_BYTES = 20  # of the struct in delta.glsl
_LONGEST_RUN = 4096  # tokens of a sequence in one step, where loops are cut short: lavapipe counts 9 turns for each


def order_by_sequence(slots: np.ndarray, ordered: np.ndarray) -> None:
    """Fills `ordered`, of sequences.glsl, for a step whose tokens are in `slots`."""
    tokens = np.argsort(slots, kind="stable")
    starts = np.flatnonzero(np.diff(slots[tokens], prepend=-1))
    ordered[: len(tokens), 0] = tokens
    ordered[: len(starts), 1] = starts
    ordered[len(starts) :, 1] = len(tokens)


def _states(op: ops.CausalConv | ops.DeltaRule, c: Context, floats: int) -> list[dict[str, Any]]:
    """For each part of the op's state, of `floats` a slot, the values that give it to a shader."""
    assert c.cache
    return [
        {"state": part.region, "first_slot": part.first, "slots": part.count, "ordered": c.ordered}
        for part in c.cache.recurrent(op.state, 4 * floats)
    ]


def _causal_conv(op: ops.CausalConv, c: Context) -> None:
    width = op.x.width
    values: dict[str, Any] = {"x": c[op.x], "width": width, "taps": op.taps}
    states = _states(op, c, (op.taps - 1) * width)
    y = c.result(op)
    for state in states:
        c.plan.run("causal_conv", c.columns(width), weight=c.vector(op.weight), y=y, **values, **state)
    for state in states:
        c.plan.run("causal_conv", c.columns(width), STORES=True, **values, **state)


def _delta_rule(op: ops.DeltaRule, c: Context) -> None:
    assert c.cache
    require(
        not c.gpu.cuts_loops or min(c.rows, c.cache.shape.capacity) <= _LONGEST_RUN,
        f"{c.gpu.name} cuts long loops short, so a step of a delta net takes up to {_LONGEST_RUN} tokens",
    )
    heads = op.heads
    quads = groups(heads.key_dim, 4)
    values: dict[str, Any] = {
        "x": c[op.x],
        "decay": c[op.decay],
        "beta": c[op.beta],
        "log_rate": c.vector(op.log_rate),
        "y": c.result(op),
        "factor": heads.key_dim**-0.5,
        "ALIGNED": heads.key_dim % 4 == 0 and op.x.width % 4 == 0,
        "OWN_QUADS": groups(quads, _LANES),
    }
    grid = (groups(heads.value_dim, _COLUMNS), heads.value_heads, min(c.rows, c.cache.shape.slots))
    for state in _states(op, c, heads.value_heads * 4 * quads * heads.value_dim):
        c.plan.run("delta_rule", grid, 3 * c.rows * heads.state_size, **vars(heads), **values, **state)


def _delta_rule_gradient(op: ops.DeltaRuleGradient, c: Context) -> None:
    heads = op.heads
    rows = c.rows * heads.value_heads
    q, k, dq, dk_of_s, dk_of_g = (Temporary(4 * rows * heads.key_dim) for _ in range(5))
    errors, d_changes = (Temporary(4 * rows * heads.value_dim) for _ in range(2))
    common: dict[str, Any] = {"x": c[op.x], "gates": Temporary(_GATES_BYTES * rows), "q": q, "k": k, **vars(heads)}
    rates: dict[str, Any] = {"decay": c[op.decay], "log_rate": c.vector(op.log_rate), "factor": heads.key_dim**-0.5}
    c.plan.run("delta_gates", c.columns(heads.value_heads, 64), beta=c[op.beta], **common, **rates)

    def scan(number: int, count: int, length: int, **operands: Any) -> None:
        grid = (groups(count, 64), heads.value_heads, c.rows)
        constants = {"SCAN": number, "LENGTH": length, "ALIGNED": length % 4 == 0}
        c.plan.run("delta_scan", grid, 4 * c.rows * heads.state_size, dy=c[op.dy], **common | constants | operands)

    of_columns: dict[str, Any] = {"errors": errors, "d_changes": d_changes}
    scan(0, heads.value_dim, heads.key_dim, y=errors)  # numbered as in delta_scan.comp
    scan(1, heads.value_dim, heads.key_dim, y=d_changes)
    scan(2, heads.key_dim, heads.value_dim, y=dk_of_s, dq=dq, **of_columns)
    scan(3, heads.key_dim, heads.value_dim, y=dk_of_g, **of_columns)
    values = common | rates | of_columns | {"dq": dq, "dk_of_s": dk_of_s, "dk_of_g": dk_of_g, "y": c.result(op)}
    for number in range(3):
        c.plan.run("delta_gradient", c.columns(heads.value_heads, 64), PASS=number, **values)


RULES: dict[type[ops.Op], Rule] = {
    ops.CausalConv: _causal_conv,
    ops.DeltaRule: _delta_rule,
    ops.DeltaRuleGradient: _delta_rule_gradient,
}
