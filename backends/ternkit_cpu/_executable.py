"""A lowered program with its buffers: one native call a step."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from ternkit.plugin import CacheMemory, Executable, Program, Step, ops, require
from ternkit_cpu._cache import Cache
from ternkit_cpu._lowering import Instruction, Lowering
from ternkit_cpu._native import Engine, address, ffi, lib, round_up, zeroed_bytes
from ternkit_cpu._weights import PanelStore


def _number_buffers(instructions: Sequence[Instruction], outside: Collection[ops.Buffer]) -> dict[ops.Buffer, int]:
    """The caller's buffers come first. The others share a number when their lives do not overlap."""
    numbers = {buffer: number for number, buffer in enumerate(outside)}
    last_use = {
        buffer: i for i, instruction in enumerate(instructions) for buffer in instruction.ins + instruction.outs
    }
    free: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
    count = len(numbers)
    for i, instruction in enumerate(instructions):
        for buffer in instruction.outs:
            if buffer not in numbers:
                pool = free[buffer.width, buffer.selected]
                numbers[buffer], count = (pool.pop(), count) if pool else (count, count + 1)
        for buffer in dict.fromkeys(instruction.ins + instruction.outs):
            if last_use[buffer] == i and buffer not in outside:
                free[buffer.width, buffer.selected].append(numbers[buffer])
    return numbers


class CpuExecutable(Executable):
    def __init__(self, program: Program, engine: Engine, store: PanelStore) -> None:
        self._engine, self._output, self._chunk = engine, program.output, program.chunk
        self._lowering = Lowering(program, store)
        outside = [*program.inputs, program.output]
        numbers = _number_buffers(self._lowering.instructions, outside)
        self._ops = ffi.new("tk_op[]", [instruction.as_fields(numbers) for instruction in self._lowering.instructions])
        self._inner = {number: buffer for buffer, number in numbers.items() if number >= len(outside)}
        self._pointers = ffi.new("float *[]", len(outside) + len(self._inner))
        self._room = (0, 0)  # tokens and output rows that the inner buffers hold

    def _make_room(self, tokens: int, outputs: int) -> None:
        if tokens <= self._room[0] and outputs <= self._room[1]:
            return
        room = (max(tokens, self._room[0]), max(outputs, self._room[1]))
        # An odd number of lines keeps buffers from starting in the same cache set.
        sizes = [round_up(4 * buffer.width * room[buffer.selected], 128) + 64 for buffer in self._inner.values()]
        memory = zeroed_bytes(sum(sizes), huge=True)
        for number, start in zip(self._inner, np.cumsum([0, *sizes]), strict=False):
            self._pointers[number] = address(memory[start:])
        self._memory, self._room = memory, room

    def run(self, step: Step, cache: CacheMemory | None) -> np.ndarray:
        assert cache is None or isinstance(cache, Cache)
        tokens, outputs = len(step.ids), len(step.rows)
        result = np.empty((outputs if self._output.selected else tokens, self._output.width), np.float32)
        indices = [ffi.from_buffer("int32_t[]", array) for array in (step.ids, step.slots, step.positions, step.rows)]
        with self._engine.held() as engine:
            self._make_room(tokens, min(outputs, self._chunk or outputs))
            for number, array in enumerate((*step.inputs, result)):
                self._pointers[number] = ffi.from_buffer("float[]", array)
            native = ffi.new(
                "tk_step *",
                [tokens, outputs, self._chunk, *indices, self._pointers, cache.pointer if cache else ffi.NULL],
            )
            status = lib.tk_run(engine, self._ops, len(self._ops), native)
        require(status != lib.TK_NO_MEMORY, "out of memory while running the model")
        require(status != lib.TK_READ_FAILED, "the model file can no longer be read; was it changed while in use?")
        return result
