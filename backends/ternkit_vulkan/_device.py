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
from ternkit_vulkan._gpus import DOT_EXTENSION, Gpu, checked
from ternkit_vulkan._pipelines import Pipelines

_PORTABILITY_SUBSET = "VK_KHR_portability_subset"  # must be enabled wherever it is offered


class Device:
    def __init__(self, gpu: Gpu) -> None:
        require(gpu.family is not None, f"{gpu.name} runs no compute shaders")
        require(gpu.subgroup_sums, f"{gpu.name} lacks subgroup arithmetic")
        self.gpu = gpu
        self._lock = threading.RLock()
        self.allocated: list[int] = []  # the bytes of device memory in each block
        wanted = {DOT_EXTENSION: gpu.int8_dot, _PORTABILITY_SUBSET: _PORTABILITY_SUBSET in gpu.extensions}
        dot = vk.VkPhysicalDeviceShaderIntegerDotProductFeatures(shaderIntegerDotProduct=True)
        # A struct in a list is copied, but not what it points to. That lives only as long as the original has a name.
        queues = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=gpu.family, pQueuePriorities=[1.0])
        info = vk.VkDeviceCreateInfo(
            pNext=dot if gpu.int8_dot else None,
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
