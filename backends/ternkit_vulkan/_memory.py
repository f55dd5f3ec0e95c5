"""Memory. Drivers allow few allocations, so regions are cut from blocks; a block is freed with its last region."""

import gc
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import vulkan as vk

from ternkit.plugin import TernkitError, require
from ternkit_vulkan._device import Device
from ternkit_vulkan._gpus import Gpu

_ALIGNMENT = 256  # the most that a device may ask of a binding's offset
_SMALLEST_BLOCK = 1 << 20
_USUAL_BLOCK = 128 << 20
_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
_VISIBLE = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
# Best first. Vulkan guarantees the last of each; reading uncached memory is many times slower.
HOST_FLAGS = (_VISIBLE | vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT, _VISIBLE)
DEVICE_FLAGS = (vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,)


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def memory_type(gpu: Gpu, allowed: int, wanted: Sequence[int]) -> int:
    """The best type in the mask `allowed`, on the largest heap: a GPU may have a small one with the same flags."""
    types = gpu.memory_types
    for flags in wanted:
        fitting = [i for i, kind in enumerate(types) if allowed >> i & 1 and kind.flags & flags == flags]
        if fitting:
            return max(fitting, key=lambda i: types[i].heap_bytes)
    raise TernkitError(f"{gpu.name} has no memory for buffers")


def _check_room(device: Device, size: int) -> None:
    """Refuses a block past the GPU's limits. Some drivers would silently go on in host memory, many times slower."""
    gpu = device.gpu
    blocks = device.allocated
    if sum(blocks) + size > gpu.memory or len(blocks) >= gpu.allocations:
        gc.collect()
    require(
        sum(blocks) + size <= gpu.memory,
        f"{gpu.name} has too little memory: this needs more than its {gpu.memory / 1e6:,.0f} MB;"
        " use --backend cpu, or a smaller job",
    )
    require(len(blocks) < gpu.allocations, f"{gpu.name} allows {gpu.allocations:,} allocations; keep fewer models open")


class Block:
    """One allocation, as one buffer."""

    def __init__(self, device: Device, size: int, host: bool) -> None:
        self.size = size
        device_bytes = 0 if host else size
        _check_room(device, device_bytes)
        info = vk.VkBufferCreateInfo(size=size, usage=_USAGE)
        self.buffer = device.create(self, vk.vkCreateBuffer, vk.vkDestroyBuffer, info)
        needs = vk.vkGetBufferMemoryRequirements(device.handle, self.buffer)
        kind = memory_type(device.gpu, needs.memoryTypeBits, HOST_FLAGS if host else DEVICE_FLAGS)
        info = vk.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=kind)
        memory = device.create(self, vk.vkAllocateMemory, vk.vkFreeMemory, info)
        device.allocated.append(device_bytes)
        weakref.finalize(self, device.allocated.remove, device_bytes)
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
