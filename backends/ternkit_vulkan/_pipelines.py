"""Compiled shaders, kept for the process and, as far as the driver allows, on disk for the next."""

import struct
import zlib
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import vulkan as vk

from ternkit.plugin import require
from ternkit_vulkan._gpus import Gpu
from ternkit_vulkan._saved import save, saved_path
from ternkit_vulkan._shaders import Shader

Constants = tuple[tuple[int, int], ...]  # each specialisation constant's number and value


@dataclass(frozen=True)
class Layout:
    module: Any
    descriptors: Any
    pipeline: Any


def _checksum(data: bytes) -> bytes:
    return struct.pack("<I", zlib.crc32(data))


class Pipelines:
    def __init__(self, device: Any, gpu: Gpu) -> None:
        self._device = device
        self._gpu = gpu
        self._unsaved = False
        self._path = saved_path(gpu, "bin")
        self.layout = cache(self._layout)
        self.pipeline = cache(self._pipeline)
        data = self._saved()
        info = vk.VkPipelineCacheCreateInfo(initialDataSize=len(data), pInitialData=vk.ffi.from_buffer(data))
        self._cache = vk.vkCreatePipelineCache(device, info, None)

    def _saved(self) -> bytes:
        """The pipeline cache from disk, unless it is damaged: drivers trust these bytes."""
        with suppress(OSError):
            data = self._path.read_bytes()
            if data[:4] == _checksum(data[4:]):
                return data[4:]
        return b""

    def save(self) -> None:
        if not self._unsaved:
            return
        self._unsaved = False
        size = vk.ffi.new("size_t *")
        vk.lib.vkGetPipelineCacheData(self._device, self._cache, size, vk.ffi.NULL)
        data = bytearray(size[0])
        if vk.lib.vkGetPipelineCacheData(self._device, self._cache, size, vk.ffi.from_buffer(data)) != vk.VK_SUCCESS:
            return
        with suppress(OSError):  # without a cache folder, the next start is only slower
            save(self._path, _checksum(bytes(data[: size[0]])) + data[: size[0]])

    def _layout(self, shader: Shader) -> Layout:
        gpu = self._gpu
        needed = len(shader.binding_numbers)
        require(needed <= gpu.bindings, f"{gpu.name} binds {gpu.bindings} buffers at a time, and {needed} are needed")
        stage = vk.VK_SHADER_STAGE_COMPUTE_BIT
        kind = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
        bindings = [vk.VkDescriptorSetLayoutBinding(number, kind, 1, stage) for number in shader.binding_numbers]
        info = vk.VkDescriptorSetLayoutCreateInfo(pBindings=bindings)
        descriptors = vk.vkCreateDescriptorSetLayout(self._device, info, None)
        pushed = vk.VkPushConstantRange(stage, 0, 4 * len(shader.arguments))
        info = vk.VkPipelineLayoutCreateInfo(pSetLayouts=[descriptors], pPushConstantRanges=[pushed])
        code = vk.VkShaderModuleCreateInfo(codeSize=len(shader.code), pCode=shader.code)
        module = vk.vkCreateShaderModule(self._device, code, None)
        return Layout(module, descriptors, vk.vkCreatePipelineLayout(self._device, info, None))

    def _pipeline(self, shader: Shader, constants: Constants) -> Any:
        layout = self.layout(shader)
        values = vk.ffi.new("uint32_t[]", [value for _, value in constants])
        entries = [vk.VkSpecializationMapEntry(number, 4 * i, 4) for i, (number, _) in enumerate(constants)]
        stage = vk.VkPipelineShaderStageCreateInfo(
            flags=vk.lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT if shader.uses_matrices else 0,
            stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
            module=layout.module,
            pName="main",
            pSpecializationInfo=vk.VkSpecializationInfo(pMapEntries=entries, dataSize=4 * len(values), pData=values),
        )
        info = vk.VkComputePipelineCreateInfo(stage=stage, layout=layout.pipeline)
        self._unsaved = True
        return vk.vkCreateComputePipelines(self._device, self._cache, 1, [info], None)[0]
