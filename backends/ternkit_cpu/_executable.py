"""A lowered program with its buffers: one native call a step."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ternkit.plugin import CacheMemory, Cost, Executable, Program, Step, ops, require
from ternkit_cpu._buffers import find_fleeting, number_buffers
from ternkit_cpu._cache import Cache
from ternkit_cpu._engine import Engine
from ternkit_cpu._memory import allocate
from ternkit_cpu._native import address, ffi, lib
from ternkit_cpu._rules import lower
from ternkit_cpu._weights import PanelStore


class _Room:
    """A program's inner buffers, for steps of up to so many tokens and output rows."""

    def __init__(
        self, inner: Sequence[ops.Buffer], outside: int, fixed_rows: Mapping[ops.Buffer, int], tokens: int, outputs: int
    ) -> None:
        self.tokens = tokens
        self.outputs = outputs
        sizes = [4 * buffer.width * fixed_rows.get(buffer, outputs if buffer.selected else tokens) for buffer in inner]
        self.arrays = allocate(sizes, "a step's activations")
        self.pointers = ffi.new("float *[]", [*[ffi.NULL] * outside, *map(address, self.arrays)])


class CpuExecutable(Executable):
    def __init__(self, program: Program, engine: Engine, store: PanelStore) -> None:
        assert not (program.chunk and program.output.selected), "each chunk would overwrite the last"
        self._engine = engine
        self._output = program.output
        self._chunk = program.chunk
        self._lowering = lower(program, store)
        outside = [*program.inputs, program.output]
        instructions = self._lowering.instructions
        fleeting = find_fleeting(instructions, outside)
        numbers = number_buffers(instructions, outside, fleeting)
        self._ops = ffi.new("tk_op[]", [instruction.as_fields(numbers, fleeting) for instruction in instructions])
        widest = {numbers[buffer]: buffer for buffer in sorted(numbers, key=lambda buffer: buffer.width)}
        inner = [widest[number] for number in range(len(outside), len(widest))]
        self._new_room = partial(_Room, inner, len(outside), dict.fromkeys(fleeting, engine.threads))
        self._room = self._new_room(0, 0)

    def _room_for(self, tokens: int, outputs: int) -> _Room:
        """Buffers that are large enough. They are replaced whole, so Ctrl-C or a fork cannot catch them half made."""
        room = self._room
        if tokens > room.tokens or outputs > room.outputs:
            self._room = self._new_room(max(tokens, room.tokens), max(outputs, room.outputs))
        return self._room

    def run(self, step: Step, cache: CacheMemory | None) -> np.ndarray:
        return self._run(step, cache, ffi.NULL)

    def profile(self, step: Step, cache: CacheMemory | None) -> tuple[np.ndarray, list[Cost]]:
        measured = ffi.new("tk_cost[]", len(self._ops))
        result = self._run(step, cache, measured)
        costs = []
        together: list[ops.Op] = []
        for instruction, cost in zip(self._lowering.instructions, measured, strict=True):
            together += instruction.sources
            if cost.nanoseconds or instruction.kind >= lib.TK_ATTEND:
                seconds = cost.nanoseconds / 1e9
                serial = seconds - cost.shared_nanoseconds / 1e9
                costs.append(Cost(ops=tuple(together), seconds=seconds, serial_seconds=serial, barriers=cost.barriers))
                together = []
        return result, costs

    def _run(self, step: Step, cache: CacheMemory | None, costs: Any) -> np.ndarray:
        assert cache is None or isinstance(cache, Cache)
        tokens = len(step.ids)
        outputs = len(step.rows)
        pool = self._engine.pool
        result = np.empty((outputs if self._output.selected else tokens, self._output.width), np.float32)
        indices = [ffi.from_buffer("int32_t[]", array) for array in (step.ids, step.slots, step.positions, step.rows)]
        with pool.lock:
            buffers = self._room_for(tokens, min(outputs, self._chunk or outputs)).pointers
            for number, array in enumerate((*step.inputs, result)):
                buffers[number] = ffi.from_buffer("float[]", array)
            fields = [tokens, outputs, self._chunk, *indices, buffers, cache.pointer if cache else ffi.NULL, costs]
            status = lib.tk_run(pool.handle, self._ops, len(self._ops), ffi.new("tk_step *", fields))
        require(status != lib.TK_NO_MEMORY, "out of memory while running the model")
        require(status != lib.TK_READ_FAILED, "the model file can no longer be read; was it changed while in use?")
        return result
