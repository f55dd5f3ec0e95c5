"""Choosing a GPU, and every reason why there may be none."""

import gc
import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import ternkit
from support import COMMAND, VULKAN, python
from ternkit._plugins.backends import open_backend
from ternkit._program import ops
from ternkit._program.builder import Builder
from ternkit._program.program import Step

pytestmark = pytest.mark.usefixtures("vulkan")
GENERATE = ["generate", "-p", "In the", "-n", "1"]


def chosen(*arguments, **options):
    return open_backend(*arguments, **options).describe()["device"]


@pytest.mark.parametrize(("kind", "taken"), [("discrete", True), ("integrated", False), ("software", False)])
def test_what_auto_takes(kind, taken, vulkan):
    vulkan({"kind": kind})
    assert (chosen("auto") == VULKAN["device"]) == taken
    assert chosen("vulkan") == VULKAN["device"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_auto_loads_no_driver_where_the_system_shows_no_gpu(vulkan, monkeypatch):
    vulkan({"kind": "discrete"})
    monkeypatch.setattr("ternkit_vulkan._GPU_FILES", ["no-such-device"])
    assert chosen("auto") != VULKAN["device"]
    assert chosen("auto", device=0) == chosen("vulkan") == VULKAN["device"]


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
        ({"family": None}, "runs no compute shaders"),
        ({"allocations": 2}, "allows 2 allocations"),
        ({"memory_types": ()}, "has no memory for buffers"),
        ({"groups": 4}, "too large for"),
    ],
)
def test_a_device_that_is_too_small(facts, reason, vulkan, refused):
    vulkan(facts)
    assert reason in refused(*GENERATE, "--backend", "vulkan")


def test_auto_says_when_it_passes_over_a_gpu(vulkan, run):
    vulkan({"kind": "discrete", "subgroup_sums": False})
    assert f"Not using {VULKAN['device']}" in run(*GENERATE).err


def test_a_gpu_that_lacks_the_named_kernel_is_not_passed_over_in_silence(vulkan, run):
    vulkan({"name": "Old GPU", "kind": "discrete", "int8_dot": False}, {"name": "Soft", "kind": "software"})
    assert "Not using Old GPU" in run(*GENERATE, "--backend", "vulkan:int8-dot").err


def test_the_queues_priority_outlives_the_call_that_reads_it(vulkan, monkeypatch):
    import vulkan as vk

    priorities = []
    create = vk.vkCreateDevice

    def crowded(gpu, info, allocator):
        reused = [vk.ffi.new("float[]", [7]) for _ in range(10_000)]  # whatever memory has been freed
        priorities.append(info.pQueueCreateInfos[0].pQueuePriorities[0])
        del reused
        return create(gpu, info, allocator)

    monkeypatch.setattr(vk, "vkCreateDevice", crowded)
    vulkan({"name": "Not yet open"})
    open_backend("vulkan")
    assert priorities == [1]


def test_memory_is_chosen_as_a_discrete_gpu_lists_it():
    from ternkit_vulkan._gpus import MemoryType, gpus
    from ternkit_vulkan._memory import DEVICE_FLAGS, HOST_FLAGS, memory_type

    local, mapped, cached = 1, 2 | 4, 8  # VkMemoryPropertyFlagBits
    listed = [(0, 32), (local, 1), (local, 8), (local | mapped, 1), (mapped, 32), (mapped | cached, 32), (local, 8)]
    gpu = replace(gpus()[0], memory_types=tuple(MemoryType(flags, size << 30) for flags, size in listed))
    assert [memory_type(gpu, allowed, DEVICE_FLAGS) for allowed in (0b1111111, 0b1111011)] == [2, 6]
    assert [memory_type(gpu, allowed, HOST_FLAGS) for allowed in (0b1111111, 0b1011111)] == [5, 4]


@pytest.mark.parametrize(
    ("facts", "tokens", "reason"),
    [
        ({}, 32769, "up to 32768 tokens"),
        ({"binding_bytes": 1 << 16}, 600, "above the 65,536 that"),
        ({"cuts_loops": True}, 32768, "cuts long loops short"),
    ],
)
def test_a_step_past_a_limit_is_refused_before_it_runs(facts, tokens, reason, vulkan, monkeypatch):
    vulkan(facts)
    b = Builder({})
    backend = open_backend("vulkan")
    queries = b.input(32)
    keys = b.input(4)
    program = backend.compile(b.finish(b.emit(ops.AttentionGradient, 40, queries, keys, keys, queries, 4, None)))
    monkeypatch.delattr("vulkan.vkQueueSubmit")
    with pytest.raises(ternkit.TernkitError, match=reason):
        program.run(Step.of_rows(np.zeros((tokens, 32)), np.zeros((tokens, 4))), None)


def test_wrong_sums_are_found_on_opening(monkeypatch, refused):
    from ternkit_vulkan._executable import VulkanExecutable

    real = VulkanExecutable.run
    monkeypatch.setattr(VulkanExecutable, "run", lambda *arguments: np.abs(real(*arguments)))
    assert "computes wrong sums" in refused(*GENERATE, "--backend", "vulkan")


@pytest.mark.parametrize(
    ("call", "result", "reason"),
    [
        ("vkQueueSubmit", -4, "was lost"),
        ("vkAllocateMemory", -2, "too little free memory"),
        ("vkBindBufferMemory", -1, "out of memory in the Vulkan driver"),
        ("vkAllocateDescriptorSets", -1000069000, "OutOfPoolMemory"),
    ],
)
def test_a_driver_that_fails_once(call, result, reason, monkeypatch, bitnet_file):
    """`result` is a VkResult, as the specification numbers them."""
    import vulkan as vk

    failing = getattr(vk.lib, call)
    real = vk._vulkan._callApi
    model = ternkit.load(bitnet_file, "vulkan")
    expected = ternkit.load(bitnet_file, "vulkan").logits([1, 2])
    with monkeypatch.context() as patch, pytest.raises(ternkit.TernkitError, match=reason):
        patch.setattr(vk._vulkan, "_callApi", lambda f, *arguments: result if f == failing else real(f, *arguments))
        model.logits([1, 2])
    assert np.array_equal(model.logits([1, 2]), expected)


def test_memory_is_given_back(bitnet_file):
    allocated = open_backend("vulkan")._device.allocated
    gc.collect()
    before = sum(allocated)
    model = ternkit.load(bitnet_file, "vulkan")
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
    code = "from ternkit._plugins.backends import *\n"
    code += "print(describe_backends(), open_backend('auto').describe()['name'])"
    listing = python(code, env={"LD_LIBRARY_PATH": str(tmp_path)})
    assert "there is no Vulkan loader" in listing and listing.split()[-1].startswith("cpu")


def test_compiled_pipelines_are_kept_and_damage_is_ignored(tmp_path, monkeypatch, vulkan):
    import vulkan as vk

    sizes = []
    create = vk.vkCreatePipelineCache

    def watched(device, info, allocator):
        sizes.append(info.initialDataSize)
        return create(device, info, allocator)

    monkeypatch.setattr(vk, "vkCreatePipelineCache", watched)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / name)
    vulkan(*({"name": name} for name in ("first", "second", "third")))
    open_backend("vulkan", device="first")
    open_backend("vulkan", device="second")
    (saved,) = (tmp_path / "ternkit").iterdir()
    saved.write_bytes(saved.read_bytes()[:-1])
    open_backend("vulkan", device="third")
    assert [size > 0 for size in sizes] == [False, True, False]
