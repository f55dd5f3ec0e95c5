"""Turns a program's ops into dispatches."""

from itertools import groupby

from ternkit.plugin import Program, ops
from ternkit_vulkan import _attention, _experts, _inputs, _products, _recurrent, _rows, _updates, _windows
from ternkit_vulkan._context import Context, Rule
from ternkit_vulkan._fusion import FUSED, Fuser, members
from ternkit_vulkan._memory import Region
from ternkit_vulkan._plan import SELECTED, TOKENS, RowRange, spans

_MODULES = (_rows, _inputs, _products, _attention, _recurrent, _experts, _updates, _windows)
_RULES: dict[type[ops.Op], Rule] = {kind: rule for module in _MODULES for kind, rule in module.RULES.items()}
OPS = frozenset(kind for ruled in _RULES for kind in FUSED.get(ruled, [ruled]))


def _on_selected(op: ops.Op) -> bool:
    return any(buffer.selected for buffer in (op.out, *op.reads))


def lower(program: Program, c: Context, outputs: int, result: Region | None) -> None:
    """Plans a step of up to `c.tokens` tokens and `outputs` selected rows. Logits are wide, so those go in ranges."""
    output = program.output
    widest = max((op.out.width for op in program.ops if op.out.selected), default=1)
    most = min(program.chunk or outputs, c.gpu.binding_bytes // (4 * widest))
    selected = [RowRange(SELECTED, first, count) for first, count in spans(outputs, most)]
    for on_selected, group in groupby(program.ops, _on_selected):
        run = list(group)
        for rows in selected if on_selected else [RowRange(TOKENS, 0, c.tokens)]:
            c.plan.rows = rows
            for op in Fuser(program, run, c).fused():
                c.plan.members = members(op)
                _RULES[type(op)](op, c)
            if result and output.selected and any(op.out is output for op in run):
                start = 4 * output.width * rows.first
                c.plan.copy(c[output], result.cut(start, result.size - start))
        if len(selected) > 1:  # only the last range's rows are left, so a later run must not find them
            c.buffers = {buffer: place for buffer, place in c.buffers.items() if not buffer.selected}
    if result and not output.selected:
        c.plan.copy(c[output], result)
