"""What a backend provides."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ternkit._base import TernkitError, require
from ternkit._program.ops import Op
from ternkit._program.program import Program, Step
from ternkit._tensors import BASIC, LazyWeights, Precision, Tensor, quantize

_WIDENED = WeakKeyDictionary[Tensor, Tensor]()  # so that all programs of a model share one copy


@dataclass(frozen=True)
class CacheShape:
    """The size of a cache. It has a slot for each sequence that can run at once.

    A slot has keys and values for `layers` layers, which only grow, and a *state*, which steps overwrite: the rings
    of windowed layers, and what recurrent layers keep. Most models have no state, and no keyword field applies.
    """

    layers: int
    kv_heads: int
    head_dim: int
    slots: int
    capacity: int  # positions per slot
    precision: Precision  # of keys and values: f32, f16, or i8 with a scale per token and head
    _: KW_ONLY
    window_layers: int = 0
    window: int = 0  # the most keys that a token sees in one of those
    ring: int = 0  # positions that each of those holds: a multiple of 16, and enough for a window and a step
    recurrent: int = 0  # f32 values
    snapshots: int = 0  # further states, numbered from `slots` on, which only `copy_state` touches


class CacheMemory(ABC):
    """A cache's keys, values and states, in a layout of the backend's choice."""

    @abstractmethod
    def copy(self, source: int, target: int, length: int) -> None:
        """Copies the keys and values of the first `length` positions from one slot to another, but not its state."""

    def copy_state(self, source: int, target: int, length: int) -> None:
        """Copies the state of one slot or snapshot to another. No position from `length` on has been written to it.

        Only a backend that has WindowAttention, CausalConv or DeltaRule needs it.
        """
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Cost:
    """What some ops that a backend runs as one have cost in a step."""

    ops: tuple[Op, ...]  # none for copies between a GPU and the host
    seconds: float
    serial_seconds: float  # the part in which only one thread had work
    barriers: int  # times that the threads waited for each other
    dispatches: int = 0  # runs of a GPU's shaders


class Executable(ABC):
    """A program, compiled for one backend."""

    @abstractmethod
    def run(self, step: Step, cache: CacheMemory | None) -> np.ndarray:
        """Runs one step, whose indices the core has checked, and returns the output as a new f32 array."""

    def time(self, step: Step, cache: CacheMemory | None) -> float:
        """Runs one step, and returns the seconds that its ops took. A device with a clock of its own can use that."""
        start = time.perf_counter()
        self.run(step, cache)
        return time.perf_counter() - start

    def profile(self, step: Step, cache: CacheMemory | None) -> tuple[np.ndarray, list[Cost]]:
        """Like `run`, and also says where the time went. A backend need not have it."""
        raise TernkitError("this backend cannot say where a step's time goes; choose cpu or vulkan")


class Backend(ABC):
    """Runs programs on a device. A token's result must not depend on batch, chunking, thread count or cache reuse."""

    ops: frozenset[type[Op]]  # those that it can run
    precisions = BASIC  # of the weights that it takes. Others reach it as i8, with the same values
    chunk = 128  # tokens per step at which a long prompt runs best

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Facts to show: at least `name`, `device`, `kernel`, `threads`, `int8_dot` and `int8_dot_accelerated`."""

    @abstractmethod
    def compile(self, program: Program) -> Executable:
        """Prepares a program, all of whose ops are among `ops`, for many steps."""

    @abstractmethod
    def allocate_cache(self, shape: CacheShape) -> CacheMemory:
        """A new cache, for any executable of this backend."""

    def fetch(self, tensors: Iterable[Tensor]) -> None:  # noqa: B027
        """Copies back tensors that training ops changed, for a backend that keeps its own copies."""

    def memory_bandwidth(self) -> float | None:
        """Bytes a second that the device reads from memory, measured now; None if it cannot tell."""
        return None


def compile_on(backend: Backend, program: Program) -> Executable:
    missing = sorted({type(op).__name__ for op in program.ops if type(op) not in backend.ops})
    require(not missing, f"backend {backend.describe()['name']} lacks the op {', '.join(missing)}; choose another")
    written = {name for op in program.ops for name in op.weights_written}

    def taken(name: str) -> Tensor:
        tensor = program.weights[name]
        if tensor.effective in backend.precisions:
            return tensor
        trains = tensor.is_latent or name in written
        require(not trains, f"backend {backend.describe()['name']} cannot train {tensor.effective}; choose another")
        if tensor not in _WIDENED:
            _WIDENED[tensor] = quantize(tensor, Precision.I8)
        return _WIDENED[tensor]

    takes_all = backend.precisions == set(Precision)
    return backend.compile(program if takes_all else replace(program, weights=LazyWeights(program.weights, taken)))
