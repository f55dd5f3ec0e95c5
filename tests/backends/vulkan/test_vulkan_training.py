"""Training on Vulkan, against the CPU."""

import json
import re

import numpy as np
import pytest

import ternkit
from assembled import write_model
from support import error
from ternkit._plugins.backends import open_backend
from ternkit.plugin import Builder, Step, Tensor, ops

pytestmark = [pytest.mark.usefixtures("vulkan"), pytest.mark.slow]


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


@pytest.mark.parametrize(
    ("name", "options"),
    [("hybrid", {"lr": 0.003}), ("experts", {"lr": 0.003}), ("windowed", {"lora": 8})],
    ids=["hybrid", "experts", "adapter"],
)
def test_every_kind_of_model_follows_the_cpu(name, options, bitnet_file, text, held_out, tmp_path):
    text.write_text(re.__doc__[:200] * 4)  # so that 20 steps learn much
    path = write_model(tmp_path / "m.nnmodel", name, bitnet_file)

    def train(backend):
        settings = {"context": 24, "batch": 4, "validation": held_out, "log": tmp_path / backend}
        ternkit.train(text, 20, resume=path, backend=backend, **settings, **options)
        return losses(tmp_path / backend)

    expected = train("cpu")
    assert len(expected) == 20 and expected[-4:].mean() < 0.8 * expected[:4].mean()
    assert np.abs(train("vulkan") / expected - 1).max() < 0.02


@pytest.mark.parametrize("options", [{}, {"lora": 40, "merge": True}], ids=["experts", "merged adapter"])
def test_experts_train_in_parts(options, vulkan, bitnet_file, text, held_out, tmp_path):
    """An expert's rows, of the weight, its gradient and an adapter's B, then lie in two parts."""
    path = write_model(tmp_path / "m.nnmodel", "experts", bitnet_file)

    def train(log):
        settings = {"context": 8, "batch": 1, "optimizer": "sgd", "lr": 0.3, "validation": held_out, "clip": 0}
        ternkit.train(text, 3, resume=path, backend="vulkan", log=tmp_path / log, **settings, **options)
        return losses(tmp_path / log)

    whole = train("whole")
    vulkan({"binding_bytes": 4 * 96 * 281 if options else 4 * 96 * 50})
    assert np.allclose(train("split"), whole, rtol=1e-4)


def test_the_delta_rules_gradient_at_full_size():
    """Qwen3.5's heads, on a sequence that would show if lavapipe cut the scans' loops short."""
    heads = ops.DeltaHeads(1, 1, 128, 128)
    b = Builder({"log_rate": Tensor.from_floats(np.float32([-3]))})
    operands = [b.input(width) for width in (384, 1, 1, 128)]
    program = b.finish(b.emit(ops.DeltaRuleGradient, 387, *operands, "log_rate", heads))
    random = np.random.default_rng(0)
    step = Step.of_rows(*(random.standard_normal((2048, x.width)) for x in operands))
    actual, expected = (open_backend(name).compile(program).run(step, None) for name in ("vulkan", "cpu"))
    for columns in np.split(np.arange(387), [128, 256, 384, 385, 386]):
        assert error(actual[:, columns], expected[:, columns]) < 1e-4
