"""Modules that follow a program, so that no architecture is written a second time.

The program is cut where its parameters pass from one block to the next. Each block is so a module with a forward
pass of its own, which is what `fully_shard` and recomputation work on.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch.utils.checkpoint import checkpoint

from ternkit.plugin import Program, ops
from ternkit_torch._rules import RULES, Tokens
from ternkit_torch._state import place

RECURRENT = ops.CausalConv | ops.DeltaRule  # their layers are told where each sequence begins


def layer_of(op: ops.Op) -> str | None:
    """The path of the module that holds an op's parameters."""
    return place(op.weights_read[0])[0] if op.weights_read else None


@dataclass(frozen=True)
class Stage:
    """A run of a program's ops. All parameters that it reads are under the module at `path`."""

    path: str
    steps: Sequence["ops.Op | Stage"]
    reads: Sequence[ops.Buffer]
    writes: Sequence[ops.Buffer]

    def run(self, module: torch.nn.Module, tokens: Tokens | None, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        values = dict(zip(self.reads, inputs, strict=True))
        for step in self.steps:
            arguments = [values[buffer] for buffer in step.reads]
            if isinstance(step, Stage):
                values.update(zip(step.writes, module.get_submodule(step.path)(tokens, *arguments), strict=True))
            elif layer := layer_of(step):
                if tokens and isinstance(step, ops.Gather):
                    arguments = [tokens.positions if step.by_position else tokens.ids]
                first = [tokens] if isinstance(step, RECURRENT) else []
                values[step.out] = module.get_submodule(layer.removeprefix(f"{self.path}."))(*first, *arguments)
            else:
                values[step.out] = RULES[type(step)](step, tokens, *arguments)
        return tuple(values[buffer] for buffer in self.writes)


def cut_into_stages(program: Program) -> Stage:
    """The whole program, with a stage for each block. An op without parameters stays with the one before it."""
    path_of = {}  # by op: its block's path, or "" outside the blocks
    path = ""
    for op in program.ops:
        if layer := layer_of(op):
            block = re.match(r"blocks\.\d+", layer)
            path = block[0] if block else ""
        path_of[op] = path
    last_reader = {buffer: path_of[op] for op in program.ops for buffer in op.reads} | {program.output: ""}

    steps: list[ops.Op | Stage] = []
    for path, group in groupby(program.ops, path_of.__getitem__):
        run = list(group)
        if not path:
            steps += run
            continue
        made = [op.out for op in run]
        reads = dict.fromkeys(buffer for op in run for buffer in op.reads if buffer not in made)
        steps.append(Stage(path, run, list(reads), [buffer for buffer in made if last_reader[buffer] != path]))
    return Stage("", steps, program.inputs, [program.output])


class Block(torch.nn.Module):
    recompute = False

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self._stage = stage

    def forward(self, tokens: Tokens, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self.recompute and self.training:
            return checkpoint(self._stage.run, self, tokens, *inputs, use_reentrant=False)
        return self._stage.run(self, tokens, *inputs)
