"""Chooses the kernels, and ties a device, the weights and the programs together."""

import time
from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import Any

from msgspec.structs import asdict

from ternkit.plugin import Backend, CacheMemory, CacheShape, Executable, Program, Tensor
from ternkit_vulkan._cache import Cache, Storage
from ternkit_vulkan._device import open_device
from ternkit_vulkan._executable import VulkanExecutable
from ternkit_vulkan._first_use import check_once
from ternkit_vulkan._gpus import Gpu
from ternkit_vulkan._kernels import Tiles, choose_kernel, kernel_names, saved_tiles
from ternkit_vulkan._lowering import OPS
from ternkit_vulkan._memory import Heap, capacity
from ternkit_vulkan._plan import Plan, Workspace
from ternkit_vulkan._weights import FORMATS, Store

_STREAM_BYTES = 128 << 20  # the source and the target together are beyond any cache
_STREAM_PASSES = 8


class VulkanBackend(Backend):
    ops = OPS
    precisions = frozenset(FORMATS)
    chunk = 512

    def __init__(self, gpu: Gpu, kernel: str | None, threads: int, tiles: Tiles | None = None) -> None:
        self._kernel = choose_kernel(gpu, kernel, tiles or saved_tiles(gpu))
        self._device = open_device(gpu)
        self._threads = threads
        with self._device.held():
            self._space = Workspace(self._device)
        self._store = Store(self._space)
        self._spares = deque[Storage](maxlen=1)

    @classmethod
    def checked(cls, gpu: Gpu, kernel: str | None, threads: int, tiles: Tiles | None = None) -> "VulkanBackend":
        """A backend that has passed the check of a first use. Another runs that, so that its memory is freed."""
        backend = cls(gpu, kernel, threads, tiles)
        check_once(gpu, backend._kernel, partial(cls, gpu, kernel, threads, tiles))
        return backend

    def describe(self) -> dict[str, Any]:
        gpu = self._device.gpu
        kernel = self._kernel
        return {
            "name": "vulkan",
            "device": gpu.name,
            "device_type": gpu.kind,
            "driver": gpu.driver,
            "kernel": kernel.name,
            "kernels": kernel_names(gpu),
            "threads": self._threads,
            "int8_dot": kernel.int8_dot,
            "int8_dot_accelerated": kernel.int8_dot and gpu.int8_dot_accelerated,
            "int8_matrices": kernel.int8_matrices,
            "f16_matrices": kernel.f16_matrices,
            "batch_independent": not kernel.f16_matrices,
            "fragments": gpu.fragments._asdict() if gpu.fragments else None,
            "tiles": asdict(kernel.tiles),
            "subgroup_size": gpu.subgroup_size,
            "timestamps": bool(gpu.tick_bits),
            "memory_mb": capacity(gpu) // 10**6,
        }

    def compile(self, program: Program) -> Executable:
        with self._device.held():
            return VulkanExecutable(program, self._space, self._store, self._kernel)

    def allocate_cache(self, shape: CacheShape) -> CacheMemory:
        with self._device.held():
            return Cache(self._space, shape, self._spares)

    def fetch(self, tensors: Iterable[Tensor]) -> None:
        with self._device.held():
            self._store.fetch(tensors)

    def memory_bandwidth(self) -> float:
        """Bytes a second of copies on the device, counting what they read and what they write."""
        with self._device.held():
            plan = Plan(self._space)
            source, target = (Heap(self._device).take(_STREAM_BYTES) for _ in range(2))
            for _ in range(_STREAM_PASSES):
                plan.copy(source, target)
                source, target = target, source
            recording = plan.record()
            seconds = []
            for _ in range(3):
                start = time.perf_counter()
                recording.submit()
                seconds.append(time.perf_counter() - start)
        return 2 * _STREAM_BYTES * _STREAM_PASSES / min(seconds)
