"""Stochastic rounding, bf16 latents, and the optimisers on small records."""

import json
import re

import numpy as np
import pytest
import torch

import ternkit
from support import BACKENDS, error
from ternkit._plugins.backends import open_backend
from ternkit._plugins.importing import open_source
from ternkit._program import ops
from ternkit._program.backend import compile_on
from ternkit._program.builder import Builder
from ternkit._program.program import Step
from ternkit._program.reference import compact
from ternkit._tensors.precision import Precision
from ternkit._tensors.tensor import Tensor

TINY = {"layers": 1, "width": 24, "heads": 2, "vocabulary": 260, "context": 16, "batch": 2}


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(json.__doc__[:1500])
    return path


def test_the_record_of_the_worked_example():
    record = np.array((-1234, 5, 300), compact.HC8)
    assert record.tobytes() == bytes.fromhex("2e fb 05 00 2c 01")
    assert record.reshape(1).view("u1,i1,u4")[0].tolist()[:2] == (46, -5)


def test_a_stored_variance_is_its_logarithm_in_straight_lines():
    variances = np.arange(1.0, 65537)
    logs = compact.round_stochastically(variances, np.full(65536, 1 << 31, np.uint32), 15) / 256 - 127
    assert logs[5] == 2.5
    assert np.abs(np.log2(variances) - logs).max() == pytest.approx(0.086, abs=0.003)


def test_the_filter_of_the_worked_example():
    steps = compact.kalman_gains(3, process_noise=0)
    estimates = [0]
    assert steps == [(16384, 8192), (10922, 5462), (8192, 4097)]
    for (gain, _), measured in zip(steps, (1000, -200, 701), strict=True):
        estimates.append(compact.kalman_update(estimates[-1], measured, gain))
    assert estimates[1:] == [500, 267, 375]


def test_process_noise_keeps_the_filter_moving():
    assert compact.kalman_gains(1000, process_noise=0)[-1] == (254, 128)
    assert compact.kalman_gain(10**9) == compact.kalman_gains(1000)[-1][0] == pytest.approx(3277, rel=0.01)


def stepped(backend, optimizer, weight, gradients, rate):
    """The optimiser's state after a step on each gradient. The weight changes in place."""
    gradient = np.zeros(weight.shape, np.float32)
    schedule = np.zeros(6, np.float32)
    state = np.zeros(compact.state_shape(optimizer, weight.shape) if optimizer != "sgd" else 1, np.float32)
    arrays = {"weight": weight, "gradient": gradient, "state": state, "schedule": schedule}
    b = Builder({name: Tensor.from_floats(array) for name, array in arrays.items()})
    tensors = ("weight", "gradient", ("state",), "schedule")
    out = b.emit(ops.StochasticUpdate, 0, *tensors, optimizer, rate, 0, (0.9, 0.999), 1e-8, 1)
    executable = compile_on(open_backend(backend), b.finish(out))
    for t, gradient[:] in enumerate(gradients):
        schedule[:] = 1, 1, 1 / (1 - 0.9 ** (t + 1)), 1 / (1 - 0.999 ** (t + 1)), compact.kalman_gain(t), t
        executable.run(Step.of_sequence(np.zeros(1), 0, 0), None)
    return state


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_steps_far_below_the_last_bit_add_up(backend):
    """Rounded to nearest, these weights would never move."""
    weight = np.full((40, 101), -1.25, Precision.BF16.dtype)
    stepped(backend, "sgd", weight, [1] * 200, 1e-4)
    assert weight.astype(float).mean() == pytest.approx(-1.27, abs=1e-3)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_adamw8bit_follows_pytorch_in_small_columns_too(backend):
    random = np.random.default_rng(0)
    weight = np.zeros((8, 100), np.float32)
    gradients = ((random.standard_normal((300, 8, 100)) + 0.3) * 10.0 ** -(np.arange(100) % 5)).astype(np.float32)
    stepped(backend, "adamw8bit", weight, gradients, 0.01)
    adam = torch.optim.Adam([expected := torch.zeros(8, 100)], 0.01)
    for expected.grad in torch.tensor(gradients):
        adam.step()
    for column in range(5):
        assert error(weight[:, column::5], expected.numpy()[:, column::5]) < 0.15


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_hc8_records_the_gradient_its_noise_and_where_it_moved_to(backend):
    signal = np.where(np.arange(400) < 300, 3.0, -2.0)[:, None, None]
    gradients = signal + np.random.default_rng(0).standard_normal((400, 4, 64))
    state = stepped(backend, "hc8", np.zeros((4, 64), np.float32), gradients, 0.01).view(compact.LAYOUTS["hc8"])[:, 0]
    records = state["records"]
    scale = state["scale"]
    assert error(records["gradient"] * scale, gradients[-1]) < 1e-4
    assert error(records["estimate"] * scale, np.full((4, 64), -2.0)) < 0.14  # one gradient errs by 0.5
    variance = (records["variance"].astype(np.uint32) << 15).view(np.float32) / (1 - 0.999**400)
    assert variance.mean() == pytest.approx(1, rel=0.08)


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        *((backend, {"optimizer": "adamw8bit", "eager_updates": True}) for backend in BACKENDS),
        ("cpu", {"optimizer": "hc8", "precision": "i4"}),
    ],
)
def test_a_resumed_run_ends_as_an_unbroken_one(backend, options, text, tmp_path):
    (held_out := tmp_path / "held.txt").write_text("A short text.")
    common = {
        "backend": backend,
        "validation": held_out,
        "latents": "bf16",
        "schedule": "fixed",
        "warmup": 0,
        **options,
    }
    model = ternkit.train(text, 3, save=(whole := tmp_path / "whole.nnckpt"), **common, **TINY)
    ternkit.train(text, 2, save=(path := tmp_path / "a.nnckpt"), **common, **TINY)
    ternkit.train(text, 3, resume=path, save=path, validation=held_out, backend=backend, threads=1)
    assert path.read_bytes() == whole.read_bytes()
    assert open_source(path).weights["blocks.0.ffn.up.weight"].precision == "bf16"
    assert np.array_equal(ternkit.load(path, backend).logits([1, 2, 3]), model.logits([1, 2, 3]))


def test_zero_steps_on_bf16_latents_change_nothing(bitnet_file, text, tmp_path, run):
    checkpoint = tmp_path / "a.nnckpt"
    packed = tmp_path / "a.nnmodel"
    run("train", "--resume", bitnet_file, "--data", text, "--steps", 0, "--save", checkpoint, "--latents", "bf16")
    assert "bf16" in run("inspect", checkpoint).out
    run("pack", checkpoint, packed)
    assert packed.read_bytes() == bitnet_file.read_bytes()


def test_the_announced_memory_falls(text, tmp_path, run):
    def megabytes(*options):
        shape = ["--width", 384, "--layers", 1, "--vocabulary", 260, "--context", 4, "--batch", 1]
        said = run("train", "--data", text, "--steps", 0, "--save", tmp_path / "a.nnmodel", *shape, *options).err
        return int(re.search(r"about (\d+) MB", said)[1])

    assert megabytes("--optimizer", "adamw8bit", "--latents", "bf16", "--eager-updates") < 0.4 * megabytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"latents": "bf16", "precision": "f32"}, "--latents needs a ternary"),
        ({"latents": "f16"}, "latents"),
    ],
)
def test_bad_options(options, message, text):
    with pytest.raises(ternkit.TernkitError, match=message):
        ternkit.train(text, 1, **TINY, **options)


def test_a_loaded_model_keeps_its_latents(bitnet_file, text):
    with pytest.raises(ternkit.TernkitError, match="keeps its f32 latents"):
        ternkit.train(text, 1, resume=ternkit.load(bitnet_file, intent="trainable"), latents="bf16")


@pytest.mark.parametrize("optimizer", ["adamw8bit", "hc8"])
def test_a_gpu_may_cut_weights_and_blocks_at_different_rows(optimizer, vulkan, tmp_path):
    np.savez(data := tmp_path / "a.npz", x=np.random.default_rng(0).standard_normal((4, 71)), y=np.arange(4))

    def latents(steps):
        options = {"hidden": [99], "batch": 4, "activations": "f32", "backend": "vulkan", "validation": data}
        model = ternkit.train(data, steps, optimizer=optimizer, latents="bf16", **options)
        return next(iter(model._runtime.source.weights.values())).floats()

    start = latents(0)
    whole = latents(3)
    vulkan({"binding_bytes": 8192})
    assert error(latents(3) - start, whole - start) < 5e-3
