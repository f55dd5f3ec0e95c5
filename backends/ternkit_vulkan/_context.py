"""What the rules that turn ops into dispatches work with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ternkit.plugin import Tensor, ops
from ternkit_vulkan._cache import Cache
from ternkit_vulkan._gpus import Gpu
from ternkit_vulkan._kernels import Kernel
from ternkit_vulkan._memory import Region
from ternkit_vulkan._plan import Grid, Plan, Temporary, groups
from ternkit_vulkan._weights import Matrix, Store


@dataclass(frozen=True)
class Quantized:
    """`source` as int8 `codes`, with one of `steps`, their scales, for each `block` of an input `width` wide."""

    source: Temporary
    width: int
    block: int
    codes: Temporary
    steps: Temporary


@dataclass
class Context:
    """A recording in the making: its plan, the weights, and where each of the program's buffers is."""

    plan: Plan
    store: Store
    weights: Mapping[str, Tensor]
    constants: dict[ops.Op, Region]  # kept with the program
    cache: Cache | None
    kernel: Kernel
    tokens: int  # the most that the recording serves
    buffers: dict[ops.Buffer, Temporary] = field(default_factory=dict)
    schedules: dict[str, Temporary] = field(default_factory=dict)  # weights that the host sets for each step
    ordered: Temporary | None = None  # of sequences.glsl, if the program has recurrent ops
    # group_picks' results, by the routes, the experts and the size of a batch.
    batches: dict[tuple[Temporary, int, int], dict[str, Temporary]] = field(default_factory=dict)
    quantized: Quantized | None = None  # the latest, for the products that share an input

    def __getitem__(self, buffer: ops.Buffer) -> Temporary:
        return self.buffers[buffer]

    def optional(self, buffer: ops.Buffer | None) -> Temporary | None:
        return self.buffers[buffer] if buffer else None

    @property
    def gpu(self) -> Gpu:
        return self.plan.space.device.gpu

    @property
    def rows(self) -> int:
        return self.plan.rows.count

    def result(self, op: ops.Op) -> Temporary:
        self.buffers[op.out] = Temporary(4 * self.rows * op.out.width)
        return self.buffers[op.out]

    def columns(self, width: int, threads: int = 128) -> Grid:
        """A grid with a thread for each column of each row."""
        return groups(width, threads), self.rows

    def threads(self, width: int) -> int:
        """The size of a workgroup that has a whole row."""
        wanted = 64 if width <= 512 else 256 if width <= 2048 else 1024
        return min(wanted, self.gpu.threads // 64 * 64)

    def matrix(self, name: str, gradient: bool = False) -> Matrix:
        return self.store.matrix(self.weights[name], gradient)

    def vector(self, name: str) -> Region:
        return self.store.vector(self.weights[name])

    def optional_vector(self, name: str | None) -> Region | None:
        return self.vector(name) if name else None

    def constant(self, op: ops.Op, array: np.ndarray | None) -> Region | None:
        if array is not None and op not in self.constants:
            self.constants[op] = self.store.constant(array)
        return self.constants.get(op)


Rule = Callable[[Any, Context], None]
