"""Commands, the barriers between them, and their recording."""

import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import vulkan as vk

from ternkit_vulkan._device import Device
from ternkit_vulkan._memory import Region
from ternkit_vulkan._pipelines import Constants
from ternkit_vulkan._shaders import Shader

_STAGES = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_WRITES = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
_READS = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_TRANSFER_READ_BIT
_TO_DEVICE = vk.VkMemoryBarrier(srcAccessMask=_WRITES, dstAccessMask=_READS | _WRITES)
_TO_HOST = vk.VkMemoryBarrier(srcAccessMask=_WRITES, dstAccessMask=vk.VK_ACCESS_HOST_READ_BIT)
_LONGEST_WAVE = 256  # bounds the search for overlaps


@dataclass(frozen=True)
class Dispatch:
    shader: Shader
    constants: Constants
    arguments: bytes
    grid: tuple[int, ...]
    bindings: Mapping[int, Region]  # without those that its constants leave unused

    @property
    def touches(self) -> list[tuple[Region, bool]]:
        """Each region, and whether it is written."""
        return [(region, number in self.shader.written) for number, region in self.bindings.items()]


@dataclass(frozen=True)
class Copy:
    source: Region
    target: Region

    @property
    def touches(self) -> list[tuple[Region, bool]]:
        return [(self.source, False), (self.target, True)]


Command = Dispatch | Copy


def waves(commands: Iterable[Command]) -> list[list[Command]]:
    """Cuts commands into runs that may execute in any order: none writes what another reads or writes."""
    result: list[list[Command]] = [[]]
    touched: dict[Region, bool] = {}
    for command in commands:
        own = command.touches
        if len(result[-1]) == _LONGEST_WAVE or any(
            (writes or written) and region.overlaps(other)
            for region, writes in own
            for other, written in touched.items()
        ):
            result.append([])
            touched.clear()
        result[-1].append(command)
        for region, writes in own:
            touched[region] = writes or touched.get(region, False)
    return result


def _destroy(device: Device, pools: list[Any]) -> None:
    if os.getpid() == device.process:
        for pool, destroy in zip(pools, (vk.vkDestroyCommandPool, vk.vkDestroyDescriptorPool), strict=False):
            destroy(device.handle, pool, None)


class Recording:
    """A command buffer. Inner loops call the C functions directly: the wrappers cost ten times as much."""

    def __init__(self, device: Device, commands: Sequence[Command], unused: Region) -> None:
        self._device, self._kept = device, (commands, unused)  # what it refers to must outlive it
        self._pools = [
            vk.vkCreateCommandPool(device.handle, vk.VkCommandPoolCreateInfo(queueFamilyIndex=device.family), None)
        ]
        weakref.finalize(self, _destroy, device, self._pools).atexit = False
        info = vk.VkCommandBufferAllocateInfo(commandPool=self._pools[0], commandBufferCount=1)
        self._buffer = buffer = vk.vkAllocateCommandBuffers(device.handle, info)[0]
        dispatches = [command for command in commands if isinstance(command, Dispatch)]
        sets = dict(zip(map(id, dispatches), self._descriptor_sets(dispatches, unused), strict=True))

        vk.vkBeginCommandBuffer(buffer, vk.VkCommandBufferBeginInfo())
        for wave in waves(commands):
            self._barrier(_STAGES, _TO_DEVICE)  # the first waits for earlier submissions
            for command in wave:
                if isinstance(command, Dispatch):
                    self._dispatch(command, sets[id(command)])
                else:
                    self._copy(command.source, command.target)
        self._barrier(vk.VK_PIPELINE_STAGE_HOST_BIT, _TO_HOST)
        vk.vkEndCommandBuffer(buffer)
        self._submission = vk.VkSubmitInfo(pCommandBuffers=[buffer])
        device.pipelines.save()

    def submit(self) -> None:
        """Returns when the device has finished, even on Ctrl-C, since its memory is about to be used again."""
        try:
            vk.vkQueueSubmit(self._device.queue, 1, self._submission, None)
        finally:
            vk.vkQueueWaitIdle(self._device.queue)

    def _descriptor_sets(self, dispatches: Sequence[Dispatch], unused: Region) -> list[Any]:
        if not dispatches:
            return []
        device, kind = self._device, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
        slots = [(i, n, d.bindings.get(n, unused)) for i, d in enumerate(dispatches) for n in d.shader.numbers]
        sizes = [vk.VkDescriptorPoolSize(kind, len(slots))]
        info = vk.VkDescriptorPoolCreateInfo(maxSets=len(dispatches), pPoolSizes=sizes)
        self._pools.append(vk.vkCreateDescriptorPool(device.handle, info, None))
        layouts = [device.pipelines.layout(dispatch.shader).descriptors for dispatch in dispatches]
        info = vk.VkDescriptorSetAllocateInfo(descriptorPool=self._pools[1], pSetLayouts=layouts)
        sets, null = list(vk.vkAllocateDescriptorSets(device.handle, info)), vk.ffi.NULL
        buffers = vk.ffi.new("VkDescriptorBufferInfo[]", [(r.block.buffer, r.offset, r.size) for _, _, r in slots])
        writes = [
            (vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET, null, sets[i], number, 0, 1, kind, null, buffers + at)
            for at, (i, number, _) in enumerate(slots)
        ]
        vk.lib.vkUpdateDescriptorSets(device.handle, len(writes), writes, 0, null)
        return sets

    def _barrier(self, stages: int, barrier: Any) -> None:
        null = vk.ffi.NULL
        vk.lib.vkCmdPipelineBarrier(self._buffer, _STAGES, stages, 0, 1, vk.ffi.addressof(barrier), 0, null, 0, null)

    def _copy(self, source: Region, target: Region) -> None:
        span = (source.offset, target.offset, min(source.size, target.size))
        vk.lib.vkCmdCopyBuffer(self._buffer, source.block.buffer, target.block.buffer, 1, [span])

    def _dispatch(self, dispatch: Dispatch, descriptors: Any) -> None:
        buffer, pipelines, point = self._buffer, self._device.pipelines, vk.VK_PIPELINE_BIND_POINT_COMPUTE
        layout, arguments = pipelines.layout(dispatch.shader).pipeline, dispatch.arguments
        vk.lib.vkCmdBindPipeline(buffer, point, pipelines.pipeline(dispatch.shader, dispatch.constants))
        vk.lib.vkCmdBindDescriptorSets(buffer, point, layout, 0, 1, [descriptors], 0, vk.ffi.NULL)
        vk.lib.vkCmdPushConstants(buffer, layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, len(arguments), arguments)
        vk.lib.vkCmdDispatch(buffer, *dispatch.grid)
