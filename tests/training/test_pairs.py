"""Training an embedding model on pairs of texts."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import checkpoints
import families
import ternkit
from assembled import rewrite
from support import BACKENDS, error
from ternkit._text.input import Input
from ternkit._training.contrastive import PairTrainer
from ternkit._training.data.pairs import read_pairs
from ternkit._training.gradients import gradient_of
from ternkit._training.optimizer import Optimizer
from ternkit._training.options import Options

ANIMALS = {"cat": "meow", "dog": "bark", "cow": "moo", "owl": "hoot", "bee": "buzz", "pig": "oink"}


@pytest.fixture
def pair(tmp_path_factory):
    return families.pair("embedding-0.6b", tmp_path_factory)


def write(path, lines):
    path.write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, lines)))
    return path


@pytest.fixture
def data(tmp_path):
    return write(tmp_path / "pairs.jsonl", [{"query": query, "positive": sound} for query, sound in ANIMALS.items()])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_loss_and_gradients_match_autograd(pooling, backend, pair, tmp_path):
    lines = [
        {"query": "cat", "positive": "meow", "negative": ["bark", "a long silence"]},
        {"query": "a dog", "positive": "bark", "negative": "moo"},
        {"query": "kitten", "positive": "meow"},
    ]
    model = ternkit.load(pair.published, backend, intent="trainable", activations="f32", pooling=pooling)
    options = Options(context=32)
    oracle = pair.open_twin().model.requires_grad_()

    def vectors(*texts):
        states = (oracle(torch.tensor([model.tokenizer.encode(text)]))[0][0] for text in texts)
        return F.normalize(torch.stack([x.mean(0) if pooling == "mean" else x[-1] for x in states]))

    with checkpoints.unrounded():
        scores = vectors("cat", "a dog", "kitten") @ vectors("meow", "bark", "a long silence", "moo").T
    expected = F.cross_entropy(20 * scores, torch.tensor([0, 1, 0]))
    expected.backward()

    batch = read_pairs(Input(write(tmp_path / "a.jsonl", lines)), model, 32).batch([0, 1, 2], [0, 0, 0])
    optimizer = Optimizer(model._runtime.source, options)
    assert PairTrainer(model._runtime, optimizer, options, 4).gradients([batch]) == pytest.approx(expected.item(), 1e-4)
    model._runtime.backend.fetch(optimizer.state.values())
    for name, theirs in [
        ("embedding", oracle.embed_tokens),
        ("blocks.1.attention.q_norm.gain", oracle.layers[1].self_attn.q_norm),
    ]:
        assert error(optimizer.state[gradient_of(name)].data.ravel(), theirs.weight.grad.numpy().ravel()) < 2e-4


@pytest.mark.parametrize("options", [{}, {"eager_updates": True, "recompute": True}])
def test_queries_learn_to_find_their_answers(options, pair, data, tmp_path):
    def found(path):
        model = ternkit.load(path)
        return (np.argmax(model.embed(ANIMALS) @ model.embed(ANIMALS.values()).T, axis=1) == np.arange(6)).sum()

    ternkit.train(data, 40, resume=pair.published, save=tmp_path / "m.nnmodel", batch=6, lr=3e-3, **options)
    assert found(pair.published) < 4 and found(tmp_path / "m.nnmodel") == 6


def test_a_model_that_pools_by_the_mean_trains_so(pair, data, tmp_path):
    path = rewrite(pair.published, tmp_path / "mean.nnmodel", pooling="mean")
    ternkit.train(data, 40, resume=path, save=path, batch=6, lr=3e-3)

    def loss(**options):
        model = ternkit.load(path, **options)
        scores = torch.tensor(model.embed(ANIMALS) @ model.embed(ANIMALS.values()).T)
        return F.cross_entropy(20 * scores, torch.arange(6))

    assert loss() == loss(pooling="mean") < min(0.1, loss(pooling="last") / 3)


def test_a_resumed_run_equals_an_unbroken_one(pair, data, tmp_path):
    options = {"batch": 4, "schedule": "fixed", "warmup": 0}
    ternkit.train(data, 4, resume=pair.published, save=tmp_path / "whole.nnmodel", **options)
    ternkit.train(data, 2, resume=pair.published, save=tmp_path / "half.nnckpt", **options)
    ternkit.train(data, 4, resume=tmp_path / "half.nnckpt", save=tmp_path / "resumed.nnmodel")
    assert (tmp_path / "whole.nnmodel").read_bytes() == (tmp_path / "resumed.nnmodel").read_bytes()


def test_a_cut_text_keeps_its_last_token(pair, tmp_path):
    path = write(tmp_path / "a.jsonl", [{"query": "~" * 50, "positive": "a", "negative": "b"}])
    ((query, _, _),) = read_pairs(Input(path), ternkit.load(pair.published), 8).parts
    assert (len(query), query[0], query[-1]) == (8, 0, 1)


def test_bad_requests(pair, data, tmp_path, refused):
    def reason(path, *options):
        return refused(
            "train", "--resume", pair.published, "--data", path, "--steps", 1, "--save", tmp_path / "m.nnckpt", *options
        )

    assert "line 1: Object missing required field `positive`" in reason(write(tmp_path / "a.jsonl", [{"query": "a"}]))
    assert "needs wrong answers" in reason(data, "--batch", 1)
    (tmp_path / "a.txt").write_text("some plain text")
    assert "must both be pairs" in reason(data, "--validation", tmp_path / "a.txt")
