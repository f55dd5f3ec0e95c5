"""Runs a program one op at a time, so that each result can be looked at and each weight replaced."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ternkit._networks import Network
from ternkit._program import Backend, Buffer, Op, Program, Step, compile_on
from ternkit._tensors import Precision, Tensor


class Stream:
    """The activations of a network on some inputs. Each of `buffers` has the rows of all inputs, one after another."""

    def __init__(self, program: Program, network: Network, inputs: np.ndarray, backend: Backend) -> None:
        """`inputs` are ids (sequences, tokens), or features (batches, rows, features)."""
        self._backend = backend
        self._last_reader = {buffer: op.out for op in program.ops for buffer in op.reads}
        self._cache = None
        if network.takes_tokens:
            shape = network.as_language_model().cache_shape(1, inputs.shape[1], Precision.F32)
            self._cache = backend.allocate_cache(shape)
            self._steps = [Step.of_sequence(ids, 0, len(ids)) for ids in inputs]
        else:
            self._steps = [Step.of_rows(rows) for rows in inputs]
        self.buffers: dict[Buffer, np.ndarray] = {x: np.concatenate(inputs, dtype=np.float32) for x in program.inputs}

    def result(self, ops: tuple[Op, ...], weights: Mapping[str, Tensor]) -> np.ndarray:
        """Runs `ops`, which come next, and returns the last one's result. The stream stays where it is."""
        reads = tuple(dict.fromkeys(x for op in ops for x in op.reads if x in self.buffers))
        executable = compile_on(self._backend, Program(ops, weights, reads, ops[-1].out))
        inputs = [np.split(self.buffers[x], len(self._steps)) for x in reads]
        steps = [replace(step, inputs=tuple(parts)) for step, *parts in zip(self._steps, *inputs, strict=True)]
        return np.concatenate([executable.run(step, self._cache) for step in steps])

    def advance(self, op: Op, weights: Mapping[str, Tensor]) -> None:
        """Runs the next op, and drops the buffers that no later op reads."""
        self.buffers[op.out] = self.result((op,), weights)
        self.buffers = {x: values for x, values in self.buffers.items() if self._last_reader.get(x) is not op.out}
