"""Training delta-net layers, windows, experts and rotated layers. The weights are random."""

import json
import re

import numpy as np
import pytest
import torch

import checkpoints
import hf_models
import ternkit
import ternkit_torch
from assembled import NAMES, write_model
from gradients import our_gradients, text_batch
from support import error
from ternkit._networks.blocks import BlockSpec
from ternkit._plugins.importing import open_source
from ternkit._program import ReferenceBackend, ops
from ternkit._training.data.examples import sequences
from ternkit.plugin import Precision, validated

BACKENDS = ["reference", "cpu"]
IDS = np.random.default_rng(0).integers(331, size=100, dtype=np.int32)


@pytest.fixture(scope="module", params=NAMES)
def path(request, bitnet_file, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("parts") / f"{request.param}.nnmodel", request.param, bitnet_file)


@pytest.fixture
def train(tmp_path):
    """`ternkit.train` on a short text, in small batches. It returns the logged losses."""
    (text := tmp_path / "text.txt").write_text(json.__doc__)
    (held_out := tmp_path / "held.txt").write_text("A few words.")
    log = tmp_path / "log"

    def run(resume, steps, save, **options):
        log.unlink(missing_ok=True)
        sizes = {"context": 24, "batch": 2, "threads": 1, "validation": held_out} | options
        ternkit.train(text, steps, resume=resume, save=tmp_path / save, log=log, **sizes)
        return [row["loss"] for row in map(json.loads, log.read_text().splitlines()) if "loss" in row]

    return run


@pytest.mark.parametrize("backend", BACKENDS)
def test_gradients_match_autograd(path, backend):
    assert_gradients_match_autograd(path, backend)


@pytest.mark.slow
def test_gradients_on_vulkan_match_autograd(path, vulkan):
    assert_gradients_match_autograd(path, "vulkan")


def assert_gradients_match_autograd(path, backend):
    """In a batch whose sequences are longer than a window and a chunk of the delta rule, and shorter than a filter."""
    rows = np.split(IDS, [72, 75])
    module = ternkit_torch.load(path, activations="f32")
    predicted = sum(len(row) - 1 for row in rows)
    batches = (torch.tensor(row[None]).long() for row in rows)
    expected = sum(module(ids, labels=ids, num_items_in_batch=predicted)["loss"] for ids in batches)
    expected.backward()

    model = ternkit.load(path, backend, intent="trainable", activations="f32")
    loss, gradients = our_gradients(model, sequences([(row, np.ones(len(row))) for row in rows]))
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    for name, parameter in module.named_parameters():
        name = name.replace("embedding.weight", "embedding")
        ours = gradients.pop(name)
        wanted = parameter.grad.numpy().reshape(ours.shape)
        weight = model._runtime.source.weights[name]
        if weight.scales:  # ours is by the trit
            wanted = wanted * weight.scales.spread(slice(None), weight.shape[1])
        assert wanted.any() and np.linalg.norm(ours - wanted) < 1e-4 * np.linalg.norm(wanted) + 1e-8, name
    assert not gradients


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_5_text", hf_models.HYBRID),
        ("qwen3_moe", hf_models.EXPERTS | {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 9}),
    ],
    ids=["hybrid", "windowed experts"],
)
def test_gradients_match_transformers(family, options, tmp_path):
    """Its gradients come over as the change that a step makes to its checkpoint, so no tensor needs renaming here."""
    oracle = checkpoints.open_model(hf_models.save(tmp_path / "before", family, **options))
    ids = torch.tensor(IDS).long().reshape(2, 50)
    expected = oracle(ids, labels=ids).loss
    expected.backward()
    rate = 1000  # so that the change is far above the weights' last bit
    torch.optim.SGD(oracle.parameters(), rate).step()
    oracle.save_pretrained(tmp_path / "after")
    before, after = (open_source(tmp_path / name).weights for name in ("before", "after"))

    ternkit.convert(tmp_path / "before", path := tmp_path / "m.nnmodel", precision="f32")
    for backend in BACKENDS:
        model = ternkit.load(path, backend, intent="trainable", activations="f32")
        loss, gradients = our_gradients(model, text_batch(ids))
        assert loss == pytest.approx(expected.item(), rel=1e-5) and list(gradients) == list(before)
        for name, ours in gradients.items():
            assert error(ours, (before[name].floats() - after[name].floats()) / rate) < 1e-4, (backend, name)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_first_pass_is_inference_bit_for_bit(path, backend, train, tmp_path):
    model = ternkit.load(path, backend, intent="trainable")
    runtime = model._runtime
    b = runtime.builder(training=True)
    executable = runtime.backend.compile(b.finish(runtime.network(b)))
    cache = runtime.backend.allocate_cache(runtime.network.cache_shape(2, 60, runtime.cache_precision))
    rows = np.split(IDS, [60])
    logits = executable.run(sequences([(row, np.ones(len(row))) for row in rows]).step, cache)
    packed = ternkit.load(path, backend)
    assert np.array_equal(logits, np.concatenate([packed.logits(row[:-1]) for row in rows]))

    train(path, 0, "a.nnmodel", backend=backend)
    assert (tmp_path / "a.nnmodel").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_loss_falls_and_every_tensor_moves(path, backend, train, tmp_path):
    losses = train(path, 20, "a.nnmodel", backend=backend, lr=0.01, latent_lr=0.2)
    assert np.mean(losses[-4:]) < np.mean(losses[:4]) - 0.5
    after = open_source(tmp_path / "a.nnmodel").weights
    for name, before in open_source(path).weights.items():
        assert after[name].precision is before.precision and not np.array_equal(after[name].data, before.data), name


@pytest.mark.parametrize("backend", BACKENDS)
def test_saving_memory_changes_no_result(path, backend, train, tmp_path):
    def result(**options):
        train(path, 2, "a.nnckpt", backend=backend, clip=0, **options)
        weights = open_source(tmp_path / "a.nnckpt").weights
        return [tensor.data.tobytes() for tensor in weights.values()]

    assert result() == result(recompute=True) == result(recompute=True, eager_updates=True)


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("reference", {"optimizer": "adamw8bit", "latents": "bf16", "eager_updates": True, "recompute": True}),
        ("cpu", {"optimizer": "adamw8bit", "latents": "bf16", "eager_updates": True, "recompute": True}),
        ("cpu", {"optimizer": "hc8", "weight_decay": 0.1}),
        ("cpu", {"optimizer": "muon", "accumulate": 2}),
        ("cpu", {"optimizer": "adamwquant", "freeze": ["blocks.0.*"]}),
        ("cpu", {"optimizer": "adam", "precision_budget": 90, "replan_interval": 1}),
        ("cpu", {"optimizer": "sgd", "activations": "f32"}),
        ("cpu", {"optimizer": "sgd_momentum", "teacher": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else value["optimizer"],
)
def test_a_checkpoint_continues_exactly(path, backend, options, train, tmp_path):
    options = options | {"backend": backend, "schedule": "fixed", "warmup": 0}
    if "teacher" in options:
        options["teacher"] = path
    whole = train(path, 3, "whole.nnckpt", **options)
    parts = train(path, 1, "a.nnckpt", **options) + train(tmp_path / "a.nnckpt", 3, "a.nnckpt", **options)
    assert parts == whole and (tmp_path / "a.nnckpt").read_bytes() == (tmp_path / "whole.nnckpt").read_bytes()


def test_a_float_model_becomes_ternary_but_for_its_small_matrices(bitnet_file, train, tmp_path):
    path = write_model(tmp_path / "f.nnmodel", "hybrid", bitnet_file, Precision.F32)
    train(path, 1, "a.nnmodel", precision="t1_58")
    weights = open_source(tmp_path / "a.nnmodel").weights
    found = {name: str(weights[f"blocks.0.delta.{name}.weight"].precision) for name in ("qkv", "beta", "conv")}
    assert found == {"qkv": "t1_58", "beta": "f32", "conv": "f32"}


def test_a_backend_without_a_gradient_refuses_by_name(path, train, monkeypatch):
    lacking = {"hybrid": ops.DeltaRuleGradient, "windowed": ops.WindowAttentionGradient, "experts": ops.RouteGradient}
    op = lacking[path.stem]
    monkeypatch.setattr(ReferenceBackend, "ops", ReferenceBackend.ops - {op})
    with pytest.raises(ternkit.TernkitError, match=re.escape(f"backend reference lacks the op {op.__name__};")):
        train(path, 1, "a.nnmodel", backend="reference")


def test_a_context_beyond_the_original_trains_with_the_long_factors(bitnet_file, train, tmp_path):
    def loss(context, **scaling):
        rope = {"columns": 4, "scaling": {"type": "divided", **scaling}}
        mixer = {"type": "attention", "heads": 2, "kv_heads": 2, "head_dim": 4, "rope": rope}
        blocks = (validated({"mixer": mixer, "ffn": {"width": 32}}, BlockSpec),)
        path = write_model(tmp_path / "m.nnmodel", "windowed", bitnet_file, blocks=blocks)
        return train(path, 1, "a.nnmodel", context=context)

    both = {"divisors": [1, 2], "long_divisors": [5, 9], "original_context": 16}
    assert loss(16, **both) == loss(16, divisors=[1, 2]) != loss(16, divisors=[5, 9])
    assert loss(17, **both) == loss(17, divisors=[5, 9])
    with pytest.raises(ternkit.TernkitError, match="--context 201 is longer than the model's 200"):
        loss(201, **both)
