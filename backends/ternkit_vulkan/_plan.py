"""Commands whose temporary buffers have no memory yet."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ternkit.plugin import ops, require
from ternkit_vulkan._commands import Command, Copy, Dispatch, Labeller, Recording
from ternkit_vulkan._device import Device
from ternkit_vulkan._memory import Arena, Heap, Region
from ternkit_vulkan._shaders import shader

TOKENS, SELECTED, FIXED = range(3)  # which of a step's counts bounds a RowRange
_GRID_ROW = 1 << 15
_GROUP_WORK = 1 << 14  # a workgroup that only streams memory takes about as long as this many multiply-adds


@dataclass(frozen=True, eq=False)
class Temporary:
    size: int  # bytes; it gets memory when its plan is recorded


Operand = Region | Temporary
Grid = tuple[int, ...]


@dataclass(frozen=True)
class RowRange:
    """The rows that a dispatch covers; RANGE in common.glsl."""

    kind: int
    first: int
    count: int


class Workspace:
    """The memory of one backend."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.heap = Heap(device)
        self.scratch = Arena(device, host=False)
        self.staging = Arena(device, host=True)
        self.unused = self.heap.take(256)  # bound where a shader's constants leave a buffer alone

    def copy(self, copies: Sequence[Copy]) -> None:
        Recording(self.device, copies, self.unused).submit()


def groups(count: int, size: int) -> int:
    """`count / size`, rounded up."""
    return -(-count // size)


def spans(total: int, most: int) -> list[tuple[int, int]]:
    """Cuts `total` items into runs of up to `most`, but at least one item. Returns each run's start and length."""
    length = max(1, most)
    return [(first, min(length, total - first)) for first in range(0, total, length)]


def flat(count: int, size: int = 1) -> Grid:
    """A grid with workgroups of `size` for `count` items, for a shader that uses FLAT_GROUP."""
    return min(groups(count, size), _GRID_ROW), groups(count, size * _GRID_ROW)


@dataclass
class Plan:
    """Collects dispatches and copies. `record` then gives their temporaries memory, and records them."""

    space: Workspace
    rows: RowRange = RowRange(FIXED, 0, 0)  # of the dispatches that are added next
    step: Operand | None = None  # their Step of common.glsl
    members: tuple[ops.Op, ...] = ()  # the ops that they work for
    # Each dispatch, or None for a copy, with its operands by binding.
    _entries: list[tuple[Dispatch | None, dict[int, Operand]]] = field(default_factory=list)

    def run(
        self, name: str, grid: Grid, work: int = 0, /, *, part_of: object = None, **values: Operand | float | None
    ) -> None:
        """Adds a dispatch. `values` are the shader's buffers, arguments and constants, by the names in its source.

        `work` and `part_of` are those of a Dispatch.
        """
        module = shader(name)
        gpu = self.space.device.gpu
        require(max(grid) <= gpu.groups, f"this step is too large for {gpu.name}")
        operands = {0: self.step} if self.step else {}
        constants = []
        arguments: dict[str, float] = {"kind": self.rows.kind, "first": self.rows.first, "extent": self.rows.count}
        for key, value in values.items():
            if isinstance(value, Region | Temporary):
                require(
                    value.size <= gpu.binding_bytes,
                    f"a buffer of {value.size:,} bytes is above the {gpu.binding_bytes:,} that"
                    f" {gpu.name} can bind; use a smaller batch or context",
                )
                operands[module.bindings[key]] = value
            elif value is not None and key in module.arguments:
                arguments[key] = value
            elif value is not None:
                constants.append((module.constants[key], int(value)))
        work = max(work, _GROUP_WORK * math.prod(grid))
        call = (module, tuple(sorted(constants)), module.pushed(arguments), (*grid, 1, 1)[:3])
        dispatch = Dispatch(*call, {}, work, part_of, self.members)
        self._entries.append((dispatch, operands))

    def copy(self, source: Operand, target: Operand) -> None:
        """Adds a copy of as many bytes as both hold."""
        self._entries.append((None, {0: source, 1: target}))

    def _placed(self) -> dict[Temporary, Region]:
        """Gives the temporaries memory. Those of one size share it when their lives do not overlap."""
        last_use = {operand: i for i, (_, operands) in enumerate(self._entries) for operand in operands.values()}
        free: defaultdict[int, list[int]] = defaultdict(list)
        numbers = dict[Temporary, int]()
        sizes = list[int]()
        for i, (_, operands) in enumerate(self._entries):
            own = [operand for operand in dict.fromkeys(operands.values()) if isinstance(operand, Temporary)]
            for temporary in own:
                if temporary not in numbers and free[temporary.size]:
                    numbers[temporary] = free[temporary.size].pop()
                elif temporary not in numbers:
                    numbers[temporary] = len(sizes)
                    sizes.append(temporary.size)
            for temporary in own:
                if last_use[temporary] == i:
                    free[temporary.size].append(numbers[temporary])
        regions = self.space.scratch.place(sizes)
        return {temporary: regions[number] for temporary, number in numbers.items()}

    def record(self, label: Labeller | None = None) -> Recording:
        placed = self._placed()
        commands = list[Command]()
        for dispatch, operands in self._entries:
            bound = {n: placed[x] if isinstance(x, Temporary) else x for n, x in operands.items()}
            commands.append(replace(dispatch, bindings=bound) if dispatch else Copy(bound[0], bound[1]))
        return Recording(self.space.device, commands, self.space.unused, label)
