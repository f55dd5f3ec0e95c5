"""Commands whose temporary buffers have no memory yet."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ternkit.plugin import require
from ternkit_vulkan._commands import Command, Copy, Dispatch, Recording
from ternkit_vulkan._device import Device
from ternkit_vulkan._memory import Arena, Heap, Region
from ternkit_vulkan._shaders import shader

TOKENS, SELECTED, FIXED = range(3)  # which of a step's counts bounds a window
_GRID_ROW = 1 << 15


@dataclass(frozen=True, eq=False)
class Temporary:
    size: int  # bytes


Operand = Region | Temporary
Grid = tuple[int, ...]


@dataclass(frozen=True)
class Window:
    """The rows that a dispatch covers; see common.glsl."""

    kind: int
    first: int
    rows: int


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
    return -(-count // size)


def flat(count: int, size: int = 1) -> Grid:
    """Workgroups of `size` for `count` items, for a shader that uses FLAT_GROUP."""
    return min(groups(count, size), _GRID_ROW), groups(count, size * _GRID_ROW)


@dataclass
class Plan:
    space: Workspace
    window: Window = Window(FIXED, 0, 0)
    step: Operand | None = None
    # Each dispatch, or None for a copy, with its operands by binding.
    _entries: list[tuple[Dispatch | None, dict[int, Operand]]] = field(default_factory=list)

    def run(self, name: str, grid: Grid, **values: Operand | float | None) -> None:
        """`values` are the shader's buffers, arguments and constants, by the names in its source."""
        program = shader(name)
        gpu = self.space.device.gpu
        window = self.window
        require(max(grid) <= gpu.groups, f"this step is too large for {gpu.name}")
        operands = {0: self.step} if self.step else {}
        constants = []
        arguments: dict[str, float] = {"kind": window.kind, "first": window.first, "extent": window.rows}
        for key, value in values.items():
            if isinstance(value, Region | Temporary):
                require(
                    value.size <= gpu.binding_bytes,
                    f"a buffer of {value.size:,} bytes is above the {gpu.binding_bytes:,} that"
                    f" {gpu.name} can bind; use a smaller batch or context",
                )
                operands[program.bindings[key]] = value
            elif value is not None and key in program.arguments:
                arguments[key] = value
            elif value is not None:
                constants.append((program.constants[key], int(value)))
        dispatch = Dispatch(program, tuple(sorted(constants)), program.pushed(arguments), (*grid, 1, 1)[:3], {})
        self._entries.append((dispatch, operands))

    def copy(self, source: Operand, target: Operand) -> None:
        """As many bytes as both hold."""
        self._entries.append((None, {0: source, 1: target}))

    def _placed(self) -> dict[Temporary, Region]:
        """Temporaries of one size share memory when their lives do not overlap."""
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

    def record(self) -> Recording:
        placed = self._placed()
        commands = list[Command]()
        for dispatch, operands in self._entries:
            bound = {
                n: placed[operand] if isinstance(operand, Temporary) else operand for n, operand in operands.items()
            }
            commands.append(replace(dispatch, bindings=bound) if dispatch else Copy(bound[0], bound[1]))
        return Recording(self.space.device, commands, self.space.unused)
