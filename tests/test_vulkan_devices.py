"""Choosing a GPU, and every reason why there may be none."""

import gc
import json
import os
import subprocess

import numpy as np
import pytest

import ternkit
from support import COMMAND, VULKAN, python
from ternkit._choice import open_backend

pytestmark = pytest.mark.usefixtures("vulkan")
GENERATE = ["generate", "-p", "In the", "-n", "1"]


def chosen(*arguments, **options):
    return open_backend(*arguments, **options).describe()["device"]


@pytest.mark.parametrize(("kind", "taken"), [("discrete", True), ("integrated", False), ("software", False)])
def test_what_auto_takes(kind, taken, vulkan):
    vulkan({"kind": kind})
    assert (chosen("auto") == VULKAN["device"]) == taken
    assert chosen("vulkan") == VULKAN["device"]


def test_choosing_a_device(vulkan, refused):
    vulkan({"name": "Soft", "kind": "software"}, {"name": "Big GPU", "kind": "discrete"}, {"name": "Small GPU"})
    assert [chosen("vulkan", device=device) for device in (None, 0, "small")] == ["Big GPU", "Soft", "Small GPU"]
    assert chosen("auto", device="2") == "Small GPU"
    assert "2 devices match 'gpu'; choose from 0: Soft; 1: Big GPU; 2: Small GPU" in refused(
        *GENERATE, "--device", "gpu"
    )
    assert "no devices match '3'" in refused(*GENERATE, "--device", 3)
    assert "backend cpu has no GPU" in refused(*GENERATE, "--backend", "cpu", "--device", 0)


def test_the_dot_product_is_probed_and_can_be_turned_off(vulkan, refused):
    def flags(backend):
        described = open_backend(backend).describe()
        return described["kernel"], described["int8_dot"], described["int8_dot_accelerated"]

    if "llvmpipe" in VULKAN["device"]:
        assert flags("vulkan") == ("int8-dot", True, False)
    vulkan({"int8_dot_accelerated": True})
    assert flags("vulkan") == ("int8-dot", True, True) and flags("vulkan:plain") == ("plain", False, False)
    vulkan({"int8_dot": False})
    assert flags("vulkan") == ("plain", False, False)
    assert "no kernel 'int8-dot'" in refused(*GENERATE, "--backend", "vulkan:int8-dot")


def test_benchmarks_name_the_device_and_the_kernel(run, bitnet_file):
    where = {"backend": "vulkan", "device": VULKAN["device"], "kernel": VULKAN["kernel"]}.items()
    short = ["-p", 1, "-n", 1, "-r", 1]
    assert where <= json.loads(run("bench", bitnet_file, *short, "--backend", "vulkan", "--json").out).items()
    pairs = ["--op", "matmul_q,matmul_q_i8", "--against-op", "matmul", "--f16", "--m", 70, "--k", 200, "--n", 1]
    rows = json.loads(run("layer_bench", *pairs, "--iter", 1, "--backend", "vulkan", "--json").out)
    assert len(rows) == 2 and all(where <= row.items() and row["speedup"] > 0 for row in rows)


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({"memory": 3 << 20}, "too little memory"),
        ({"bindings": 4}, "binds 4 buffers at a time"),
        ({"subgroup_sums": False}, "lacks subgroup arithmetic"),
    ],
)
def test_a_device_that_is_too_small(facts, reason, vulkan, refused):
    vulkan(facts)
    assert reason in refused(*GENERATE, "--backend", "vulkan")


def test_auto_says_when_it_passes_over_a_gpu(vulkan, run):
    vulkan({"kind": "discrete", "subgroup_sums": False})
    assert f"Not using {VULKAN['device']}" in run(*GENERATE).err


def test_wrong_sums_are_found_on_opening(monkeypatch, refused):
    from ternkit_vulkan._executable import VulkanExecutable

    real = VulkanExecutable.run
    monkeypatch.setattr(VulkanExecutable, "run", lambda *arguments: np.abs(real(*arguments)))
    assert "computes wrong sums" in refused(*GENERATE, "--backend", "vulkan")


@pytest.mark.parametrize(
    ("call", "failure", "reason"),
    [("vkQueueSubmit", "DeviceLost", "was lost"), ("vkAllocateMemory", "OutOfDeviceMemory", "too little free memory")],
)
def test_a_driver_that_fails(call, failure, reason, monkeypatch, bitnet_file):
    import vulkan as vk

    def fail(*arguments):
        raise getattr(vk, f"VkError{failure}")

    model = ternkit.load(bitnet_file, "vulkan")
    monkeypatch.setattr(vk, call, fail)
    with pytest.raises(ternkit.TernkitError, match=reason):
        model.logits([1, 2])


def test_memory_is_given_back(bitnet_file):
    allocated = open_backend("vulkan")._device.allocated
    gc.collect()
    before, model = sum(allocated), ternkit.load(bitnet_file, "vulkan")
    model.logits([1, 2])
    assert sum(allocated) > before
    del model
    gc.collect()
    assert sum(allocated) == before


def test_no_driver(tmp_path):
    nothing = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], str(tmp_path / "none.json"))
    command = [*COMMAND, *GENERATE, "--backend", "vulkan"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | nothing, check=False)
    assert done.returncode == 1 and not done.stdout
    assert (
        done.stderr
        == "Error: backend vulkan is unavailable: no Vulkan 1.1 device was found; install the GPU's driver\n"
    )


def test_no_loader(tmp_path):
    (tmp_path / "libvulkan.so.1").write_text("not a library")
    code = "from ternkit._choice import *; print(describe_backends(), open_backend('auto').describe()['name'])"
    listing = python(code, env={"LD_LIBRARY_PATH": str(tmp_path)})
    assert "there is no Vulkan loader" in listing and listing.split()[-1].startswith("cpu")


def test_compiled_pipelines_are_kept_and_damage_is_ignored(tmp_path):
    code = """
import vulkan as vk
from ternkit._choice import open_backend
create = vk.vkCreatePipelineCache
vk.vkCreatePipelineCache = lambda device, info, _: print(info.initialDataSize) or create(device, info, None)
open_backend("vulkan")
"""
    env = {"XDG_CACHE_HOME": str(tmp_path)}
    assert int(python(code, env=env)) == 0 < int(python(code, env=env))
    (saved,) = (tmp_path / "ternkit").iterdir()
    saved.write_bytes(saved.read_bytes()[:-1])
    assert int(python(code, env=env)) == 0
