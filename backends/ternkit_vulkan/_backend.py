"""Chooses the kernels, and ties a device, the weights and the programs together."""

import time
from collections import deque
from collections.abc import Iterable
from typing import Any

from ternkit.plugin import Backend, CacheMemory, CacheShape, Executable, Program, Tensor, require
from ternkit_vulkan._cache import Cache, Storage
from ternkit_vulkan._device import open_device
from ternkit_vulkan._executable import VulkanExecutable
from ternkit_vulkan._gpus import Gpu
from ternkit_vulkan._lowering import RULES
from ternkit_vulkan._memory import Heap
from ternkit_vulkan._plan import Plan, Workspace
from ternkit_vulkan._products import sums_are_right
from ternkit_vulkan._weights import Store

_STREAM_BYTES = 128 << 20  # the source and the target together are beyond any cache
_STREAM_PASSES = 8


class VulkanBackend(Backend):
    ops = frozenset(RULES)
    chunk = 512

    def __init__(self, gpu: Gpu, kernel: str | None, threads: int) -> None:
        self._kernels = ["plain", "int8-dot"] if gpu.int8_dot else ["plain"]
        runnable = f"{gpu.name} runs {', '.join(self._kernels)}"
        require(kernel in (None, *self._kernels), f"it has no kernel {kernel!r}; {runnable}")
        self._device = open_device(gpu)
        self._kernel = kernel or self._kernels[-1]
        self._threads = threads
        with self._device.held():
            self._space = Workspace(self._device)
        self._store = Store(self._space)
        self._spares = deque[Storage](maxlen=1)
        remedy = "update its driver" + (", or try --backend vulkan:plain" if self._kernel != "plain" else "")
        require(sums_are_right(self), f"{gpu.name} computes wrong sums; {remedy}")

    def describe(self) -> dict[str, Any]:
        gpu = self._device.gpu
        uses_dot = self._kernel == "int8-dot"
        return {
            "name": "vulkan",
            "device": gpu.name,
            "device_type": gpu.kind,
            "kernel": self._kernel,
            "kernels": self._kernels,
            "threads": self._threads,
            "int8_dot": uses_dot,
            "int8_dot_accelerated": uses_dot and gpu.int8_dot_accelerated,
            "subgroup_size": gpu.subgroup_size,
            "memory_mb": gpu.memory // 10**6,
        }

    def compile(self, program: Program) -> Executable:
        with self._device.held():
            return VulkanExecutable(program, self._space, self._store, self._kernel == "int8-dot")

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
