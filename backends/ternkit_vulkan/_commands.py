"""Commands, the barriers between them, and their recording."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import vulkan as vk

from ternkit.plugin import ops
from ternkit_vulkan._device import Device
from ternkit_vulkan._memory import Region
from ternkit_vulkan._pipelines import Constants, Pipelines
from ternkit_vulkan._shaders import Shader

_DEVICE_WORK = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_WRITES = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
_READS = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_TRANSFER_READ_BIT
_TO_DEVICE = vk.VkMemoryBarrier(srcAccessMask=_WRITES, dstAccessMask=_READS | _WRITES)
_TO_HOST = vk.VkMemoryBarrier(srcAccessMask=_WRITES, dstAccessMask=vk.VK_ACCESS_HOST_READ_BIT)
_LONGEST_STAGE = 256  # commands; bounds the search for overlaps
# Multiply-adds. That is 0.3 s of a weak integrated GPU, and 14 decoded tokens of BitNet 2B4T.
_SUBMISSION_WORK = 1 << 35
_NULL = vk.ffi.NULL


@dataclass(frozen=True, eq=False)
class Dispatch:
    shader: Shader
    constants: Constants
    arguments: bytes
    grid: tuple[int, ...]
    bindings: Mapping[int, Region]  # without those that its constants leave unused
    work: int  # multiply-adds, roughly
    part_of: object  # dispatches with the same one, if not None, write different elements of one result
    members: tuple[ops.Op, ...]  # the program's ops that it works for

    @property
    def touches(self) -> list[tuple[Region, bool]]:
        """Each region, and whether it is written."""
        return [(region, number in self.shader.written) for number, region in self.bindings.items()]


@dataclass(frozen=True)
class Copy:
    source: Region
    target: Region
    work = 0
    part_of = None

    @property
    def touches(self) -> list[tuple[Region, bool]]:
        return [(self.source, False), (self.target, True)]


Command = Dispatch | Copy
Stage = list[Command]  # the commands between two barriers


def _conflicts(command: Command, touched: Mapping[tuple[Region, object], bool]) -> bool:
    return any(
        (writes or written) and region.overlaps(other) and (whole is None or whole is not command.part_of)
        for region, writes in command.touches
        for (other, whole), written in touched.items()
    )


def stages(commands: Iterable[Command]) -> list[Stage]:
    """Cuts commands into stages, within which they may run in any order: none writes what another reads or writes."""
    result: list[Stage] = [[]]
    touched: dict[tuple[Region, object], bool] = {}
    work = 0
    for command in commands:
        if len(result[-1]) == _LONGEST_STAGE or work >= _SUBMISSION_WORK or _conflicts(command, touched):
            result.append([])
            touched.clear()
            work = 0
        result[-1].append(command)
        work += command.work
        for region, writes in command.touches:
            touched[region, command.part_of] = writes or touched.get((region, command.part_of), False)
    return result


def submissions(all_stages: Iterable[Stage]) -> list[list[Stage]]:
    """Groups stages into submissions. A driver resets a GPU that is busy with one for some seconds."""
    result: list[list[Stage]] = [[]]
    work = 0
    for stage in all_stages:
        own = sum(command.work for command in stage)
        if work and work + own > _SUBMISSION_WORK:
            result.append([])
            work = 0
        result[-1].append(stage)
        work += own
    return result


Labeller = Callable[[Stage], Hashable]  # neighbouring stages with the same label are timed as one section


class Recording:
    """Commands in command buffers. Inner loops call the C functions directly: the wrappers cost ten times as much."""

    def __init__(
        self, device: Device, commands: Sequence[Command], unused: Region, label: Labeller | None = None
    ) -> None:
        self._device = device
        self._kept = (commands, unused)  # the memory that it refers to must outlive it
        dispatches = [command for command in commands if isinstance(command, Dispatch)]
        sets = dict(zip(dispatches, self._descriptor_sets(dispatches, unused), strict=True))
        all_stages = stages(commands)
        self.sections = [list(section) for _, section in groupby(all_stages, label)] if label else []
        self._timestamps = self._query_pool(len(self.sections) + 1) if label else None
        queries = {id(section[0]): number for number, section in enumerate(self.sections)}
        parts = submissions(all_stages)
        buffers = self._command_buffers(len(parts))
        for buffer, part in zip(buffers, parts, strict=True):
            vk.vkBeginCommandBuffer(buffer, vk.VkCommandBufferBeginInfo())
            for stage in part:
                self._timestamp(buffer, queries.get(id(stage)))
                _barrier(buffer, _DEVICE_WORK, _TO_DEVICE)  # it waits for earlier submissions too
                for command in stage:
                    if isinstance(command, Dispatch):
                        _dispatch(buffer, command, device.pipelines, sets[command])
                    else:
                        _copy(buffer, command.source, command.target)
            if part is parts[-1]:
                self._timestamp(buffer, len(self.sections) or None)
                _barrier(buffer, vk.VK_PIPELINE_STAGE_HOST_BIT, _TO_HOST)
            vk.vkEndCommandBuffer(buffer)
        self._submissions = [vk.VkSubmitInfo(pCommandBuffers=[buffer]) for buffer in buffers]
        device.pipelines.save()

    def submit(self) -> None:
        """Runs the commands and waits for the device, even on Ctrl-C, since its memory is about to be used again."""
        try:
            for submission in self._submissions:
                vk.vkQueueSubmit(self._device.queue, 1, submission, None)
        finally:
            vk.vkQueueWaitIdle(self._device.queue)

    def seconds(self) -> list[float]:
        """What each section took in the last submission, by the device's clock."""
        gpu = self._device.gpu
        ticks = vk.ffi.new("uint64_t[]", len(self.sections) + 1)
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        vk.vkGetQueryPoolResults(self._device.handle, self._timestamps, 0, len(ticks), 8 * len(ticks), ticks, 8, flags)
        return [(end - start) % (1 << gpu.tick_bits) * gpu.tick for start, end in pairwise(ticks)]

    def _query_pool(self, count: int) -> Any:
        info = vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=count)
        return self._device.create(self, vk.vkCreateQueryPool, vk.vkDestroyQueryPool, info)

    def _timestamp(self, buffer: Any, query: int | None) -> None:
        """Has the device note when all earlier commands have ended."""
        if query == 0:
            vk.vkCmdResetQueryPool(buffer, self._timestamps, 0, len(self.sections) + 1)
        if query is not None:
            vk.vkCmdWriteTimestamp(buffer, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, self._timestamps, query)

    def _command_buffers(self, count: int) -> list[Any]:
        info = vk.VkCommandPoolCreateInfo(queueFamilyIndex=self._device.gpu.family)
        pool = self._device.create(self, vk.vkCreateCommandPool, vk.vkDestroyCommandPool, info)
        info = vk.VkCommandBufferAllocateInfo(commandPool=pool, commandBufferCount=count)
        return list(vk.vkAllocateCommandBuffers(self._device.handle, info))

    def _descriptor_sets(self, dispatches: Sequence[Dispatch], unused: Region) -> list[Any]:
        if not dispatches:
            return []
        device = self._device
        kind = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
        bindings = []
        for i, dispatch in enumerate(dispatches):
            bindings += [(i, n, dispatch.bindings.get(n, unused)) for n in dispatch.shader.binding_numbers]
        sizes = [vk.VkDescriptorPoolSize(kind, len(bindings))]
        info = vk.VkDescriptorPoolCreateInfo(maxSets=len(dispatches), pPoolSizes=sizes)
        pool = device.create(self, vk.vkCreateDescriptorPool, vk.vkDestroyDescriptorPool, info)
        layouts = [device.pipelines.layout(dispatch.shader).descriptors for dispatch in dispatches]
        info = vk.VkDescriptorSetAllocateInfo(descriptorPool=pool, pSetLayouts=layouts)
        sets = list(vk.vkAllocateDescriptorSets(device.handle, info))
        buffers = vk.ffi.new("VkDescriptorBufferInfo[]", [(r.block.buffer, r.offset, r.size) for _, _, r in bindings])
        writes = [
            (vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET, _NULL, sets[i], number, 0, 1, kind, _NULL, buffers + at)
            for at, (i, number, _) in enumerate(bindings)
        ]
        vk.lib.vkUpdateDescriptorSets(device.handle, len(writes), writes, 0, _NULL)
        return sets


def _barrier(buffer: Any, waiting: int, barrier: Any) -> None:
    vk.lib.vkCmdPipelineBarrier(buffer, _DEVICE_WORK, waiting, 0, 1, vk.ffi.addressof(barrier), 0, _NULL, 0, _NULL)


def _copy(buffer: Any, source: Region, target: Region) -> None:
    span = (source.offset, target.offset, min(source.size, target.size))
    vk.lib.vkCmdCopyBuffer(buffer, source.block.buffer, target.block.buffer, 1, [span])


def _dispatch(buffer: Any, dispatch: Dispatch, pipelines: Pipelines, descriptors: Any) -> None:
    point = vk.VK_PIPELINE_BIND_POINT_COMPUTE
    arguments = dispatch.arguments
    layout = pipelines.layout(dispatch.shader).pipeline
    vk.lib.vkCmdBindPipeline(buffer, point, pipelines.pipeline(dispatch.shader, dispatch.constants))
    vk.lib.vkCmdBindDescriptorSets(buffer, point, layout, 0, 1, [descriptors], 0, _NULL)
    vk.lib.vkCmdPushConstants(buffer, layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, len(arguments), arguments)
    vk.lib.vkCmdDispatch(buffer, *dispatch.grid)
