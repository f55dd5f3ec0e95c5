"""Runs programs while the validation layer checks each access of each shader: `python vulkan_bounds.py TRIAL...`.

A trial is the seed of a random program, or the name of a conformance case.
lavapipe ignores an access past a binding's end. A GPU makes it.
"""

import os
import sys

os.environ |= {"TERNKIT_VULKAN_VALIDATE": "1", "VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_GPU_ASSISTED_EXT"}
# The lavapipe of .ci/vulkan crashes on the code that its layer adds to shaders, so this takes the system's two.
if os.environ.pop("VK_LAYER_PATH", None):
    os.environ.pop("VK_ICD_FILENAMES", None)

import pytest

import random_programs
from ternkit import TernkitError, conformance
from ternkit._plugins.backends import open_backend
from ternkit_vulkan._memory import Arena, Block, Heap, Region, round_up
from ternkit_vulkan._plan import Plan, Temporary


class OwnBuffers:
    """The layer knows where a buffer ends, but not where a binding does. So each region gets a buffer."""

    def __init__(self, device):
        self._device = device

    def take(self, size):
        return Region(Block(self._device, round_up(size, 4), host=False), 0, round_up(size, 4))

    def place(self, sizes):
        return list(map(self.take, sizes))


def expect_an_overrun_to_show():
    space = open_backend("vulkan")._space
    with pytest.raises(TernkitError, match="out of bounds"), space.device.held():
        plan = Plan(space)
        plan.run("scale_gradient", (1,), scales=Temporary(4), gradient=Temporary(40), rows=1, cols=11, group=11)
        plan.record().submit()


if __name__ == "__main__":
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Heap, "take", OwnBuffers.take)
        patch.setattr("ternkit_vulkan._plan.Arena", lambda d, host: Arena(d, host) if host else OwnBuffers(d))
        expect_an_overrun_to_show()
        for trial in sys.argv[1:]:
            if trial.isdecimal():
                random_programs.check(int(trial), "vulkan")
            else:
                conformance.check(trial, "vulkan")
