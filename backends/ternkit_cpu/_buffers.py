"""Which of a program's buffers share memory, and how much they need."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import count

from ternkit.plugin import ops
from ternkit_cpu._lowering import Instruction
from ternkit_cpu._native import lib

_ACROSS_ROWS = (lib.TK_SELECT, lib.TK_UNSELECT)  # the row ops that read one row and write another


def find_fleeting(instructions: Sequence[Instruction], outside: Collection[ops.Buffer]) -> set[ops.Buffer]:
    """The buffers whose rows are used up in the pass that makes them. Each thread needs one row, which stays in cache.

    A pass is a run of row ops, and the rounding for a product that follows it.
    """
    made_in: dict[ops.Buffer, int] = {}  # the number of its pass
    lasting = set(outside)
    passes = 0
    for before, instruction in zip([None, *instructions], instructions, strict=False):
        if before and (before.kind >= lib.TK_ATTEND or before.selected != instruction.selected):
            passes += 1
        is_row_op = instruction.kind < lib.TK_ATTEND and instruction.kind not in _ACROSS_ROWS
        in_pass = instruction.ins[:2] if is_row_op or instruction.kind == lib.TK_MATMUL_INT8 else []
        lasting.update(buffer for buffer in in_pass if made_in.get(buffer) != passes)
        lasting.update(instruction.ins[len(in_pass) :])
        if is_row_op:
            made_in[instruction.outs[0]] = passes
    return made_in.keys() - lasting


def number_buffers(
    instructions: Sequence[Instruction], outside: Collection[ops.Buffer], fleeting: Collection[ops.Buffer]
) -> dict[ops.Buffer, int]:
    """Numbers the buffers, the caller's `outside` first. The others share a number when their lives do not overlap.

    Threads take rows through a run of row ops at their own pace, so within one only buffers of one width may share.
    After an op on whole buffers, a width that will not come again leaves its numbers to any other.
    """

    def rows(buffer: ops.Buffer) -> str:
        return "threads" if buffer in fleeting else "outputs" if buffer.selected else "tokens"

    numbers = {buffer: number for number, buffer in enumerate(outside)}
    last_use = {buffer: i for i, each in enumerate(instructions) for buffer in each.ins + each.outs}
    last_made = {(rows(buffer), buffer.width): i for i, each in enumerate(instructions) for buffer in each.outs}
    free = defaultdict[str, defaultdict[int, list[int]]](lambda: defaultdict(list))  # by rows, and then by width
    spare = defaultdict[str, list[int]](list)  # of any width
    unused = count(len(numbers))
    for i, instruction in enumerate(instructions):
        for buffer in instruction.outs:
            if buffer not in numbers:
                reusable = free[rows(buffer)][buffer.width] or spare[rows(buffer)]
                numbers[buffer] = reusable.pop() if reusable else next(unused)
        for buffer in dict.fromkeys(instruction.ins + instruction.outs):
            if last_use[buffer] == i and buffer not in outside:
                free[rows(buffer)][buffer.width].append(numbers[buffer])
        if instruction.kind >= lib.TK_ATTEND:
            for kind in ("threads", "outputs" if instruction.selected else "tokens"):
                for width in [width for width in free[kind] if last_made[kind, width] <= i]:
                    spare[kind] += free[kind].pop(width)
    return numbers
