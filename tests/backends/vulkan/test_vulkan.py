"""The Vulkan backend against the reference, on every kind of device that lavapipe can play."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
from msgspec.structs import replace as changed

import random_programs
import ternkit
from support import ROOT, VULKAN, error, outside_file, python
from ternkit import conformance
from ternkit._conformance.models import random_source
from ternkit._plugins.backends import open_backend
from ternkit._program.program import Step
from ternkit._runtime.runtime import Runtime

pytestmark = [pytest.mark.usefixtures("vulkan"), pytest.mark.slow]

# Only these reach the byte dot product in ways that differ, and only these use subgroups.
DOTTING = ["exact-sums-t1_58", "exact-sums-i4", "exact-sums-i8", "product-t1_58-groups-blocks", "model-bitnet"]
SUMMING = ["route", "exact-sums-t1_58", "round-i8", "layer-norm", "rescore", "updates-adamwquant"]
CASES = [case for case in conformance.cases(interface=3) if case != "screened"]  # an op that it lacks
CHECK = """
import sys
from ternkit import conformance
from ternkit._plugins.backends import open_backend
assert open_backend("vulkan").describe()["subgroup_size"] == int(sys.argv[2])
for case in sys.argv[3:]:
    conformance.check(case, f"vulkan:{sys.argv[1]}")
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


@pytest.mark.parametrize("case", CASES)
def test_conforms(case, used_memory):
    conformance.check(case, "vulkan")


@pytest.mark.parametrize("case", DOTTING)
def test_conforms_without_the_dot_product(case):
    conformance.check(case, "vulkan:plain")


def on_subgroups(size, kernel, cases):
    if "llvmpipe" not in VULKAN["device"]:
        pytest.skip("only lavapipe can change its subgroup size")
    python(CHECK, kernel, size, *cases, env={"LP_NATIVE_VECTOR_WIDTH": str(32 * size)})


@pytest.mark.parametrize(("size", "kernel"), [(4, "plain"), (16, "int8-dot")])
def test_other_subgroup_sizes(size, kernel):
    on_subgroups(size, kernel, SUMMING)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kernel", ["int8-dot", "plain"])
@pytest.mark.parametrize("size", [4, 8, 16])
def test_every_case_on_every_subgroup_size(size, kernel):
    on_subgroups(size, kernel, CASES)


@pytest.mark.parametrize("case", ["product-i4-blocks", "model-gemma-scaled", "rescore", "route", "hadamard"])
def test_the_least_that_vulkan_promises(case, vulkan):
    vulkan({"threads": 128, "groups": 65535, "int8_dot": False})
    conformance.check(case, "vulkan")


def random_seeds(count):
    """Without the ops that it lacks, and the trial in which the host writes gradients, as a GPU keeps its own."""
    trials = random_programs.TRIALS
    others = ("screening", "reordering", "updates")
    return [seed for seed in range(count) if trials[seed % len(trials)].__name__ not in others]


@pytest.mark.parametrize(
    "seeds", [[0, 3, 4, 5, 13, 14, 15], pytest.param(random_seeds(108), marks=pytest.mark.exhaustive)]
)
def test_random_programs(seeds, used_memory):
    for seed in seeds:
        random_programs.check(seed, "vulkan")


RAGGED = ["hadamard", "route", "weighted-sum", "causal-conv", "delta-rule", "window-i8", "experts-t1_58-blocks"]


@pytest.mark.parametrize(
    "trials",
    [[4, 13, 14, 15], pytest.param([*random_seeds(18), *RAGGED, "experts-bf16"], marks=pytest.mark.exhaustive)],
)
def test_no_shader_reaches_past_a_binding(trials):
    subprocess.run([sys.executable, ROOT / "tests/helpers/vulkan_bounds.py", *map(str, trials)], check=True)


def test_a_validation_message_is_an_error():
    import vulkan as vk

    device = open_backend("vulkan")._device
    with (
        pytest.raises(ternkit.TernkitError, match=r"Vulkan validation: .*VkBufferCreateInfo-sharingMode"),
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


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(json.__doc__ + re.__doc__)
    return path


@pytest.fixture
def held_out(tmp_path):
    (path := tmp_path / "held.txt").write_text("A few words.")
    return path


def losses(path):
    return np.array([row["loss"] for row in map(json.loads, path.read_text().splitlines()) if "loss" in row])


def test_training_follows_the_cpu_and_moves_between_them(bitnet_file, text, held_out, tmp_path, run):
    def train(backend, steps, resume, save, log):
        options = ["--context", 16, "--batch", 2, "--schedule", "fixed", "--warmup", 0, "--backend", backend]
        files = ["--resume", resume, "--save", tmp_path / save, "--log", tmp_path / log]
        run("train", "--data", text, "--validation", held_out, "--steps", steps, *files, *options)
        return tmp_path / save

    train("cpu", 50, bitnet_file, "cpu.nnmodel", "cpu.log")
    train("vulkan", 50, bitnet_file, "vulkan.nnmodel", "vulkan.log")
    moving = bitnet_file
    for backend, steps in (("cpu", 20), ("vulkan", 24), ("cpu", 50)):
        moving = train(backend, steps, moving, "moving.nnckpt", "moving.log")
    expected = losses(tmp_path / "cpu.log")
    assert len(expected) == 50 and expected[-10:].mean() < 0.9 * expected[:10].mean()
    for name in ("vulkan.log", "moving.log"):
        assert np.abs(losses(tmp_path / name) / expected - 1).max() < 0.02


def test_a_resumed_run_equals_an_unbroken_one(bitnet_file, text, held_out, tmp_path):
    options = {"context": 16, "batch": 2, "schedule": "fixed", "warmup": 0, "backend": "vulkan", "latent_lr": 0.3}
    options["validation"] = held_out
    whole = tmp_path / "whole.nnckpt"
    broken = tmp_path / "broken.nnckpt"
    ternkit.train(text, 2, resume=bitnet_file, save=whole, **options)
    ternkit.train(text, 1, resume=bitnet_file, save=broken, **options)
    ternkit.train(text, 2, resume=broken, save=broken, **options)
    assert whole.read_bytes() == broken.read_bytes()


# Adam blows up the last bit of a gradient near zero, and split sums differ in that.
@pytest.mark.parametrize(("optimizer", "tolerance"), [("sgd_momentum", 1e-7), ("adamwquant", 2e-4)])
def test_training_on_split_tensors(optimizer, tolerance, vulkan, bitnet_file, text, held_out):
    def latents():
        options = {"context": 8, "batch": 1, "activations": "f32", "backend": "vulkan", "validation": held_out}
        weights = ternkit.train(text, 2, resume=bitnet_file, optimizer=optimizer, **options)._runtime.source.weights
        return np.concatenate([tensor.data.ravel() for tensor in weights.values()])

    whole = latents()
    vulkan({"binding_bytes": 8192})
    assert error(latents(), whole) < tolerance


@pytest.mark.exhaustive
def test_perplexity_of_a_real_model(smol_file, run):
    def perplexity(backend):
        arguments = [outside_file("data/wikitext2-valid.txt"), "--chunks", 2, "--backend", backend, "--json"]
        return json.loads(run("perplexity", smol_file, *arguments).out)["perplexity"]

    ours = perplexity("vulkan")
    expected = perplexity("cpu")
    print(ours, expected)
    assert ours == pytest.approx(expected, rel=0.005)
