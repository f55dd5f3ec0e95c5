"""What a backend provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ternkit._base import require
from ternkit._program.ops import Op
from ternkit._program.program import Program, Step
from ternkit._tensors import Precision, Tensor


@dataclass(frozen=True)
class CacheShape:
    """The size of a KV cache. It has a slot for each sequence that can run at once."""

    layers: int
    kv_heads: int
    head_dim: int
    slots: int
    capacity: int  # positions per slot
    precision: Precision  # f32, f16, or i8 with a scale per token and head


class CacheMemory(ABC):
    """A KV cache's keys and values, in a layout of the backend's choice."""

    @abstractmethod
    def copy(self, source: int, target: int, length: int) -> None:
        """Copies the first `length` positions of one slot to another."""


class Executable(ABC):
    """A program, compiled for one backend."""

    @abstractmethod
    def run(self, step: Step, cache: CacheMemory | None) -> np.ndarray:
        """Runs one step, whose indices the core has checked, and returns the output as a new f32 array."""


class Backend(ABC):
    """Runs programs on a device. A token's result must not depend on batch, chunking, thread count or cache reuse."""

    ops: frozenset[type[Op]]  # those that it can run
    chunk = 128  # tokens per step at which a long prompt runs best

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Facts to show: at least `name`, `device`, `kernel`, `threads`, `int8_dot` and `int8_dot_accelerated`."""

    @abstractmethod
    def compile(self, program: Program) -> Executable:
        """Prepares a program, all of whose ops are among `ops`, for many steps."""

    @abstractmethod
    def allocate_cache(self, shape: CacheShape) -> CacheMemory:
        """A new KV cache, for any executable of this backend."""

    def fetch(self, tensors: Iterable[Tensor]) -> None:  # noqa: B027
        """Copies back tensors that training ops changed, for a backend that keeps its own copies."""

    def memory_bandwidth(self) -> float | None:
        """Bytes a second that the device reads from memory, measured now; None if it cannot tell."""
        return None


def compile_on(backend: Backend, program: Program) -> Executable:
    missing = sorted({type(op).__name__ for op in program.ops if type(op) not in backend.ops})
    require(not missing, f"backend {backend.describe()['name']} lacks the op {', '.join(missing)}; choose another")
    return backend.compile(program)
