"""Choosing the order in which a token reads least of each ternary matrix. tk.h describes the orders."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ternkit.plugin import Program, ops
from ternkit_cpu._lowering import Instruction
from ternkit_cpu._native import PANEL, lib

# Ternary weights in a program, from which they come from memory. In a cache, panels are the quickest order.
REORDER_FROM = 200_000_000
# These are as in kernels.h.
_BASE3_BLOCK = 128
_SPARSE_STEP = 256
_MOST_SPARSE_LINES = 64


def choose_orders(instructions: Sequence[Instruction], program: Program) -> None:
    """Sets the `best_order` of the targets that have a better one than panels."""
    products = [i for i in instructions if i.kind == lib.TK_MATMUL_INT8 and i.fields["format"] == lib.TK_TRITS]
    if sum(weight.rows * weight.cols for product in products for weight in _panels(product)) < REORDER_FROM:
        return
    uses = Counter(weight for instruction in instructions for weight in _panels(instruction))
    gate_of, mostly_zero = _find_relu2(program)
    for product in products:
        if any(uses[weight] > 1 for weight in _panels(product)):  # as in training, whose backward pass wants panels
            continue
        last = _panels(product)[-1]
        segment = product.fields["segment"]
        has_whole_sums = segment >= last.cols  # of integers, whose terms can come in any order
        if (has_whole_sums or segment == _BASE3_BLOCK) and last.depth >= 5 * _BASE3_BLOCK:
            for target in product.targets:
                target["best_order"] = lib.TK_BASE3
        is_down = len(product.outs) == 1 and product.ins[0] in mostly_zero
        is_gate_and_up = len(product.outs) == 2 and gate_of.get(product.outs[1]) is product.outs[0]
        if has_whole_sums and is_down and _fills_lines(last.rows):
            product.targets[0]["best_order"] = lib.TK_BY_COLUMN
        if has_whole_sums and is_gate_and_up and _fills_lines(last.depth) and last.rows % PANEL == 0:
            product.targets[1]["best_order"] = lib.TK_BY_ROW


def _panels(instruction: Instruction) -> list[Any]:
    return [target["panels"] for target in instruction.targets]


def _fills_lines(trits: int) -> bool:
    return trits % _SPARSE_STEP == 0 and trits // _SPARSE_STEP <= _MOST_SPARSE_LINES


def _find_relu2(program: Program) -> tuple[dict[ops.Buffer, ops.Buffer], set[ops.Buffer]]:
    """The gate of each `up` that only a relu² reads, and the buffers that have a zero wherever a gate is shut."""
    readers = Counter([program.output, *(buffer for op in program.ops for buffer in op.reads)])
    gate_of = {}
    mostly_zero = set()
    for op in program.ops:
        if isinstance(op, ops.Activate) and op.function == "relu2":
            mostly_zero.add(op.out)
            if op.up and readers[op.up] == 1:
                gate_of[op.up] = op.x
        elif isinstance(op, ops.Norm) and op.x in mostly_zero and not op.shift:
            mostly_zero.add(op.out)
    return gate_of, mostly_zero
