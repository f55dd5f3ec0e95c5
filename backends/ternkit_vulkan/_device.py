"""An open device, which all backends on one GPU share."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import vulkan as vk

from ternkit.plugin import require
from ternkit_vulkan._gpus import DOT_EXTENSION, PORTABILITY_SUBSET, Gpu, checked
from ternkit_vulkan._pipelines import Pipelines


class Device:
    def __init__(self, gpu: Gpu) -> None:
        require(gpu.subgroup_sums, f"{gpu.name} lacks subgroup arithmetic")
        self.gpu, self._lock, self.process = gpu, threading.RLock(), os.getpid()
        self.allocated: list[int] = []  # the size of each block of device memory
        families = vk.vkGetPhysicalDeviceQueueFamilyProperties(gpu.handle)
        self.family = next(i for i, family in enumerate(families) if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT)
        dot = vk.VkPhysicalDeviceShaderIntegerDotProductFeatures(shaderIntegerDotProduct=True)
        info = vk.VkDeviceCreateInfo(
            pNext=dot if gpu.int8_dot else None,
            pQueueCreateInfos=[vk.VkDeviceQueueCreateInfo(queueFamilyIndex=self.family, pQueuePriorities=[1.0])],
            ppEnabledExtensionNames=[DOT_EXTENSION] * gpu.int8_dot + [*{PORTABILITY_SUBSET} & gpu.extensions],
        )
        with checked():
            self.handle = vk.vkCreateDevice(gpu.handle, info, None)
            self.queue = vk.vkGetDeviceQueue(self.handle, self.family, 0)
            self.pipelines = Pipelines(self.handle, gpu)

    @contextmanager
    def held(self) -> Iterator[None]:
        """All use of the device happens inside this, one thread at a time."""
        require(os.getpid() == self.process, "Vulkan does not survive a fork; start the process with 'spawn'")
        with self._lock, checked():
            yield


open_device = cache(Device)
