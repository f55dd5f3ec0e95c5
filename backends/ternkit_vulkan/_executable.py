"""A program as command buffers, one for each range of token counts, so that a step records nothing."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ternkit.plugin import CacheMemory, Cost, Executable, Program, Step, ops, require
from ternkit_vulkan import _recurrent
from ternkit_vulkan._cache import Cache
from ternkit_vulkan._commands import Dispatch, Labeller, Recording, Stage
from ternkit_vulkan._context import Context
from ternkit_vulkan._kernels import Kernel
from ternkit_vulkan._lowering import lower
from ternkit_vulkan._memory import Region, round_up
from ternkit_vulkan._plan import Plan, Temporary, Workspace
from ternkit_vulkan._weights import Store

_MOST_TOKENS = 1 << 15  # a grid has a row of workgroups for each
_MOST_REPLAYS = 64
_NO_BOUND = 2**31 - 1  # the count of a FIXED range of rows


def _range_top(count: int) -> int:
    """The top of a count's range: powers of two up to 64, and then four steps to each doubling."""
    power = 1 << (count - 1).bit_length() if count else 0
    return power if power <= 64 else round_up(count, power // 8)


def _dispatches(stage: Stage) -> list[Dispatch]:
    return [command for command in stage if isinstance(command, Dispatch)]


def _has_dispatches(stage: Stage) -> bool:
    return bool(_dispatches(stage))


def _members(stage: Stage) -> tuple[ops.Op, ...]:
    return tuple(dict.fromkeys(op for dispatch in _dispatches(stage) for op in dispatch.members))


def _cost(section: list[Stage], seconds: float) -> Cost:
    """A section counts as serial if each of its stages is a single workgroup."""
    commands = [command for stage in section for command in stage]
    serial = all(sum(math.prod(dispatch.grid) for dispatch in _dispatches(stage)) == 1 for stage in section)
    counts = {"barriers": len(section), "dispatches": len(_dispatches(commands))}
    return Cost(ops=_members(commands), seconds=seconds, serial_seconds=seconds * serial, **counts)


@dataclass(frozen=True)
class _Replay:
    """A recording, and the host memory that it reads and writes."""

    recording: Recording
    table: np.ndarray  # the Step of common.glsl: the counts, then a row for each token
    ordered: np.ndarray  # of sequences.glsl; empty without recurrent ops
    inputs: list[np.ndarray]  # the program's, then the schedules
    output: np.ndarray


class VulkanExecutable(Executable):
    def __init__(self, program: Program, space: Workspace, store: Store, kernel: Kernel) -> None:
        self._program = program
        self._space = space
        self._store = store
        self._kernel = kernel
        self._weights = dict(program.weights)
        schedules = {op.schedule for op in program.ops if isinstance(op, ops.Update | ops.StochasticUpdate)}
        self._schedules = [*schedules, *{op.widths for op in program.ops if isinstance(op, ops.RoundToWidth)}]
        self._selects = any(op.out.selected for op in program.ops)
        self._recurs = any(isinstance(op, ops.CausalConv | ops.DeltaRule) for op in program.ops)
        self._written = {self._weights[name] for op in program.ops for name in op.weights_written}
        self._constants: dict[ops.Op, Region] = {}
        self._replays: dict[tuple[object, int, int, Labeller | None], _Replay] = {}
        self._key = object()  # stands for this program among a cache's recordings
        for op in program.ops:  # so that a model which does not fit fails as it loads
            if isinstance(op, ops.Gather | ops.MatMul | ops.ExpertMatMul | ops.Rescore):
                store.matrix(self._weights[op.weights_read[0]])

    def _record(self, tokens: int, outputs: int, label: Labeller | None, cache: Cache | None) -> _Replay:
        program = self._program
        shapes = [(1 + tokens, 4), (1 + tokens if self._recurs else 0, 2), *((tokens, x.width) for x in program.inputs)]
        shapes += [self._weights[name].shape for name in self._schedules]
        shapes.append((outputs if program.output.selected else tokens, program.output.width))
        regions = self._space.staging.place([4 * rows * cols for rows, cols in shapes])
        *given, result = regions
        step, ordered, *copies = (Temporary(region.size) for region in given)
        plan = Plan(self._space, step=step)
        for region, copy in zip(given, [step, ordered, *copies], strict=True):
            if region.size:
                plan.copy(region, copy)
        c = Context(plan, self._store, self._weights, self._constants, cache, self._kernel, tokens, ordered=ordered)
        c.buffers.update(zip(program.inputs, copies, strict=False))
        c.schedules.update(zip(self._schedules, copies[len(program.inputs) :], strict=True))
        lower(program, c, outputs, result if result.size else None)
        views = [region.view(np.float32).reshape(shape) for region, shape in zip(regions, shapes, strict=True)]
        table, order, *inputs, output = views
        return _Replay(plan.record(label), table.view(np.int32), order.view(np.int32), inputs, output)

    def _replay(self, step: Step, cache: Cache | None, label: Labeller | None) -> _Replay:
        tokens = len(step.ids)
        require(tokens <= _MOST_TOKENS, f"a Vulkan step takes up to {_MOST_TOKENS} tokens; use --accumulate")
        if cache:
            cache.reserve(int(step.positions.max()) + 1)
        replays = cache.storage.replays if cache else self._replays
        key = (self._key, _range_top(tokens), _range_top(len(step.rows)) if self._selects else 0, label)
        replays[key] = replays.pop(key) if key in replays else self._record(*key[1:], cache)  # the latest comes last
        if len(replays) > _MOST_REPLAYS:
            del replays[next(iter(replays))]
        return replays[key]

    def _run(self, step: Step, cache: CacheMemory | None, label: Labeller | None) -> tuple[np.ndarray, Recording]:
        assert cache is None or isinstance(cache, Cache)
        tokens = len(step.ids)
        outputs = len(step.rows)
        with self._space.device.held():
            replay = self._replay(step, cache, label)
            replay.table[0, :3] = tokens, outputs, _NO_BOUND
            for column, values in enumerate((step.ids, step.slots, step.positions, step.rows)):
                replay.table[1 : 1 + len(values), column] = values
            if self._recurs:
                _recurrent.order_by_sequence(step.slots, replay.ordered)
            given = [*step.inputs[: len(self._program.inputs)], *(self._weights[s].data for s in self._schedules)]
            for place, values in zip(replay.inputs, given, strict=True):
                place[: len(values)] = values
            self._store.changed.update(self._written)
            replay.recording.submit()
            return replay.output[: outputs if self._program.output.selected else tokens].copy(), replay.recording

    def run(self, step: Step, cache: CacheMemory | None) -> np.ndarray:
        return self._run(step, cache, None)[0]

    def time(self, step: Step, cache: CacheMemory | None) -> float:
        """By the device's clock if it has one, and then without the copies from and to the host."""
        if not self._space.device.gpu.tick_bits:
            return super().time(step, cache)
        return sum(cost.seconds for cost in self._costs(step, cache, _has_dispatches)[1] if cost.ops)

    def profile(self, step: Step, cache: CacheMemory | None) -> tuple[np.ndarray, list[Cost]]:
        gpu = self._space.device.gpu
        require(gpu.tick_bits, f"{gpu.name} has no timestamps, so it cannot say where a step's time goes")
        return self._costs(step, cache, _members)

    def _costs(self, step: Step, cache: CacheMemory | None, label: Labeller) -> tuple[np.ndarray, list[Cost]]:
        with self._space.device.held():
            result, recording = self._run(step, cache, label)
            costs = list(map(_cost, recording.sections, recording.seconds()))
        costs[-1] = replace(costs[-1], barriers=costs[-1].barriers + 1)  # the host waits behind one more
        return result, costs
