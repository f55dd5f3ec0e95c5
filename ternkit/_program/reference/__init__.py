"""The `reference` backend: slow, plain numpy, and the definition that all others are held to."""

from collections.abc import Callable, Mapping, MutableMapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ternkit._program.backend import Backend, CacheMemory, CacheShape, Executable
from ternkit._program.ops import Op
from ternkit._program.program import Program, Step
from ternkit._program.reference import backward, forward, updates, windows
from ternkit._program.reference.forward import Cache, Context
from ternkit._tensors import Tensor

RULES = forward.RULES | backward.RULES | updates.RULES | windows.RULES


class ReferenceBackend(Backend):
    ops = frozenset(RULES)
    chunk = 512  # each step decodes every weight again

    def __init__(self, threads: int = 1) -> None:
        self._threads = threads
        self._codes: MutableMapping[Tensor, Tensor] = WeakKeyDictionary()

    def describe(self) -> dict[str, Any]:
        return {
            "name": "reference",
            "device": "cpu",
            "kernel": "numpy",
            "threads": self._threads,
            "int8_dot": False,
            "int8_dot_accelerated": False,
        }

    def compile(self, program: Program) -> Executable:
        own = {op: function for op in program.ops if (function := self.lower(op, program.weights))}
        return _Interpreter(program, self._threads, self._codes, own)

    def lower(self, op: Op, weights: Mapping[str, Tensor]) -> Callable[..., np.ndarray] | None:
        """A new backend can take over op by op: it returns a function from `op.reads`, as f32, to the result."""
        return None

    def allocate_cache(self, shape: CacheShape) -> CacheMemory:
        return Cache(shape)


class _Interpreter(Executable):
    def __init__(
        self,
        program: Program,
        threads: int,
        codes: MutableMapping[Tensor, Tensor],
        own: Mapping[Op, Callable[..., np.ndarray]],
    ) -> None:
        from threadpoolctl import ThreadpoolController

        self._program = program
        self._threads = threads
        self._blas = ThreadpoolController()
        self._codes = codes
        self._own = own
        self._last_reader = {buffer: op for op in program.ops for buffer in op.reads}

    def run(self, step: Step, cache: CacheMemory | None) -> np.ndarray:
        assert cache is None or isinstance(cache, Cache)
        program = self._program
        context = Context(
            program.weights, step, cache, dict(zip(program.inputs, step.inputs, strict=True)), self._codes
        )
        with self._blas.limit(limits=self._threads), np.errstate(all="ignore"):
            for op in program.ops:
                own = self._own.get(op)
                result = own(*(context.buffers[x] for x in op.reads)) if own else RULES[type(op)](op, context)
                context.buffers[op.out] = (
                    np.empty((len(step.ids), 0), np.float32) if result is None else result.astype(np.float32)
                )
                for buffer in {buffer for buffer in op.reads if self._last_reader[buffer] is op} - {program.output}:
                    del context.buffers[buffer]
        return context.buffers[program.output]
