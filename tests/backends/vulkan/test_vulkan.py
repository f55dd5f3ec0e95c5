"""The Vulkan backend against the reference, on every kind of device that lavapipe can play."""

import json
import subprocess
import sys

import numpy as np
import pytest
from msgspec.structs import replace as changed

import random_programs
import ternkit
from support import ROOT, VULKAN, error, outside_file, python, vulkan_kernel
from ternkit import conformance
from ternkit._conformance.models import random_source
from ternkit._plugins.backends import open_backend
from ternkit._program.program import Step
from ternkit._runtime.runtime import Runtime

pytestmark = [pytest.mark.usefixtures("vulkan"), pytest.mark.slow]

# Only these reach the byte dot product in ways that differ.
DOTTING = ["exact-sums-t1_58", "exact-sums-i4", "exact-sums-i8", "product-t1_58-groups-blocks", "model-bitnet"]
CASES = [case for case in conformance.cases(interface=3) if case != "screened"]  # an op that it lacks
CHECK = """
import sys
from ternkit import conformance
from ternkit._plugins.backends import open_backend
assert open_backend(sys.argv[1]).describe()["subgroup_size"] == int(sys.argv[2])
for case in sys.argv[3:]:
    conformance.check(case, sys.argv[1])
"""


@pytest.fixture
def used_memory(monkeypatch):
    """A GPU's new memory holds anything, where lavapipe's is mostly zeros. This makes it NaN."""
    import vulkan as vk

    allocate = vk.vkAllocateMemory

    def filled(device, info, allocator):
        memory = allocate(device, info, allocator)
        np.frombuffer(vk.vkMapMemory(device, memory, 0, info.allocationSize, 0), np.uint8)[:] = 255
        vk.vkUnmapMemory(device, memory)
        return memory

    if VULKAN["device_type"] == "software":  # all of whose memory can be mapped
        monkeypatch.setattr(vk, "vkAllocateMemory", filled)


@pytest.mark.parametrize("kernel", ["matrix", "plain"])
@pytest.mark.parametrize("case", CASES)
def test_conforms(case, kernel, used_memory):
    conformance.check(case, vulkan_kernel(kernel))


@pytest.mark.parametrize("case", DOTTING)
def test_conforms_with_the_dot_product(case):
    conformance.check(case, vulkan_kernel("int8-dot"))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("size", "kernel"), [(4, "plain"), (16, "int8-dot")])
def test_every_case_on_other_subgroup_sizes(size, kernel):
    """lavapipe has no cooperative matrices at 4, and its compiler crashes on them at 16."""
    if "llvmpipe" not in VULKAN["device"]:
        pytest.skip("only lavapipe can change its subgroup size")
    python(CHECK, vulkan_kernel(kernel), size, *CASES, env={"LP_NATIVE_VECTOR_WIDTH": str(32 * size)})


@pytest.mark.parametrize("case", ["product-i4-blocks", "model-gemma-scaled", "rescore", "route", "hadamard"])
def test_the_least_that_vulkan_promises(case, vulkan):
    vulkan({"threads": 128, "groups": 65535, "shared_bytes": 16384, "int8_dot": False, "fragments": None})
    conformance.check(case, "vulkan")


def random_seeds(count):
    """Without the ops that it lacks, and the trial in which the host writes gradients, as a GPU keeps its own."""
    trials = random_programs.TRIALS
    others = ("screening", "reordering", "updates")
    return [seed for seed in range(count) if trials[seed % len(trials)].__name__ not in others]


@pytest.mark.parametrize(
    "seeds", [[0, 3, 4, 5, 13, 14, 15, 16, 17, 18], pytest.param(random_seeds(108), marks=pytest.mark.exhaustive)]
)
def test_random_programs(seeds, used_memory):
    for seed in seeds:
        random_programs.check(seed, "vulkan")


RAGGED = ["hadamard", "route", "weighted-sum", "causal-conv", "delta-rule", "window-i8", "experts-t1_58-blocks"]


# The gradients of a delta net with small heads. With the layer's checks in them, larger scans compile for too long.
MIXER_GRADIENTS = 793
BOUNDED = [*random_seeds(16), 17, 18, MIXER_GRADIENTS, *RAGGED, "experts-bf16"]


@pytest.mark.parametrize("trials", [[4, 13, 14, 15], pytest.param(BOUNDED, marks=pytest.mark.exhaustive)])
def test_no_shader_reaches_past_a_binding(trials):
    subprocess.run([sys.executable, ROOT / "tests/helpers/vulkan_bounds.py", *map(str, trials)], check=True)


def test_a_validation_message_is_an_error():
    import vulkan as vk

    device = open_backend("vulkan")._device
    with (
        pytest.raises(ternkit.TernkitError, match=r"Vulkan validation: .*sharingMode"),
        device.held(),
    ):
        info = vk.VkBufferCreateInfo(size=4, usage=1, sharingMode=vk.VK_SHARING_MODE_CONCURRENT)
        vk.vkDestroyBuffer(device.handle, vk.vkCreateBuffer(device.handle, info, None), None)


def test_split_weights_cache_and_logits_change_no_bit(vulkan):
    """With 16 kB to a binding, the embedding, most weights, the cache and the attention's shares are all in parts."""

    def logits():
        runtime = Runtime(random_source("bitnet"), open_backend("vulkan"))
        cache = runtime.new_cache(80, slots=3)
        ids = np.arange(48, dtype=np.int32)
        rows = [runtime.step(Step.of_sequence(ids[at : at + 16], at, 16, slot=2), cache) for at in (0, 16, 32)]
        cache.copy(2, 0)
        return np.concatenate([*rows, runtime.step(Step.of_sequence(ids[:1], 48, 1), cache)]), cache

    whole, _ = logits()
    vulkan({"binding_bytes": 16384})
    split, cache = logits()
    assert len(cache.memory.storage.whole.layers[0]) == 3 and np.array_equal(split, whole)


def test_the_cache_grows():
    source = random_source("llama-i8")
    source = type(source)(changed(source.spec, context=100_000_000, layers=1), source.weights, source.profile)
    ids = np.random.default_rng(0).integers(101, size=530, dtype=np.int32)
    runtime, twin = (Runtime(source, open_backend(name), "f32") for name in ("vulkan", "cpu"))
    cache = runtime.new_cache(100_000_000)
    (actual,) = runtime.extend(cache, ids, 1)
    (expected,) = twin.extend(twin.new_cache(530), ids, 1)
    assert cache.memory.storage.whole.tiles == 32 and error(actual, expected) < 1e-4


@pytest.mark.exhaustive
def test_perplexity_of_a_real_model(smol_file, run):
    def perplexity(backend):
        arguments = [outside_file("data/wikitext2-valid.txt"), "--chunks", 2, "--backend", backend, "--json"]
        return json.loads(run("perplexity", smol_file, *arguments).out)["perplexity"]

    ours = perplexity("vulkan")
    expected = perplexity("cpu")
    print(ours, expected)
    assert ours == pytest.approx(expected, rel=0.005)
