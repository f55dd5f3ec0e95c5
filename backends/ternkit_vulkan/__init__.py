"""The Vulkan backend."""

INTERFACE_VERSION = 1
