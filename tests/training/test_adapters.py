"""Training an adapter, outside the rounding and inside it."""

import inspect
import json
import logging

import msgspec
import numpy as np
import pytest

import ternkit
from gradients import our_gradients
from support import error, unpack
from ternkit._conformance.models import MODELS, random_source
from ternkit._conformance.training import _batch
from ternkit._model import Model
from ternkit._networks.adapted import adaptable_weights
from ternkit._plugins.backends import open_backend
from ternkit._plugins.importing import open_source, read_file
from ternkit._program.reference.forward import hadamard
from ternkit._runtime.runtime import Runtime
from ternkit._tensors import Precision
from ternkit._training import loop
from ternkit._training.data.examples import sequences
from ternkit._training.lora import LoraOptions, with_trainable_adapter
from ternkit._weights import Conversion, Source, trainable
from ternkit._weights.adapters import adapter_of, merged, summed

IDS = np.arange(3, 23)
SMALL = {"batch": 2, "context": 24, "threads": 1}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("adapters") / "text.txt").write_text(json.__doc__)
    return path


@pytest.fixture(scope="module")
def base(text):
    path = text.with_name("base.nnmodel")
    ternkit.train(text, 20, save=path, layers=1, width=48, vocabulary=300, **SMALL)
    return path


def adapted(name, merge=False, size=0.02):
    """A small model with a random adapter, whose B has about this `size`."""
    source = with_trainable_adapter(Conversion(random_source(name)), LoraOptions(3, 5.0, merge=merge), 0)
    random = np.random.default_rng(0)
    for key, tensor in source.weights.items():
        if key.endswith(".lora_b"):
            tensor.data[:] = size * random.standard_normal(tensor.shape)
    return source


def model_of(source, backend="cpu", activations="f32"):
    return Model(Runtime(source, open_backend(backend, 1), activations))


@pytest.mark.parametrize("name", MODELS)
def test_a_new_adapter_changes_no_bit(name):
    def outputs(source):
        model = model_of(source, activations=None)
        network = model._runtime.network
        return model.logits(IDS) if network.takes_tokens else model.predict(np.ones((2, network.features)))

    expected = outputs(random_source(name))
    assert np.array_equal(outputs(adapted(name, size=0)), expected)
    assert np.array_equal(outputs(Conversion(merged(adapted(name, merge=True, size=0))).in_memory()), expected)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("name", ["llama-i4", "gpt-learned", "hybrid", "experts", "mlp"])
def test_gradients_follow_from_those_of_the_whole_weights(name, merge, backend):
    """If W + f B A has the gradient G, then B has f G A^T, and A has f B^T G."""
    source = adapted(name, merge)
    batch = _batch(source.spec.network())
    loss, ours = our_gradients(model_of(source, backend), batch)
    plain = Conversion((merged if merge else summed)(source), {"param": Precision.F32}).in_memory()
    expected_loss, whole = our_gradients(model_of(trainable(Conversion(plain)), backend), batch)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    owners = adaptable_weights(plain.spec)
    for key, factors in adapter_of(source).items():
        layer, _ = owners[key]
        gradient = whole[key]
        if layer.rotation and not merge:  # A reads the unrotated input
            signs, block = layer.rotation
            gradient = hadamard(gradient, block) * signs
        a, b, gradient = (x.reshape(layer.experts, -1, x.shape[1]) for x in (factors.a, factors.b, gradient * 5 / 3))
        for part, wanted in (("a", b.mT @ gradient), ("b", gradient @ a.mT)):
            assert error(ours.pop(key.replace("weight", f"lora_{part}")), np.concatenate(wanted)) < 1e-3, key
    assert not ours


def test_rounding_gives_the_update_on_average():
    source = adapted("llama-i8", merge=True, size=1e-3)
    name = "blocks.0.ffn.up.weight"
    factors = adapter_of(source)[name]
    wanted = 5 / 3 * factors.b @ factors.a
    step = source.weights[name].scales.spread(slice(None), 72)
    moved = merged(source).weights[name].floats() - source.weights[name].floats()
    assert np.median(np.abs(wanted / step)) < 0.2  # plain rounding would lose it
    assert np.vdot(moved, wanted) / np.vdot(wanted, wanted) == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("merge", [False, True])
def test_a_run_resumes_exactly_and_saves_what_it_trained(merge, backend, base, text, tmp_path):
    options = {"schedule": "fixed", "warmup": 0, "backend": backend, "validation": text, **SMALL}
    new = {"resume": base, "lora": 4, "merge": merge, **options}
    whole, half, again = (tmp_path / name for name in ("whole.nnmodel", "half.nnckpt", "again.nnmodel"))
    model = ternkit.train(text, 30, save=whole, log=tmp_path / "log", **new)  # the first flips are mostly noise
    ternkit.train(text, 3, save=half, **new)
    ternkit.train(text, 30, resume=half, save=again, **options)
    assert again.read_bytes() == whole.read_bytes()
    assert np.array_equal(ternkit.load(whole, backend).logits(IDS), model.logits(IDS))
    rows = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert rows[-1]["validation_loss"] < rows[0]["validation_loss"] and bool(rows[-1]["flip_rate"]) == merge

    before = open_source(base).weights
    assert not any(tensor.is_latent for tensor in read_file(half).source.weights.values())
    after = open_source(whole).weights
    changed = [name for name in before if not np.array_equal(before[name].data, after[name].data)]
    assert len(changed) == 7 * merge and (whole.stat().st_size == base.stat().st_size) == merge
    assert (open_source(half).spec == open_source(base).spec) == merge


@pytest.mark.parametrize("optimizer", ["adamw8bit", "muon"])
def test_eager_updates_and_recomputing_change_no_result(optimizer, base, text):
    def logits(**options):
        settings = {"resume": base, "lora": 4, "merge": True, "clip": 0, "optimizer": optimizer, **SMALL}
        return ternkit.train(text, 3, **settings | options).logits(IDS)

    expected = logits()
    assert np.array_equal(logits(eager_updates=True, recompute=True), expected)
    assert not np.array_equal(logits(optimizer="adamw"), expected)


def test_the_commands(base, text, tmp_path, run, refused):
    tuned = tmp_path / "tuned.nnmodel"
    train = ["train", "--data", text, "--steps", 2, "--batch", 2, "--save", tuned]
    done = run(*train, "--resume", base, "--lora", 2, "--lora-alpha", 8, "--lora-targets", "q,ffn.d*")
    assert "held out, and from" in done.err and "on the base's own text" in done.err
    assert list(adapter_of(open_source(tuned))) == ["blocks.0.attention.q.weight", "blocks.0.ffn.down.weight"]
    assert "rank 2 and alpha 8 on 2 weights" in run("inspect", tuned).out
    assert run("generate", tuned, "-p", "JSON", "-n", 5, "--seed", 0).out
    assert "Training 544 parameters" in run(*train, "--resume", tuned).err

    assert "another --lora, --merge" in refused(*train, "--resume", tuned, "--lora", 3, "--merge")
    assert "--resume" in refused(*train, "--lora", 3)
    assert "need --lora" in refused(*train, "--resume", base, "--merge")
    assert "lora" in refused(*train, "--resume", base, "--lora", 0)
    assert "'x'; there are attention.q" in refused(*train, "--resume", base, "--lora", 2, "--lora-targets", "x")


def test_an_adapter_on_the_head_turns_off_its_shortlist(tmp_path):
    path, _ = unpack("v1-bitnet-shortlist.nnmodel", tmp_path)
    source = open_source(path)
    assert "head.coarse" in with_trainable_adapter(Conversion(source), LoraOptions(2), 0).weights
    spec = msgspec.structs.replace(source.spec, head="table")
    weights = {**source.weights, "head.weight": source.weights["embedding"]}
    untied = Conversion(Source(spec, weights, source.profile, converted=True))
    assert "head.coarse" in untied.after().weights
    assert "head.coarse" not in with_trainable_adapter(untied, LoraOptions(2, lora_targets=("head",)), 0).weights


def test_a_large_head_is_read_in_slabs_with_the_same_result(tmp_path, monkeypatch):
    path, _ = unpack("v1-bitnet-shortlist.nnmodel", tmp_path)
    source = with_trainable_adapter(Conversion(open_source(path)), LoraOptions(2), 0)
    batch = sequences([(IDS[:9].astype(np.int32), np.ones(9))])
    loss, whole = our_gradients(model_of(source, activations=None), batch)
    monkeypatch.setattr("ternkit_cpu._lowering.STREAM_FROM", 1 << 20)
    monkeypatch.setattr("ternkit_cpu._lowering.SLAB_BYTES", 300_000)
    assert source.weights["embedding"].nbytes >= 1 << 20
    again, in_slabs = our_gradients(model_of(source, activations=None), batch)
    assert again == loss and all(np.array_equal(whole[name], in_slabs[name]) for name in whole)


def test_a_run_that_is_short_of_memory_saves_some_and_says_so(base, text, monkeypatch, caplog):
    def train():
        return ternkit.train(text, 2, resume=base, clip=0, **SMALL).logits(IDS)

    expected = train()
    needs = iter([False, False, True])
    monkeypatch.setattr("ternkit._training.setup.fits_easily", lambda needed: next(needs))
    with caplog.at_level(logging.INFO, "ternkit"):
        assert np.array_equal(train(), expected)
    assert "uses --recompute and --eager-updates" in caplog.text


def test_a_checkpoint_notices_another_teacher(base, text, tmp_path):
    other, checkpoint = tmp_path / "other.nnmodel", tmp_path / "run.nnckpt"
    ternkit.train(text, 1, resume=base, save=other, **SMALL)
    ternkit.train(text, 1, resume=base, teacher=base, save=checkpoint, **SMALL)
    ternkit.train(text, 2, resume=checkpoint, teacher=base)
    with pytest.raises(ternkit.TernkitError, match="another --teacher"):
        ternkit.train(text, 2, resume=checkpoint, teacher=other)


def test_train_names_every_option():
    assert set(inspect.signature(ternkit.train).parameters) >= loop.OPTION_NAMES
