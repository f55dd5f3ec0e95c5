"""Choosing a GPU, and every reason why there may be none."""

import gc
import json
import os
import subprocess
import sys
from dataclasses import replace
from itertools import starmap
from types import SimpleNamespace

import numpy as np
import pytest

import ternkit
from support import COMMAND, VULKAN, python, vulkan_kernel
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


def test_the_kernel_follows_the_hardware(vulkan, refused, monkeypatch):
    def flags(backend):
        described = open_backend(backend).describe()
        return [described["kernel"], *(key for key, value in described.items() if value is True and key in hardware)]

    hardware = ("int8_dot", "int8_dot_accelerated", "int8_matrices", "f16_matrices")
    vulkan_kernel("matrix")
    monkeypatch.setattr("ternkit_vulkan._backend.check_once", lambda *arguments: None)
    vulkan({"int8_dot_accelerated": True})
    assert flags("vulkan") == ["matrix", *hardware[:3]] and flags("vulkan:matrix-f16") == ["matrix-f16", *hardware]
    assert flags("vulkan:int8-dot") == ["int8-dot", *hardware[:2]] and flags("vulkan:plain") == ["plain"]
    vulkan({"int8_dot_accelerated": False})
    assert flags("vulkan") == ["matrix", "int8_matrices"]
    vulkan({"int8_dot_accelerated": True, "fragments": None})
    assert flags("vulkan") == ["int8-dot", *hardware[:2]]
    vulkan({"int8_dot_accelerated": False, "fragments": None})
    assert flags("vulkan") == ["plain"] and flags("vulkan:int8-dot") == ["int8-dot", "int8_dot"]
    assert "no kernel 'matrix'" in refused(*GENERATE, "--backend", "vulkan:matrix")
    vulkan({"int8_dot": False})
    assert "no kernel 'int8-dot'" in refused(*GENERATE, "--backend", "vulkan:int8-dot")


@pytest.mark.parametrize(
    ("subgroup", "offered", "chosen"),
    [
        (32, {"int8": [(16, 8, 32), (16, 16, 32)], "f16": [(16, 8, 8), (16, 16, 16)]}, (16, 16, 32, 16)),
        (64, {"int8": [(16, 16, 16)], "f16": [(16, 16, 16)]}, (16, 16, 16, 16)),
        (32, {"int8": [(8, 16, 32)], "f16": [(8, 16, 16)]}, (8, 16, 32, 16)),
        (32, {"int8": [], "f16": [(16, 16, 16)]}, None),
        (16, {"int8": [(4, 16, 4), (32, 32, 32)], "f16": [(4, 16, 4), (32, 32, 32)]}, None),
    ],
)
def test_the_fragments_that_are_chosen(subgroup, offered, chosen, monkeypatch):
    import vulkan as vk

    from ternkit_vulkan import _matrices

    types = {"int8": (3, 3, 5, 5), "f16": (0, 0, 1, 1)}  # VkComponentTypeKHR, of A, B, C and the result
    listed = [(0, vk.ffi.NULL, *shape, *types[kind], False, 3) for kind, shapes in offered.items() for shape in shapes]
    monkeypatch.setattr(
        _matrices, "_matrix_shapes", lambda *_: vk.ffi.new("VkCooperativeMatrixPropertiesKHR[]", listed)
    )
    assert _matrices.largest_fragments(None, None, subgroup) == chosen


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
        ({"heaps": (3 << 20,) * 16}, "too little memory"),
        ({"bindings": 4}, "binds 4 buffers at a time"),
        ({"shared_bytes": 2048}, "too large for the shared memory"),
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
    vulkan({"kind": "discrete", "family": None})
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


def test_memory_is_chosen_as_a_gpu_lists_it():
    from ternkit_vulkan._gpus import MemoryType, gpus
    from ternkit_vulkan._memory import capacity, memory_types

    local, mapped, cached, protected = 1, 2 | 4, 8, 32  # VkMemoryPropertyFlagBits
    listed = [(0, 0), (local | mapped, 2), (local, 1), (mapped, 0), (mapped | cached, 0), (local | protected, 1)]
    discrete = replace(gpus()[0], kind="discrete", heaps=(32, 8, 1), memory_types=[*starmap(MemoryType, listed)])
    assert memory_types(discrete, host=False) == [2, 1] and memory_types(discrete, host=True) == [4, 3, 1]
    integrated = replace(discrete, kind="integrated")
    assert memory_types(integrated, host=False) == [2, 1, 0, 3, 4]
    assert (capacity(discrete), capacity(integrated)) == (9, 41)


def test_a_full_heap_gives_way_to_the_next_and_other_programs_count(monkeypatch):
    from ternkit_vulkan import _gpus, _memory

    gpu = replace(_gpus.gpus()[0], heaps=(100, 50), memory_types=(_gpus.MemoryType(1, 0), _gpus.MemoryType(1, 1)))
    device = SimpleNamespace(gpu=gpu, allocated=[(0, 60)])
    monkeypatch.setattr(_memory, "_budgets", lambda gpu: budgets)
    budgets = [100, 50]
    assert [_memory._chosen_type(device, 0b11, size, host=False) for size in (40, 41)] == [0, 1]
    budgets = [10, 30]
    assert _memory._chosen_type(device, 0b11, 30, host=False) == 1
    with pytest.raises(ternkit.TernkitError, match="too little memory"):
        _memory._chosen_type(device, 0b11, 31, host=False)


def test_the_budget_is_the_drivers():
    from ternkit_vulkan._gpus import BUDGET_EXTENSION, gpus
    from ternkit_vulkan._memory import _budgets

    vulkan_kernel("matrix")  # an older lavapipe reports none
    gpu = next(gpu for gpu in gpus() if gpu.name == VULKAN["device"])
    assert BUDGET_EXTENSION in gpu.extensions and 0 < _budgets(gpu)[0] < gpu.heaps[0]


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
    before = len(allocated)
    model = ternkit.load(bitnet_file, "vulkan")
    model.logits([1, 2])
    assert len(allocated) > before
    del model
    gc.collect()
    assert len(allocated) == before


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
    for name in ("first", "second"):
        open_backend("vulkan", device=name)
    (saved,) = (tmp_path / "ternkit").glob("*.bin")
    saved.write_bytes(saved.read_bytes()[:-1])
    open_backend("vulkan", device="third")
    assert [size > 0 for size in sizes] == [False, True, False]
