"""The Vulkan backend. This package has no public names: reach it through `ternkit.load`."""

import sys
from functools import partial
from pathlib import Path

from ternkit.plugin import BackendFinder, BackendOffer, TernkitError, hookimpl, require_extra

INTERFACE_VERSION = 3

# The CPU's fast kernels have 20. An integrated GPU reads the same memory as they do, and a software one is never taken.
_PRIORITIES = {"discrete": 30, "virtual": 15, "integrated": 15}
_GPU_FILES = ("dri", "nvidiactl", "dxg")  # in /dev: of Mesa's drivers, of NVIDIA's, and under WSL


def _may_have_gpu() -> bool:
    """Loading Vulkan's drivers takes 0.15 s and 70 MB, which a machine without a GPU can save."""
    return sys.platform != "linux" or any(Path("/dev", name).exists() for name in _GPU_FILES)


def _find() -> list[BackendOffer]:
    require_extra("vulkan", "it", "vulkan", "platformdirs")
    try:
        import vulkan  # noqa: F401
    except OSError:
        raise TernkitError("there is no Vulkan loader; install the GPU's driver and libvulkan") from None
    from ternkit_vulkan._backend import VulkanBackend
    from ternkit_vulkan._gpus import gpus

    return [
        BackendOffer("vulkan", partial(VulkanBackend.checked, gpu), _PRIORITIES.get(gpu.kind), device=gpu.name)
        for gpu in gpus()
    ]


@hookimpl
def ternkit_backends() -> list[BackendFinder]:
    return [BackendFinder("vulkan", _find, worth_searching=_may_have_gpu)]
