"""The `reference` backend: slow, plain numpy, and the definition that all others are held to."""

from collections.abc import Callable, Mapping, MutableMapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ternkit._program.backend import Backend, CacheMemory, CacheShape, Executable
from ternkit._program.ops import Op
from ternkit._program.program import Program, Step
from ternkit._program.reference import attention, backward, experts, forward, recurrent, updates, windows
from ternkit._program.reference.forward import Cache, Context, Rule
from ternkit._tensors import Precision, Tensor

_MODULES = (forward, backward, attention, recurrent, experts, windows, updates)
RULES: dict[type[Op], Rule] = {kind: rule for module in _MODULES for kind, rule in module.RULES.items()}


class ReferenceBackend(Backend):
    """Runs every op in numpy. A new backend can subclass it, and take over one op at a time in `lower`."""

    ops = frozenset(RULES)
    precisions = frozenset(Precision)
    chunk = 512  # each step decodes every weight again

    def __init_subclass__(cls) -> None:
        """A subclass has kernels of its own, so it takes only the precisions that it names, or the basic ones."""
        cls.precisions = vars(cls).get("precisions", Backend.precisions)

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
        return _Interpreter(self, program)

    def lower(self, op: Op, weights: Mapping[str, Tensor]) -> Callable[..., np.ndarray] | None:
        """A subclass's own function for `op`, from the f32 arrays of `op.reads` to the result. None keeps numpy's."""
        return None

    def allocate_cache(self, shape: CacheShape) -> CacheMemory:
        return Cache(shape)


class _Interpreter(Executable):
    def __init__(self, backend: ReferenceBackend, program: Program) -> None:
        from threadpoolctl import ThreadpoolController

        self._program = program
        self._threads = backend._threads
        self._codes = backend._codes
        self._lowered = {op: backend.lower(op, program.weights) for op in program.ops}
        self._blas = ThreadpoolController()
        self._last_reader = {buffer: op for op in program.ops for buffer in op.reads}

    def run(self, step: Step, cache: CacheMemory | None) -> np.ndarray:
        assert cache is None or isinstance(cache, Cache)
        program = self._program
        buffers = dict(zip(program.inputs, step.inputs, strict=True))
        context = Context(program.weights, step, cache, buffers, self._codes)
        no_columns = np.empty((len(step.ids), 0), np.float32)
        with self._blas.limit(limits=self._threads), np.errstate(all="ignore"):
            for op in program.ops:
                lowered = self._lowered[op]
                result = lowered(*(buffers[x] for x in op.reads)) if lowered else RULES[type(op)](op, context)
                buffers[op.out] = no_columns if result is None else result.astype(np.float32)
                for buffer in set(op.reads):
                    if self._last_reader[buffer] is op and buffer is not program.output:
                        del buffers[buffer]
        return buffers[program.output]
