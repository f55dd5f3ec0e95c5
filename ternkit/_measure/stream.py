"""A model's activations on some windows of text, advanced one op at a time."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ternkit._networks.specs import DecoderSpec
from ternkit._program.backend import Backend, CacheShape, compile_on
from ternkit._program.ops import Buffer, Op
from ternkit._program.program import Program, Step
from ternkit._tensors.precision import Precision
from ternkit._tensors.tensor import Tensor


class Stream:
    def __init__(self, program: Program, spec: DecoderSpec, windows: np.ndarray, backend: Backend) -> None:
        """`windows` are ids, (count, length). Each buffer is (count * length, width)."""
        self.buffers: dict[Buffer, np.ndarray] = {}
        self._backend, self._steps = backend, [Step.of_sequence(ids, 0, len(ids)) for ids in windows]
        self._last_reader = {buffer: op.out for op in program.ops for buffer in op.reads}
        self._cache = backend.allocate_cache(
            CacheShape(spec.layers, spec.kv_heads, spec.head_dim, 1, windows.shape[1], Precision.F32)
        )

    def result(self, ops: tuple[Op, ...], weights: Mapping[str, Tensor]) -> np.ndarray:
        """That of the last of `ops`, which come next. The stream stays where it is."""
        reads = tuple(dict.fromkeys(x for op in ops for x in op.reads if x in self.buffers))
        executable = compile_on(self._backend, Program(ops, weights, reads, ops[-1].out))
        inputs = [np.split(self.buffers[x], len(self._steps)) for x in reads]
        return np.concatenate(
            [
                executable.run(replace(step, inputs=tuple(parts)), self._cache)
                for step, *parts in zip(self._steps, *inputs, strict=True)
            ]
        )

    def advance(self, op: Op, weights: Mapping[str, Tensor]) -> None:
        self.buffers[op.out] = self.result((op,), weights)
        self.buffers = {x: values for x, values in self.buffers.items() if self._last_reader.get(x) is not op.out}
