"""What reaches the device: barriers and submissions.

lavapipe runs dispatches one after another, and the validation layer misses races between them. So no other test
would notice a missing barrier.
"""

import json
import re
from functools import cache, partial
from itertools import combinations

import numpy as np
import pytest
from msgspec.structs import replace as changed

import ternkit
from support import ROOT, VULKAN
from ternkit._conformance.models import random_source
from ternkit._networks import parameters_of, shortlist
from ternkit._networks.decoder import DecoderSpec
from ternkit._plugins.backends import open_backend
from ternkit._program import Builder, Step, ops
from ternkit._runtime.runtime import Runtime
from ternkit._tensors import Precision, Scales, Tensor
from ternkit._weights import random_matrix

pytestmark = pytest.mark.usefixtures("vulkan")


@pytest.fixture
def recorded(monkeypatch):
    """For each recording, its commands, cut wherever Vulkan was told of a barrier."""
    import vulkan as vk

    from ternkit_vulkan._commands import Recording

    recordings = []
    calls = []
    real = vk.lib
    record = Recording.__init__

    class Spy:
        def __getattr__(self, name):
            calls.append(name)
            return getattr(real, name)

    def spying(self, device, commands, *others):
        calls.clear()
        record(self, device, commands, *others)
        runs = [[]]
        rest = iter(commands)
        for call in calls:
            if call == "vkCmdPipelineBarrier":
                runs.append([])
            elif call in ("vkCmdDispatch", "vkCmdCopyBuffer"):
                runs[-1].append(next(rest))
        assert not runs[0] and not runs[-1] and next(rest, None) is None  # a barrier comes first and last
        recordings.append(runs[1:-1])

    monkeypatch.setattr(vk, "lib", Spy())
    monkeypatch.setattr(Recording, "__init__", spying)
    return recordings


@cache
def written_bindings(shader):
    """From the GLSL, not from the backend's reading of the SPIR-V."""
    folder = ROOT / "native" / "vulkan"
    text = (folder / f"{shader.removesuffix('_dot')}.comp").read_text()
    text += "".join((folder / "include" / name).read_text() for name in re.findall(r'#include "(.*)"', text))
    return {int(number) for number in re.findall(r"^WRITES\((\d+),", text, re.MULTILINE)}


def accesses(command):
    if hasattr(command, "shader"):
        written = written_bindings(command.shader.name)
        regions = [(region, number in written) for number, region in command.bindings.items()]
    else:
        regions = [(command.source, False), (command.target, True)]
    return [(region.block, region.offset, region.offset + region.size, writes) for region, writes in regions]


def races(commands):
    """The parts of one product write different columns of its result, as test_parts_may_run_in_any_order shows."""
    return any(
        block is other and max(start, other_start) < min(end, other_end) and (writes or other_writes)
        for first, second in combinations(commands, 2)
        if first.part_of is None or first.part_of is not second.part_of
        for block, start, end, writes in accesses(first)
        for other, other_start, other_end, other_writes in accesses(second)
    )


def test_every_barrier_is_there_and_is_needed(recorded, bitnet_file, tmp_path):
    (text := tmp_path / "text.txt").write_text(re.__doc__[:60])
    model = ternkit.train(text, 1, resume=bitnet_file, validation=text, backend="vulkan", context=8, batch=1)
    model.logits([1, 2, 3])
    programs = [runs for runs in recorded if len(runs) > 2]
    assert len(programs) >= 4  # the loss, the gradients, the updates and the logits
    for runs in programs:
        assert not any(map(races, runs))
        assert all(races(runs[i] + runs[i + 1]) for i in range(len(runs) - 1))


@pytest.mark.parametrize("name", ["hybrid", "windowed", "experts"])
@pytest.mark.parametrize("tokens", [1, 3])
def test_states_rings_and_batches_of_picks_have_their_barriers(name, tokens, recorded):
    runtime = Runtime(random_source(name), open_backend("vulkan"))
    runtime.step(Step.of_sequence(np.arange(tokens), 0, 1), runtime.new_cache(3))
    runs = recorded[-1]
    assert len(runs) > 20 and not any(map(races, runs))
    assert all(races(runs[i] + runs[i + 1]) for i in range(len(runs) - 1))


@pytest.mark.parametrize(
    ("width", "block", "fused"), [(1088, 128, True), (192, 48, True), (192, 192, True), (1088, 1088, False)]
)
def test_a_rotation_rounds_for_the_product_after_it(width, block, fused, recorded):
    """Another op between the two keeps them apart, and must change no bit."""
    random = np.random.default_rng(0)
    weights = {"weight": random_matrix(random, (5, width), Precision.T1_58)}
    signs = random.choice(np.float32([-1, 1]), width)
    step = Step.of_rows(random.standard_normal((3, width)) * np.logspace(0, 3, width))

    def product(apart):
        b = Builder(weights)
        x = b.rotated(b.input(width), signs, 64)
        x = b.emit(ops.Scale, width, x, 1.0) if apart else x
        return open_backend("vulkan").compile(b.finish(b.emit(ops.MatMul, 5, x, "weight", None, block))).run(step, None)

    assert np.array_equal(product(apart=True), product(apart=False))
    assert sum(hasattr(command, "shader") for run in recorded[-1] for command in run) == (2 if fused else 3)


def one_block():
    source = random_source("bitnet")
    return Runtime(type(source)(changed(source.spec, layers=1), source.weights, source.profile), open_backend("vulkan"))


@pytest.mark.parametrize("tokens", [1, 2])
def test_the_worst_order_shows_a_missing_barrier(tokens, monkeypatch):
    """A GPU may run the commands between two barriers backwards."""
    from ternkit_vulkan import _commands

    if VULKAN["device_type"] != "software":
        pytest.skip("a race could hang a real GPU")
    runtime = one_block()
    stages = _commands.stages
    counts = []

    def logits(ids, order):
        monkeypatch.setattr(_commands, "stages", order)
        runtime.backend._spares.clear()  # with its recordings
        return runtime.step(Step.of_sequence(np.array(ids[:tokens]), 0, 1), runtime.new_cache(2))

    def backwards(commands, without=None):
        runs = stages(commands)
        counts.append(len(runs))
        if without is not None:
            runs[without : without + 2] = [runs[without] + runs[without + 1]]
        return [run[::-1] for run in runs]

    expected = logits([1, 2], stages)
    assert np.array_equal(logits([1, 2], backwards), expected) and counts[0] >= 10
    for barrier in range(counts[0] - 1):
        logits([3, 4], stages)  # leaves other values in every buffer
        assert not np.array_equal(logits([1, 2], partial(backwards, without=barrier)), expected), barrier


def test_parts_may_run_in_any_order(vulkan, monkeypatch):
    from ternkit_vulkan import _commands

    def logits():
        runtime = one_block()
        cache = runtime.new_cache(80, slots=3)
        return [runtime.step(Step.of_sequence(np.arange(n), at, 1, slot=2), cache) for at, n in ((0, 3), (3, 1))]

    expected = logits()
    stages = _commands.stages
    vulkan({"binding_bytes": 16384})
    monkeypatch.setattr(_commands, "stages", lambda commands: [run[::-1] for run in stages(commands)])
    assert np.array_equal(logits(), expected)


def test_the_stages_of_a_decoded_token_of_bitnet_2b(recorded, monkeypatch):
    """At full size, but nothing runs, and all layers have the same weights."""
    import vulkan as vk

    backend = open_backend("vulkan")
    monkeypatch.setattr(vk, "vkQueueSubmit", lambda *arguments: None)
    monkeypatch.setattr("ternkit_vulkan._weights.Store._upload", lambda self, array, region: region)
    sizes = (128256, 4096, 2560, 6912, 30, 20, 5, 128)
    spec = DecoderSpec(*sizes, activation="relu2", sub_norms=True, head="tied", int8_inputs=True)

    @cache
    def blank(shape, role):
        if role != "linear":
            return Tensor.from_floats(np.zeros(shape, np.float16))
        return Tensor.from_codes(Precision.T1_58, np.zeros(shape, np.int8), Scales(np.ones((1, 1), "f"), shape[1]))

    weights = {p.name: blank(p.shape, p.role) for p in [*parameters_of(spec), *shortlist.parameters(128256, 2560)]}
    codes = np.zeros((128256, 1280), np.uint8)
    weights[shortlist.COARSE] = Tensor(Precision.I4, (128256, 2560), codes, Scales(np.ones((128256, 20), "f"), 128))
    b = Builder(weights, shortlist=True)
    network = spec.network()
    executable = backend.compile(b.finish(network(b)))
    memory = backend.allocate_cache(network.cache_shape(1, 4096, Precision.F16))
    executable.run(Step.of_sequence(np.zeros(1), 0, 1), memory)
    runs = recorded[-1]
    assert len(runs) + 1 <= 190 and not any(map(races, runs))
    in_layers = [run for run in runs if any("blocks." in str(op.weights_read) for op in getattr(run[0], "members", ()))]
    in_layers += [run for run in runs if "attention" in getattr(getattr(run[0], "shader", None), "name", "")]
    assert len(in_layers) == 180
    assert min(sum(np.prod(dispatch.grid) for dispatch in run) for run in in_layers) >= 10


def test_a_decode_step_is_one_submission_and_records_nothing(recorded, monkeypatch):
    import vulkan as vk

    runtime = one_block()
    submissions = []
    submit = vk.vkQueueSubmit
    cache = runtime.new_cache(10)
    runtime.step(Step.of_sequence(np.array([1]), 0, 1), cache)
    recorded.clear()
    monkeypatch.setattr(vk, "vkQueueSubmit", lambda *arguments: submissions.append(submit(*arguments)))
    for position in range(1, 10):
        runtime.step(Step.of_sequence(np.array([position]), position, 1), cache)
    del cache
    runtime.step(Step.of_sequence(np.array([1]), 0, 1), runtime.new_cache(20))  # as the next prompt would
    assert len(submissions) == 10 and not recorded


def test_a_long_step_is_cut_into_submissions(monkeypatch):
    import vulkan as vk

    step = Step.of_sequence(np.array([1, 2]), 0, 1)
    submissions = []
    submit = vk.vkQueueSubmit
    whole = one_block()
    cut = one_block()
    expected = whole.step(step, whole.new_cache(2))
    cut.step(Step.of_sequence(np.array([3]), 0, 1), cut.new_cache(2))  # which uploads the rest
    monkeypatch.setattr("ternkit_vulkan._commands._SUBMISSION_WORK", 400_000)
    monkeypatch.setattr(vk, "vkQueueSubmit", lambda *arguments: submissions.append(submit(*arguments)))
    assert np.array_equal(cut.step(step, cut.new_cache(2)), expected) and 2 < len(submissions) < 10


def test_submissions_are_cut_by_work_and_not_by_workgroups(monkeypatch):
    """Both products have the same grid, and one has 64 times the terms."""
    import vulkan as vk

    def count(cols):
        b = Builder({"weight": random_matrix(np.random.default_rng(0), (64, cols), Precision.F32)})
        x = b.input(cols)
        executable = open_backend("vulkan").compile(b.finish([b.emit(ops.MatMul, 64, x, "weight") for _ in "abcd"][-1]))
        submissions.clear()
        executable.run(Step.of_rows(np.ones((64, cols))), None)
        return len(submissions)

    submissions = []
    submit = vk.vkQueueSubmit
    monkeypatch.setattr("ternkit_vulkan._commands._SUBMISSION_WORK", 64 * 64 * 1024)
    monkeypatch.setattr(vk, "vkQueueSubmit", lambda *arguments: submissions.append(submit(*arguments)))
    assert (count(16), count(1024)) == (1, 4)


def test_a_profile_counts_what_was_recorded(recorded, run, bitnet_file):
    result = json.loads(run("bench", bitnet_file, "-p", 0, "-n", 1, "--profile", "--backend", "vulkan", "--json").out)
    runs = recorded[-1]
    *parts, whole = result["decode_profile"]
    assert result["barriers_per_token"] == whole["barriers"] == len(runs) + 1
    assert result["dispatches_per_token"] == sum(hasattr(command, "shader") for run in runs for command in run)
    names = {part["part"] for part in parts if part["ms"] > 0}
    assert names >= {"attention.q + k + v", "Attention", "attention.o", "ffn.gate + up", "ffn.down", "copies"}


def test_layer_bench_takes_the_devices_clock(run, vulkan):
    def milliseconds():
        options = ["--op", "add", "--n", 8, "--iter", 1, "--backend", "vulkan", "--json"]
        return json.loads(run("layer_bench", *options).out)[0]["ms"]

    vulkan({"tick": 1e6})
    assert milliseconds() >= 1e9
    vulkan({"tick": 1e6, "tick_bits": 0})
    assert 0 < milliseconds() < 1e9


def test_training_moves_no_weight(recorded, bitnet_file, tmp_path, monkeypatch):
    """Only the gradient's norm and the count of flips come back, four bytes for each tensor."""
    from ternkit._training import loop

    step = loop._step
    copied = []

    def watched(run, steps):
        recorded.clear()
        figures = step(run, steps)
        copied.append({getattr(c, "source", None) and c.source.size for runs in recorded for r in runs for c in r})
        return figures

    monkeypatch.setattr(loop, "_step", watched)
    (text := tmp_path / "text.txt").write_text(re.__doc__[:60])
    ternkit.train(text, 2, resume=bitnet_file, validation=text, backend="vulkan", context=8, batch=1)
    assert copied[1] == {4}
