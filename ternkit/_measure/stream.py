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
        self.buffers: dict[Buffer, np.ndarray] = {}
        if network.takes_tokens:
            shape = network.as_language_model().cache_shape(1, inputs.shape[1], Precision.F32)
            self._cache = backend.allocate_cache(shape)
            self._steps = [Step.of_sequence(ids, 0, len(ids)) for ids in inputs]
        else:
            self._steps = [Step.of_rows(rows) for rows in inputs]
            self.buffers = {x: np.concatenate(inputs, dtype=np.float32) for x in program.inputs}

    def advance(self, op: Op, weights: Mapping[str, Tensor]) -> None:
        """Runs the next op. Then it drops the buffers that no later op reads, and the mapped pages of its weights."""
        used = {name: weights[name] for name in op.weights_read}
        reads = tuple(dict.fromkeys(op.reads))
        executable = compile_on(self._backend, Program((op,), used, reads, op.out))
        result = np.empty((len(self._steps), len(self._steps[0].ids), op.out.width), np.float32)
        inputs = [np.split(self.buffers[x], len(self._steps)) for x in reads]
        for rows, step, *parts in zip(result, self._steps, *inputs, strict=True):
            rows[:] = executable.run(replace(step, inputs=tuple(parts)), self._cache)
        self.buffers[op.out] = result.reshape(-1, op.out.width)
        self.buffers = {x: values for x, values in self.buffers.items() if self._last_reader.get(x) is not op.out}
        for tensor in used.values():
            tensor.release()
