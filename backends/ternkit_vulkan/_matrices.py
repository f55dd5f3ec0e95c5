"""Whether a device has cooperative matrices that the shaders can use, and of what shape."""

from typing import Any, NamedTuple

import vulkan as vk

MATRIX_EXTENSIONS = (
    "VK_KHR_cooperative_matrix",
    "VK_KHR_vulkan_memory_model",
    "VK_KHR_shader_float16_int8",
    "VK_EXT_subgroup_size_control",
)


class Fragments(NamedTuple):
    """What a subgroup multiplies at once on matrix hardware."""

    tokens: int
    rows: int
    int8_terms: int
    f16_terms: int


def matrix_features(enabled: bool, last: Any) -> list[Any]:
    """The structs with the features that the matrix shaders need, chained to each other and then to `last`."""
    sizes = vk.VkPhysicalDeviceSubgroupSizeControlFeatures(pNext=last, computeFullSubgroups=enabled)
    types = vk.VkPhysicalDeviceShaderFloat16Int8Features(pNext=sizes, shaderFloat16=enabled, shaderInt8=enabled)
    model = vk.VkPhysicalDeviceVulkanMemoryModelFeatures(pNext=types, vulkanMemoryModel=enabled)
    matrices = vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR(pNext=model, cooperativeMatrix=enabled)
    model.vulkanMemoryModelDeviceScope = enabled  # which the other shaders' atomics then need
    return [matrices, model, types, sizes]


def has_matrix_features(handle: Any) -> bool:
    matrices, model, types, sizes = matrix_features(False, None)
    vk.vkGetPhysicalDeviceFeatures2(handle, vk.VkPhysicalDeviceFeatures2(pNext=matrices))
    has_model = model.vulkanMemoryModel and model.vulkanMemoryModelDeviceScope
    has_types = types.shaderFloat16 and types.shaderInt8
    return all([matrices.cooperativeMatrix, has_model, has_types, sizes.computeFullSubgroups])


def _matrix_shapes(instance: Any, handle: Any) -> Any:
    """Calls the C function directly, since the package's wrapper leaves out each struct's type."""
    name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    query = vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetInstanceProcAddr(instance, name.encode()))
    count = vk.ffi.new("uint32_t *")
    query(handle, count, vk.ffi.NULL)
    blank = (vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR,)
    listed = vk.ffi.new("VkCooperativeMatrixPropertiesKHR[]", [blank] * count[0])
    query(handle, count, listed)
    return listed


def largest_fragments(instance: Any, handle: Any, subgroup_size: int) -> Fragments | None:
    """The largest fragments that the device has both for int8 with int32 sums, and for f16 with f32 sums."""
    listed = _matrix_shapes(instance, handle)

    def shapes(operands: int, sums: int) -> list[tuple[int, int, int]]:
        return [
            (each.MSize, each.NSize, each.KSize)
            for each in listed
            if (each.AType, each.BType, each.CType, each.ResultType) == (operands, operands, sums, sums)
            and each.scope == vk.VK_SCOPE_SUBGROUP_KHR
            and not each.saturatingAccumulation
            and {each.MSize, each.NSize, each.KSize} <= {8, 16, 32}
        ]

    found = [
        Fragments(tokens, rows, int8_terms, f16_terms)
        for tokens, rows, int8_terms in shapes(vk.VK_COMPONENT_TYPE_SINT8_KHR, vk.VK_COMPONENT_TYPE_SINT32_KHR)
        for *same, f16_terms in shapes(vk.VK_COMPONENT_TYPE_FLOAT16_KHR, vk.VK_COMPONENT_TYPE_FLOAT32_KHR)
        if same == [tokens, rows] and tokens * rows <= 32 * subgroup_size  # each subgroup has one of a 64 x 64 tile
    ]
    return max(found, default=None)
