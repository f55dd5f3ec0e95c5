"""The Vulkan instance, and what each of its devices can do."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import vulkan as vk

from ternkit.plugin import TernkitError, require
from ternkit_vulkan._matrices import MATRIX_EXTENSIONS, Fragments, has_matrix_features, largest_fragments

DOT_EXTENSION = "VK_KHR_shader_integer_dot_product"
BUDGET_EXTENSION = "VK_EXT_memory_budget"
_PORTABILITY = "VK_KHR_portability_enumeration"  # without it the loader hides MoltenVK
_VALIDATION = "VK_LAYER_KHRONOS_validation"
_VERSION = vk.VK_MAKE_VERSION(1, 1, 0)
_LARGEST_BINDING = 1 << 30  # what any device can allocate at once
_KINDS = ("other", "integrated", "discrete", "virtual", "software")  # in the order of VkPhysicalDeviceType
_NO_DEVICE = "no Vulkan 1.1 device was found; install the GPU's driver"
_REASONS = {
    vk.VkErrorDeviceLost: "the Vulkan device was lost, perhaps to a driver's time limit; start again",
    vk.VkErrorOutOfDeviceMemory: "the Vulkan device has too little free memory; use --backend cpu, or a smaller job",
    vk.VkErrorOutOfHostMemory: "out of memory in the Vulkan driver",
    vk.VkErrorIncompatibleDriver: _NO_DEVICE,
    vk.VkErrorLayerNotPresent: f"TERNKIT_VULKAN_VALIDATE needs the layer {_VALIDATION}",
}
_messages: list[str] = []  # of the validation layer
vk.exception_codes[-1000069000] = vk.VkErrorOutOfPoolMemory  # the package has its sign wrong, and would raise KeyError


class MemoryType(NamedTuple):
    flags: int
    heap: int


@dataclass(frozen=True)
class Gpu:
    handle: Any
    process: int  # the id of the one that made the instance
    name: str
    kind: str
    extensions: frozenset[str]
    driver: str  # names its file of compiled pipelines
    family: int | None  # of the queues that compute
    int8_dot: bool
    int8_dot_accelerated: bool
    fragments: Fragments | None  # None without cooperative matrices of a shape that the shaders can use
    subgroup_size: int
    cuts_loops: bool  # lavapipe silently ends a thread's loops after 65,535 iterations in all
    tick: float  # seconds, of its timestamps
    tick_bits: int  # of a timestamp; 0 if it has none
    heaps: tuple[int, ...]  # bytes
    memory_types: tuple[MemoryType, ...]
    allocations: int  # at a time
    binding_bytes: int
    bindings: int  # storage buffers in one shader
    shared_bytes: int  # of one workgroup
    threads: int  # in one workgroup
    groups: int  # along one axis of a dispatch


@contextmanager
def checked() -> Iterator[None]:
    """Turns Vulkan's failures, and whatever the validation layer has said, into a TernkitError."""
    try:
        yield
    except (vk.VkError, vk.VkException) as error:
        raise TernkitError(_REASONS.get(type(error), f"Vulkan failed with {type(error).__name__}")) from None
    if _messages:
        first = _messages[0]
        _messages.clear()
        raise TernkitError(f"Vulkan validation: {first}")


@vk.ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT")  # type: ignore[untyped-decorator]
def _keep_message(severity: int, kinds: int, data: Any, user: Any) -> int:
    _messages.append(vk.ffi.string(data.pMessage).decode(errors="replace"))
    return 0


def _listen(instance: Any) -> None:
    info = vk.VkDebugUtilsMessengerCreateInfoEXT(
        messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
        | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
        messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
    )
    info.pfnUserCallback = _keep_message
    vk.vkGetInstanceProcAddr(instance, "vkCreateDebugUtilsMessengerEXT")(instance, info, None)


def _instance() -> Any:
    validates = bool(os.environ.get("TERNKIT_VULKAN_VALIDATE"))
    portable = _PORTABILITY in [found.extensionName for found in vk.vkEnumerateInstanceExtensionProperties(None)]
    wanted = {"VK_EXT_debug_utils": validates, _PORTABILITY: portable}
    info = vk.VkInstanceCreateInfo(
        flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portable else 0,
        pApplicationInfo=vk.VkApplicationInfo(pApplicationName="ternkit", apiVersion=_VERSION),
        ppEnabledLayerNames=[_VALIDATION] if validates else [],
        ppEnabledExtensionNames=[name for name, used in wanted.items() if used],
    )
    instance = vk.vkCreateInstance(info, None)
    if validates:
        _listen(instance)
    return instance


def _probe(instance: Any, handle: Any) -> Gpu:
    extensions = frozenset(found.extensionName for found in vk.vkEnumerateDeviceExtensionProperties(handle, None))
    dot = vk.VkPhysicalDeviceShaderIntegerDotProductFeatures()
    dot_speed = vk.VkPhysicalDeviceShaderIntegerDotProductProperties()
    has_dot = DOT_EXTENSION in extensions
    subgroups = vk.VkPhysicalDeviceSubgroupProperties(pNext=dot_speed if has_dot else None)
    chain = vk.VkPhysicalDeviceProperties2(pNext=subgroups)
    vk.vkGetPhysicalDeviceProperties2(handle, chain)
    vk.vkGetPhysicalDeviceFeatures2(handle, vk.VkPhysicalDeviceFeatures2(pNext=dot if has_dot else None))
    facts = chain.properties
    limits = facts.limits
    memory = vk.vkGetPhysicalDeviceMemoryProperties(handle)
    types = memory.memoryTypes[0 : memory.memoryTypeCount]
    name = vk.ffi.string(facts.deviceName).decode(errors="replace")
    families = vk.vkGetPhysicalDeviceQueueFamilyProperties(handle)
    family = next((i for i, each in enumerate(families) if each.queueFlags & vk.VK_QUEUE_COMPUTE_BIT), None)
    has_matrices = extensions.issuperset(MATRIX_EXTENSIONS) and has_matrix_features(handle)
    return Gpu(
        handle=handle,
        process=os.getpid(),
        name=name,
        kind=_KINDS[facts.deviceType],
        extensions=extensions,
        driver=f"{facts.deviceID:x}-{facts.driverVersion:x}-{bytes(facts.pipelineCacheUUID).hex()}",
        family=family,
        int8_dot=bool(dot.shaderIntegerDotProduct),
        int8_dot_accelerated=bool(dot_speed.integerDotProduct4x8BitPackedSignedAccelerated),
        fragments=largest_fragments(instance, handle, subgroups.subgroupSize) if has_matrices else None,
        subgroup_size=subgroups.subgroupSize,
        cuts_loops=name.startswith("llvmpipe"),
        tick=limits.timestampPeriod * 1e-9,
        tick_bits=0 if family is None else families[family].timestampValidBits,
        heaps=tuple(heap.size for heap in memory.memoryHeaps[0 : memory.memoryHeapCount]),
        memory_types=tuple(MemoryType(kind.propertyFlags, kind.heapIndex) for kind in types),
        allocations=limits.maxMemoryAllocationCount,
        binding_bytes=min(limits.maxStorageBufferRange, _LARGEST_BINDING),
        bindings=min(limits.maxPerStageDescriptorStorageBuffers, limits.maxDescriptorSetStorageBuffers),
        shared_bytes=limits.maxComputeSharedMemorySize,
        threads=min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
        groups=min(limits.maxComputeWorkGroupCount),
    )


@cache
def gpus() -> list[Gpu]:
    with checked():
        instance = _instance()
        try:
            handles = vk.vkEnumeratePhysicalDevices(instance)
        except vk.VkErrorInitializationFailed:  # the loader's answer when its drivers see no hardware
            handles = []
        found = [_probe(instance, h) for h in handles if vk.vkGetPhysicalDeviceProperties(h).apiVersion >= _VERSION]
    require(found, _NO_DEVICE)
    return found
