"""Memory. Drivers allow few allocations, so regions are cut from blocks; a block is freed with its last region."""

import gc
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import vulkan as vk

from ternkit.plugin import TernkitError, require
from ternkit_vulkan._device import Device
from ternkit_vulkan._gpus import BUDGET_EXTENSION, Gpu

_ALIGNMENT = 256  # the most that a device may ask of a binding's offset
_SMALLEST_BLOCK = 1 << 20
_USUAL_BLOCK = 128 << 20
_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
_LOCAL = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
_VISIBLE = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
_CACHED = vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT  # without it, the host reads many times slower
_ORDINARY = _LOCAL | _VISIBLE | _CACHED  # other flags mark memory for special uses


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def memory_types(gpu: Gpu, host: bool) -> list[int]:
    """The types that suit a block, best first. Of those with the same flags, a larger heap's is the better.

    Only an integrated GPU goes on in the host's memory, which is the same as its own. Any other would be many times
    slower there.
    """
    wanted = [_VISIBLE | _CACHED, _VISIBLE] if host else [_LOCAL, 0] if gpu.kind == "integrated" else [_LOCAL]
    ordinary = [(number, kind) for number, kind in enumerate(gpu.memory_types) if not kind.flags & ~_ORDINARY]
    ordinary.sort(key=lambda item: -gpu.heaps[item[1].heap])
    return list(dict.fromkeys(number for flags in wanted for number, kind in ordinary if kind.flags & flags == flags))


def capacity(gpu: Gpu) -> int:
    """The bytes of all heaps that may hold weights."""
    return sum(gpu.heaps[heap] for heap in {gpu.memory_types[number].heap for number in memory_types(gpu, host=False)})


def _budgets(gpu: Gpu) -> list[int]:
    """The bytes of each heap that the driver would still give, which other programs lower."""
    if BUDGET_EXTENSION not in gpu.extensions:
        return list(gpu.heaps)
    report = vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT()
    vk.vkGetPhysicalDeviceMemoryProperties2(gpu.handle, vk.VkPhysicalDeviceMemoryProperties2(pNext=report))
    return [budget - used for budget, used in zip(report.heapBudget, report.heapUsage, strict=True)]


def _type_with_room(device: Device, types: Sequence[int], size: int) -> int | None:
    budgets = _budgets(device.gpu)
    for number in types:
        heap = device.gpu.memory_types[number].heap
        taken = sum(held for where, held in device.allocated if where == heap)
        if size <= min(budgets[heap], device.gpu.heaps[heap] - taken):
            return number
    return None


def _chosen_type(device: Device, allowed: int, size: int, host: bool) -> int:
    """The best type in the mask `allowed` that has room. Some drivers would silently go on in the host's memory."""
    gpu = device.gpu
    types = [number for number in memory_types(gpu, host) if allowed >> number & 1]
    require(types, f"{gpu.name} has no memory for buffers")
    if _type_with_room(device, types, size) is None or len(device.allocated) >= gpu.allocations:
        gc.collect()
    many = f"{gpu.name} allows {gpu.allocations:,} allocations; keep fewer models open"
    require(len(device.allocated) < gpu.allocations, many)
    if (number := _type_with_room(device, types, size)) is not None:
        return number
    needed = size + sum(held for _, held in device.allocated)
    raise TernkitError(
        f"{gpu.name} has too little memory: this needs over {needed / 1e6:,.0f} MB, more than is free of its"
        f" {capacity(gpu) / 1e6:,.0f}; use --backend cpu, or a smaller job"
    )


class Block:
    """One allocation, as one buffer."""

    def __init__(self, device: Device, size: int, host: bool) -> None:
        self.size = size
        info = vk.VkBufferCreateInfo(size=size, usage=_USAGE)
        self.buffer = device.create(self, vk.vkCreateBuffer, vk.vkDestroyBuffer, info)
        needs = vk.vkGetBufferMemoryRequirements(device.handle, self.buffer)
        kind = _chosen_type(device, needs.memoryTypeBits, needs.size, host)
        info = vk.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=kind)
        memory = device.create(self, vk.vkAllocateMemory, vk.vkFreeMemory, info)
        entry = (device.gpu.memory_types[kind].heap, needs.size)
        device.allocated.append(entry)
        weakref.finalize(self, device.allocated.remove, entry)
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
        """A region of host memory as an array, valid while the region lives."""
        assert self.block.mapped
        return np.frombuffer(self.block.mapped, np.uint8, self.size, self.offset).view(dtype)


class Heap:
    """Device memory for what outlasts a step: each region is new."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._taken = 0
        self._rest: Region | None = None

    def take(self, size: int) -> Region:
        room = round_up(size, _ALIGNMENT)
        block_size = min(max(self._taken // 2, _SMALLEST_BLOCK), _USUAL_BLOCK)
        self._taken += room
        if 4 * room > block_size:
            return Region(Block(self._device, room, host=False), 0, round_up(size, 4))
        rest = self._rest
        if not rest or rest.size < room:
            rest = Region(Block(self._device, block_size, host=False), 0, block_size)
        self._rest = rest.cut(room, rest.size - room)
        return rest.cut(0, round_up(size, 4))


class Arena:
    """Memory for what lives during one step: each call of `place` uses the same memory again."""

    def __init__(self, device: Device, host: bool) -> None:
        self._device = device
        self._host = host
        self._blocks: list[Block] = []

    def place(self, sizes: Sequence[int]) -> list[Region]:
        used = dict.fromkeys(self._blocks, 0)
        regions = {}
        left = sum(round_up(size, _ALIGNMENT) for size in sizes)
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            room = round_up(sizes[index], _ALIGNMENT)
            block = next((block for block, taken in used.items() if taken + room <= block.size), None)
            if not block:
                block = Block(self._device, max(room, _SMALLEST_BLOCK, min(left, _USUAL_BLOCK)), self._host)
                self._blocks.append(block)
            regions[index] = Region(block, used.get(block, 0), sizes[index])
            used[block] = regions[index].offset + room
            left -= room
        return [regions[index] for index in range(len(sizes))]
