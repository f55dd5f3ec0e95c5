"""What reaches the device: barriers and submissions.

lavapipe runs dispatches one after another, and the validation layer misses races between them. So no other test
would notice a missing barrier.
"""

import re
from functools import partial
from itertools import combinations

import numpy as np
import pytest
from msgspec.structs import replace as changed

import ternkit
from support import ROOT, VULKAN
from ternkit._conformance.models import random_source
from ternkit._plugins.backends import open_backend
from ternkit._program import Builder, Step, ops
from ternkit._runtime.runtime import Runtime
from ternkit._tensors import Precision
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

    def spying(self, device, commands, unused):
        calls.clear()
        record(self, device, commands, unused)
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
    return any(
        block is other and max(start, other_start) < min(end, other_end) and (writes or other_writes)
        for first, second in combinations(map(accesses, commands), 2)
        for block, start, end, writes in first
        for other, other_start, other_end, other_writes in second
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
def test_states_rings_and_batches_of_picks_have_their_barriers(name, recorded):
    runtime = Runtime(random_source(name), open_backend("vulkan"))
    runtime.step(Step.of_sequence(np.arange(3), 0, 1), runtime.new_cache(3))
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


def test_the_worst_order_shows_a_missing_barrier(monkeypatch):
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
        return runtime.step(Step.of_sequence(np.array(ids), 0, 1), runtime.new_cache(2))

    def backwards(commands, without=None):
        runs = stages(commands)
        counts.append(len(runs))
        if without is not None:
            runs[without : without + 2] = [runs[without] + runs[without + 1]]
        return [run[::-1] for run in runs]

    expected = logits([1, 2], stages)
    assert np.array_equal(logits([1, 2], backwards), expected) and counts[0] > 10
    for barrier in range(counts[0] - 1):
        logits([3, 4], stages)  # leaves other values in every buffer
        assert not np.array_equal(logits([1, 2], partial(backwards, without=barrier)), expected), barrier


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
    monkeypatch.setattr("ternkit_vulkan._commands._SUBMISSION_GROUPS", 20)
    monkeypatch.setattr(vk, "vkQueueSubmit", lambda *arguments: submissions.append(submit(*arguments)))
    assert np.array_equal(cut.step(step, cut.new_cache(2)), expected) and 2 < len(submissions) < 10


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
