"""An open device, which all backends on one GPU share."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import vulkan as vk

from ternkit.plugin import require
from ternkit_vulkan._gpus import BUDGET_EXTENSION, DOT_EXTENSION, Gpu, checked
from ternkit_vulkan._matrices import MATRIX_EXTENSIONS, matrix_features
from ternkit_vulkan._pipelines import Pipelines

_PORTABILITY_SUBSET = "VK_KHR_portability_subset"  # must be enabled wherever it is offered


class Device:
    def __init__(self, gpu: Gpu) -> None:
        require(gpu.family is not None, f"{gpu.name} runs no compute shaders")
        self.gpu = gpu
        self._lock = threading.RLock()
        self.allocated: list[tuple[int, int]] = []  # each block's heap and bytes
        wanted = {name: name in gpu.extensions for name in (_PORTABILITY_SUBSET, BUDGET_EXTENSION)}
        wanted |= {DOT_EXTENSION: gpu.int8_dot, **dict.fromkeys(MATRIX_EXTENSIONS, bool(gpu.fragments))}
        dot = vk.VkPhysicalDeviceShaderIntegerDotProductFeatures(shaderIntegerDotProduct=True) if gpu.int8_dot else None
        features = matrix_features(True, dot) if gpu.fragments else [dot]
        # A struct in a list is copied, but not what it points to. That lives only as long as the original has a name.
        queues = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=gpu.family, pQueuePriorities=[1.0])
        info = vk.VkDeviceCreateInfo(
            pNext=features[0],
            pQueueCreateInfos=[queues],
            ppEnabledExtensionNames=[name for name, used in wanted.items() if used],
        )
        with self.held():
            self.handle = vk.vkCreateDevice(gpu.handle, info, None)
            self.queue = vk.vkGetDeviceQueue(self.handle, gpu.family, 0)
            self.pipelines = Pipelines(self.handle, gpu)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Locks the device for one thread, and translates Vulkan's errors. All use of it happens inside this."""
        require(os.getpid() == self.gpu.process, "Vulkan does not survive a fork; start the process with 'spawn'")
        with self._lock, checked():
            yield

    def create(self, owner: object, create: Callable[..., Any], destroy: Callable[..., None], info: Any) -> Any:
        """A new Vulkan object, which is destroyed when `owner` is collected."""
        handle = create(self.handle, info, None)
        weakref.finalize(owner, self._destroy, destroy, handle).atexit = False
        return handle

    def _destroy(self, destroy: Callable[..., None], handle: Any) -> None:
        """Takes no lock: the device is idle between steps, and no step can reach what has been collected."""
        if os.getpid() == self.gpu.process:  # a child of fork would destroy the parent's object
            destroy(self.handle, handle, None)


open_device = cache(Device)
