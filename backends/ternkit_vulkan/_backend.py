"""Chooses the kernels, and ties a device, the weights and the programs together."""

import time
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from ternkit.plugin import (
    Backend,
    CacheMemory,
    CacheShape,
    Executable,
    Precision,
    Program,
    Scales,
    Step,
    Tensor,
    ops,
    require,
)
from ternkit_vulkan._cache import Cache, Storage
from ternkit_vulkan._device import open_device
from ternkit_vulkan._executable import VulkanExecutable
from ternkit_vulkan._gpus import Gpu
from ternkit_vulkan._lowering import RULES
from ternkit_vulkan._memory import Heap
from ternkit_vulkan._plan import Plan, Workspace
from ternkit_vulkan._weights import Store

_STREAM_BYTES, _STREAM_PASSES = 128 << 20, 8  # the source and the target together are beyond any cache


class VulkanBackend(Backend):
    ops = frozenset(RULES)
    chunk = 512

    def __init__(self, gpu: Gpu, kernel: str | None, threads: int) -> None:
        self._kernels = ["plain", "int8-dot"] if gpu.int8_dot else ["plain"]
        require(
            kernel in (None, *self._kernels), f"it has no kernel {kernel!r}; {gpu.name} runs {', '.join(self._kernels)}"
        )
        self._device = open_device(gpu)
        self._kernel = kernel or self._kernels[-1]
        self._threads = threads
        with self._device.held():
            self._space = Workspace(self._device)
        self._store = Store(self._space)
        self._spares = deque[Storage](maxlen=1)
        self._check_sums()

    def _check_sums(self) -> None:
        """A driver that miscompiles the integer product would otherwise just write worse text."""
        random = np.random.default_rng(0)
        codes = random.integers(-1, 2, (19, 1100), np.int8)
        x = random.integers(-127, 128, (1, 1100))
        x[0, 0] = 127  # which makes the inputs' scale 1
        weight = Tensor.from_codes(Precision.T1_58, codes, Scales(np.ones((1, 1), np.float32), 1100))
        given = ops.Buffer("x", 1100)
        product = ops.MatMul(ops.Buffer("y", 19), given, "weight", None, 1100)
        sums = self.compile(Program((product,), {"weight": weight}, (given,), product.out)).run(Step.of_rows(x), None)
        remedy = "update its driver" + (", or try --backend vulkan:plain" if self._kernel != "plain" else "")
        require(np.array_equal(sums, x @ codes.T), f"{self._device.gpu.name} computes wrong sums; {remedy}")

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
        """Of copies on the device, counting what they read and what they write."""
        with self._device.held():
            plan = Plan(self._space)
            seconds = []
            source, target = (Heap(self._device).take(_STREAM_BYTES) for _ in range(2))
            for _ in range(_STREAM_PASSES):
                plan.copy(source, target)
                source, target = target, source
            recording = plan.record()
            for _ in range(3):
                start = time.perf_counter()
                recording.submit()
                seconds.append(time.perf_counter() - start)
        return 2 * _STREAM_BYTES * _STREAM_PASSES / min(seconds)
