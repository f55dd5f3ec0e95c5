"""Turns a program's ops into dispatches."""

from collections import deque
from collections.abc import Iterable
from itertools import groupby

from ternkit.plugin import Program, ops
from ternkit_vulkan import _attention, _experts, _products, _recurrent, _rows, _updates, _windows
from ternkit_vulkan._context import Context, Rule
from ternkit_vulkan._memory import Region
from ternkit_vulkan._plan import SELECTED, TOKENS, RowRange, spans

_MODULES = (_rows, _products, _attention, _recurrent, _experts, _updates, _windows)
RULES: dict[type[ops.Op], Rule] = {kind: rule for module in _MODULES for kind, rule in module.RULES.items()}


def _on_selected(op: ops.Op) -> bool:
    return any(buffer.selected for buffer in (op.out, *op.reads))


def _block_after(op: ops.Op, pending: deque[ops.Op]) -> int:
    """The inputs per int8 scale of a product that comes next and reads the op's result, or else 0."""
    after = pending[0] if pending else None
    return min(after.block, op.out.width) if isinstance(after, ops.MatMul) and after.x is op.out else 0


def _lower_run(run: Iterable[ops.Op], c: Context) -> None:
    """Lowers ops. A norm takes in the sum or activation before it, and it or a rotation the rounding after it."""
    pending = deque(run)
    while pending:
        op = pending.popleft()
        mix: _rows.Mix | None = None
        if isinstance(op, _rows.Mix) and pending and isinstance(pending[0], ops.Norm) and pending[0].x is op.out:
            mix = op
            op = pending.popleft()
        if isinstance(op, ops.Norm):
            _rows.norm(op, c, mix, quantize=_block_after(op, pending) == op.out.width)
        elif isinstance(op, ops.Hadamard):
            _rows.hadamard(op, c, _block_after(op, pending))
        else:
            RULES[type(op)](op, c)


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
            _lower_run(run, c)
            if result and output.selected and any(op.out is output for op in run):
                start = 4 * output.width * rows.first
                c.plan.copy(c[output], result.cut(start, result.size - start))
        if len(selected) > 1:  # only the last range's rows are left, so a later run must not find them
            c.buffers = {buffer: place for buffer, place in c.buffers.items() if not buffer.selected}
    if result and not output.selected:
        c.plan.copy(c[output], result)
