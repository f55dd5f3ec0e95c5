"""Memory. Drivers allow few allocations, so regions are cut from blocks; a block is freed with its last region."""

import gc
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import vulkan as vk

from ternkit.plugin import require
from ternkit_vulkan._device import Device

_ALIGNMENT = 256  # the most that a device may ask of a binding's offset
_SMALLEST_BLOCK, _USUAL_BLOCK = 1 << 20, 128 << 20
_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
_VISIBLE = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
# Best first. Vulkan guarantees the last of each; reading uncached memory is many times slower.
_HOST_FLAGS = (_VISIBLE | vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT, _VISIBLE)
_DEVICE_FLAGS = (vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,)


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def _memory_type(device: Device, allowed: int, host: bool) -> int:
    memory = vk.vkGetPhysicalDeviceMemoryProperties(device.gpu.handle)
    return next(
        index
        for flags in (_HOST_FLAGS if host else _DEVICE_FLAGS)
        for index in range(memory.memoryTypeCount)
        if allowed >> index & 1 and memory.memoryTypes[index].propertyFlags & flags == flags
    )


def _check_room(device: Device, size: int) -> None:
    """Some drivers would go on in the host's memory, silently and many times slower."""
    gpu = device.gpu
    if sum(device.allocated) + size > gpu.memory:
        gc.collect()
    require(
        sum(device.allocated) + size <= gpu.memory,
        f"{gpu.name} has too little memory: this needs more than its {gpu.memory / 1e6:,.0f} MB;"
        " use --backend cpu, or a smaller job",
    )


def _free(device: Device, handles: dict[str, Any], size: int) -> None:
    if os.getpid() == device.process:
        vk.vkDestroyBuffer(device.handle, handles["buffer"], None)
        vk.vkFreeMemory(device.handle, handles.get("memory"), None)
        device.allocated.remove(size)


class Block:
    """One allocation, as one buffer."""

    def __init__(self, device: Device, size: int, host: bool) -> None:
        self.size, counted = size, 0 if host else size
        _check_room(device, counted)
        self.buffer = vk.vkCreateBuffer(device.handle, vk.VkBufferCreateInfo(size=size, usage=_USAGE), None)
        device.allocated.append(counted)
        handles = {"buffer": self.buffer}
        weakref.finalize(self, _free, device, handles, counted).atexit = False
        needs = vk.vkGetBufferMemoryRequirements(device.handle, self.buffer)
        kind = _memory_type(device, needs.memoryTypeBits, host)
        info = vk.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=kind)
        memory = handles["memory"] = vk.vkAllocateMemory(device.handle, info, None)
        vk.vkBindBufferMemory(device.handle, self.buffer, memory, 0)
        self.mapped = vk.vkMapMemory(device.handle, memory, 0, size, 0) if host else None


@dataclass(frozen=True)
class Region:
    block: Block
    offset: int
    size: int  # bytes

    def cut(self, start: int, size: int) -> "Region":
        assert start + size <= self.size
        return Region(self.block, self.offset + start, size)

    def overlaps(self, other: "Region") -> bool:
        return (
            self.block is other.block
            and self.offset < other.offset + other.size
            and other.offset < self.offset + self.size
        )

    def view(self, dtype: type[np.generic] = np.uint8) -> np.ndarray:
        """Of host memory, for as long as this region lives."""
        assert self.block.mapped
        return np.frombuffer(self.block.mapped, np.uint8, self.size, self.offset).view(dtype)


class Heap:
    """For what stays: each region is new."""

    def __init__(self, device: Device) -> None:
        self._device, self._taken = device, 0
        self._rest: Region | None = None

    def take(self, size: int) -> Region:
        room, block = round_up(size, _ALIGNMENT), min(max(self._taken // 2, _SMALLEST_BLOCK), _USUAL_BLOCK)
        self._taken += room
        if 4 * room > block:
            return Region(Block(self._device, room, host=False), 0, round_up(size, 4))
        rest = self._rest
        if not rest or rest.size < room:
            rest = Region(Block(self._device, block, host=False), 0, block)
        self._rest = rest.cut(room, rest.size - room)
        return rest.cut(0, round_up(size, 4))


class Arena:
    """For what lives during one submission: each placing uses the same memory again."""

    def __init__(self, device: Device, host: bool) -> None:
        self._device, self._host = device, host
        self._blocks: list[Block] = []

    def place(self, sizes: Sequence[int]) -> list[Region]:
        used, regions = dict.fromkeys(self._blocks, 0), {}
        left = sum(round_up(size, _ALIGNMENT) for size in sizes)
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            room = round_up(sizes[index], _ALIGNMENT)
            block = next((block for block, taken in used.items() if taken + room <= block.size), None)
            if not block:
                block = Block(self._device, max(room, _SMALLEST_BLOCK, min(left, _USUAL_BLOCK)), self._host)
                self._blocks.append(block)
            regions[index] = Region(block, used.get(block, 0), sizes[index])
            used[block], left = regions[index].offset + room, left - room
        return [regions[index] for index in range(len(sizes))]
