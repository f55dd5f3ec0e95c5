"""Gradients and optimisers against PyTorch."""

import re
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import checkpoints
import ternkit
from gradients import our_gradients, text_batch
from neuralnet import NETWORKS, Mlp
from support import BACKENDS, error
from ternkit._program.program import Step
from ternkit._training import trainer
from ternkit._training.options import Options


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Logits come 96 rows at a time, as those of a large vocabulary do."""
    monkeypatch.setattr(trainer, "_CHUNK_LOGITS", 0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", NETWORKS)
def test_neuralnet_models(name, backend, tmp_path):
    network = NETWORKS[name]()
    torch.manual_seed(0)
    if isinstance(network, Mlp):
        x = torch.randn(110, 13)
        labels = torch.randint(7, [110])
        batch = trainer.Batch(Step.of_rows(x.numpy()), labels.numpy()[:, None], np.ones((110, 1)))
    else:
        ids = torch.randint(37, [5, 24])
        x = ids[:, :-1]
        labels = ids[:, 1:].flatten()
        batch = text_batch(ids)
    expected = F.cross_entropy(network(x).flatten(end_dim=-2), labels)
    expected.backward()
    (path := tmp_path / "a.nnckpt").write_bytes(network.file())

    loss, gradients = our_gradients(ternkit.load(path, backend, intent="trainable", activations="f32"), batch)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    theirs = [network.parameters[name].grad for name in network.names() if not name.startswith("state.")]
    for (parameter, ours), wanted in zip(gradients.items(), theirs, strict=True):
        # A bias on the keys may have no gradient at all.
        assert np.linalg.norm(ours.ravel() - wanted.numpy().ravel()) < 1e-4 * wanted.norm() + 1e-7, parameter


RENAMES = {
    r"^model\.|_proj": "",
    "embed_tokens.weight": "embedding",
    "lm_head": "head",
    "layers": "blocks",
    "self_attn": "attention",
    "mlp": "ffn",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "(attn|ffn)_sub_norm": "sub_norm",
    "rms_norm": "norm",
    "norm.weight": "norm.gain",
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("family", "storage", "options", "activations", "tolerance"),
    [
        ("bitnet", "latent", {"tie_word_embeddings": True}, "f32", 1e-4),
        ("bitnet", "latent", {}, None, 0.15),  # int8 rounding amplifies the last bit of a sum, twice
        ("llama", "latent", {"quantization": {"use_rms_norm": True}}, "f32", 1e-4),
        ("llama", "baked", {"group": 32, "attention_bias": True}, "f32", 1e-4),
    ],
)
def test_transformers_models(family, storage, options, activations, tolerance, backend, tmp_path):
    checkpoints.save(tmp_path, family, storage, **options)
    oracle = checkpoints.open_model(tmp_path).requires_grad_()
    ids = torch.randint(331, [3, 41])
    with checkpoints.unrounded() if activations else nullcontext():
        expected = oracle(ids, labels=ids).loss
    expected.backward()

    model = ternkit.load(tmp_path, backend, intent="trainable", activations=activations)
    loss, gradients = our_gradients(model, text_batch(ids))
    assert loss == pytest.approx(expected.item(), rel=tolerance / 10)
    for name, parameter in oracle.named_parameters():
        for pattern, replacement in RENAMES.items():
            name = re.sub(pattern, replacement, name)
        wanted = parameter.grad.numpy().reshape(len(parameter), -1)
        weight = model._runtime.source.weights[name]
        if weight.scales:  # ours is by the trit, and transformers' by trit times scale
            wanted = wanted * weight.scales.spread(slice(None), weight.shape[1])
        assert error(gradients.pop(name), wanted) < tolerance, name
    assert not gradients


def muon(groups):
    linear = [group for group in groups if group["params"][0].ndim == 2]
    others = [group for group in groups if group["params"][0].ndim == 1]
    return [torch.optim.Muon(linear, adjust_lr_fn="match_rms_adamw"), torch.optim.AdamW(others)]


OPTIMIZERS = {
    "sgd": (lambda groups: [torch.optim.SGD(groups)], 1e-4),
    "sgd_momentum": (lambda groups: [torch.optim.SGD(groups, momentum=0.9)], 1e-4),
    "adam": (lambda groups: [torch.optim.Adam(groups)], 1e-3),
    "adamw": (lambda groups: [torch.optim.AdamW(groups)], 1e-3),
    "adamwquant": (lambda groups: [torch.optim.AdamW(groups)], 1e-2),  # our moments are f16
    "muon": (muon, 5e-2),  # PyTorch orthogonalises in bf16
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("kind", "name"), [*((kind, "mlp-rmsnorm") for kind in OPTIMIZERS), ("adamw", "mlp-layernorm")]
)
def test_twenty_steps(kind, name, backend, tmp_path):
    """With clipping, decay, a warm-up and, in the last case, trits that flip."""
    torch.manual_seed(0)
    network = NETWORKS[name]()
    x = torch.randn(40, 13)
    y = torch.randint(7, [40])
    network(x)
    (path := tmp_path / "a.nnckpt").write_bytes(network.file())
    np.savez(data := tmp_path / "a.npz", x=x, y=y)
    options = {"lr": 0.01, "weight_decay": 0.1, "clip": 0.5, "schedule": "fixed", "warmup": 4, "batch": 40}
    model = ternkit.train(
        data, 20, resume=path, validation=data, optimizer=kind, backend=backend, activations="f32", **options
    )

    def group(weight):
        latent = weight.ndim == 2 and network.spec.get("weight_quant")
        rate = Options().latent_lr * weight.abs().mean().item() if latent else 0.01
        return {"params": [weight], "lr": rate, "weight_decay": 0.1 * (weight.ndim == 2)}

    weights = [network.parameters[name] for name in network.names()]
    starts = [weight.detach().clone() for weight in weights]
    make, tolerance = OPTIMIZERS[kind]
    optimizers = make([group(weight) for weight in weights])
    schedules = [torch.optim.lr_scheduler.LinearLR(optimizer, 1 / 4, total_iters=3) for optimizer in optimizers]
    for _ in range(20):
        F.cross_entropy(network(x), y).backward()
        torch.nn.utils.clip_grad_norm_(weights, 0.5)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    for ours, theirs, start in zip(model._runtime.source.weights.values(), weights, starts, strict=True):
        assert error(ours.data.ravel() - start.numpy().ravel(), (theirs - start).detach().numpy().ravel()) < tolerance
