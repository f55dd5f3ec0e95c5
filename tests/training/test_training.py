"""Training as users run it."""

import json
import re
import signal
import subprocess
import time

import numpy as np
import pytest
import torch
import transformers
from sklearn.datasets import load_digits

import checkpoints
import ternkit
from support import BACKENDS, COMMAND, error, outside_file
from ternkit._plugins.importing import open_source

SMALL = ["--layers", 2, "--width", 48, "--heads", 2, "--vocabulary", 300, "--context", 32, "--batch", 4]


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(json.__doc__ + re.__doc__)
    return path


def read_log(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def packed_weights(path):
    return {name: tensor.data.tobytes() for name, tensor in open_source(path).weights.items()}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("family", "storage", "group", "precision"),
    [
        ("bitnet", "multiplying", None, None),
        ("llama", "dividing", None, None),
        ("llama", "baked", 1000, None),
        ("llama", "baked", 32, None),
        ("llama", "float", None, "i4"),
        ("llama", "float", None, "i8"),
        ("llama", "float", None, "f16"),
    ],
)
def test_zero_steps_change_nothing(family, storage, group, precision, backend, text, tmp_path, run):
    """Scales per tensor, per row and per group, and weights that are not ternary."""
    checkpoints.save(tmp_path, family, storage, dtype=torch.bfloat16, group=group)
    checkpoints.add_tokenizer(tmp_path)
    ternkit.convert(tmp_path, path := tmp_path / "a.nnmodel", precision=precision)
    trainable = ternkit.load(path, backend, intent="trainable")
    assert np.array_equal(trainable.logits(checkpoints.IDS), ternkit.load(path, backend).logits(checkpoints.IDS))
    trainable.save(tmp_path / "b.nnmodel")
    run("train", "--resume", path, "--data", text, "--steps", 0, "--save", tmp_path / "c.nnckpt", "--backend", backend)
    run("pack", tmp_path / "c.nnckpt", tmp_path / "c.nnmodel")
    assert path.read_bytes() == (tmp_path / "b.nnmodel").read_bytes() == (tmp_path / "c.nnmodel").read_bytes()


@pytest.mark.slow
def test_the_built_in_model_learns_a_new_text(tmp_path, run):
    lines = outside_file("data/wikitext2-valid.txt").read_text().splitlines(keepends=True)
    data, held_out, path, log = (tmp_path / name for name in ("a.txt", "b.txt", "a.nnmodel", "log"))
    data.write_text("".join(lines[: -len(lines) // 10]))
    held_out.write_text("".join(lines[-len(lines) // 10 :]))
    (few := tmp_path / "c.txt").write_text("A few words.")
    sizes = ["--steps", 200, "--batch", 1]
    run("train", "--resume", "default", "--data", data, "--validation", few, *sizes, "--save", path, "--log", log)
    before, after = (
        json.loads(run("perplexity", model, held_out, "--context", 256, "--chunks", 32, "--json").out)["perplexity"]
        for model in ("default", path)
    )
    assert after < 0.8 * before
    old, new = (open_source(model).weights["blocks.0.ffn.up.weight"] for model in ("default", path))
    assert new.precision == "t1_58" and (old.codes() != new.codes()).mean() > 0.01
    assert max(row.get("flip_rate", 0) for row in read_log(log)) > 0


def test_a_trained_model_computes_as_its_packed_file(bitnet_file, text, tmp_path):
    model = ternkit.load(bitnet_file, intent="trainable")
    before = model.logits(checkpoints.IDS)
    assert ternkit.train(text, 30, resume=model, save=tmp_path / "a.nnmodel", context=32, latent_lr=0.2) is model
    assert error(model.logits(checkpoints.IDS), before) > 0.1
    assert np.array_equal(model.logits(checkpoints.IDS), ternkit.load(tmp_path / "a.nnmodel").logits(checkpoints.IDS))


def test_a_folder_from_transformers_trainer_packs(tmp_path):
    checkpoints.save(tmp_path, "bitnet", "latent")
    model = checkpoints.open_model(tmp_path)
    ids = torch.tensor(checkpoints.IDS)
    settings = transformers.TrainingArguments(tmp_path, max_steps=3, learning_rate=0.01, use_cpu=True)
    transformers.Trainer(model, settings, train_dataset=[{"input_ids": ids, "labels": ids}]).train()
    ternkit.convert(tmp_path / "checkpoint-3", tmp_path / "a.nnmodel")
    with torch.no_grad(), checkpoints.unrounded():
        expected = model(ids[None]).logits[0].numpy()
    assert error(checkpoints.logits(tmp_path, rounding=False), expected) > 0.1
    assert error(ternkit.load(tmp_path / "a.nnmodel", activations="f32").logits(ids), expected) < 1e-4


def test_a_latent_checkpoint_keeps_its_latents(tmp_path):
    checkpoints.save(tmp_path, "bitnet", "latent")
    weights = ternkit.load(tmp_path, intent="trainable")._runtime.source.weights
    expected = checkpoints.open_model(tmp_path).model.layers[0].mlp.up_proj.weight.detach().numpy()
    assert error(weights["blocks.0.ffn.up.weight"].data, expected) < 1e-7


@pytest.mark.parametrize(
    ("stop", "options"),
    [
        (signal.SIGKILL, ["--save-interval", 7]),
        (signal.SIGINT, ["--optimizer", "adamwquant", "--accumulate", 2]),
        (signal.SIGTERM, ["--optimizer", "muon", "--t1_58", "--precision-optimizer", "f16"]),
    ],
)
@pytest.mark.slow
def test_a_stopped_run_ends_as_an_unbroken_one(stop, options, text, tmp_path, run):
    common = ["train", "--data", text, "--steps", 600, "--save"]
    log = tmp_path / "log"
    run(*common, tmp_path / "whole.nnckpt", *SMALL, *options)
    arguments = [*common, tmp_path / "a.nnckpt", *SMALL, *options, "--log", log, "--threads", 1]
    with subprocess.Popen([*COMMAND, *map(str, arguments)], stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") > 20):
            time.sleep(0.002)
        process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1] and process.returncode
    assert 0 < open_source(tmp_path / "a.nnckpt").origin["step"] < 600
    run(*common, tmp_path / "a.nnckpt", "--resume", tmp_path / "a.nnckpt")
    assert (tmp_path / "a.nnckpt").read_bytes() == (tmp_path / "whole.nnckpt").read_bytes()


@pytest.fixture
def checkpoint(text, tmp_path, run):
    run("train", "--data", text, "--steps", 5, "--save", path := tmp_path / "a.nnckpt", *SMALL)
    return path


def test_a_full_disk_keeps_the_checkpoint(checkpoint, text, tmp_path):
    before = checkpoint.read_bytes()
    files = set(tmp_path.iterdir())
    arguments = ["train", "--data", text, "--steps", "9", "--resume", checkpoint, "--save", checkpoint]
    done = subprocess.run(["prlimit", "--fsize=50000", *COMMAND, *arguments], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.splitlines()[-1] == f"Error: {checkpoint}: File too large"
    assert checkpoint.read_bytes() == before and set(tmp_path.iterdir()) == files


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_keeps_the_checkpoint(backend, checkpoint, text, run):
    before = checkpoint.read_bytes()
    arguments = ["--steps", 50, "--resume", checkpoint, "--save", checkpoint, "--lr", 1e30, "--backend", backend]
    assert "NaN or infinite" in run("train", "--data", text, *arguments, status=1).err.splitlines()[-1]
    assert checkpoint.read_bytes() == before


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow
def test_saving_memory_changes_no_result(backend, bitnet_file, text, tmp_path):
    (held_out := tmp_path / "held.txt").write_text("A few words.")

    def result(**options):
        settings = {"context": 16, "batch": 4, "clip": 0, "latent_lr": 0.3, "validation": held_out} | options
        model = ternkit.train(text, 4, resume=bitnet_file, backend=backend, activations="f32", **settings)
        return np.concatenate([tensor.data.ravel() for tensor in model._runtime.source.weights.values()])

    expected = result()
    assert np.array_equal(result(recompute=True), expected)
    assert np.array_equal(result(eager_updates=True, recompute=True), expected)
    assert error(result(batch=2, accumulate=2), expected) < 1e-4 < error(result(batch=2), expected)


def test_frozen_tensors_stay(bitnet_file, text, tmp_path):
    path = tmp_path / "a.nnmodel"
    frozen = ["embedding", "blocks.1.*"]
    ternkit.train(text, 20, resume=bitnet_file, save=path, freeze=frozen, context=32, latent_lr=0.3)
    before = packed_weights(bitnet_file)
    after = packed_weights(path)
    assert all((before[name] == after[name]) == name.startswith(("embedding", "blocks.1.")) for name in before)


def test_digits(tmp_path, run):
    digits = load_digits()
    table = np.random.default_rng(0).permutation(np.column_stack([digits.data, digits.target]))
    np.savetxt(tmp_path / "train.csv", table[360:], "%d", ",")
    np.savez(tmp_path / "test.npz", x=table[:360, :-1], y=table[:360, -1])
    run("train", "--data", tmp_path / "train.csv", "--steps", 500, "--save", path := tmp_path / "a.nnmodel")
    assert open_source(path).origin["form"] == "plain" and open_source(path).profile.param == "t1_58"
    result = json.loads(run("predict", path, tmp_path / "test.npz", "--json").out)
    assert result["accuracy"] == np.mean(result["classes"] == table[:360, -1]) >= 0.95


def test_a_student_learns_from_its_teacher_alone(tmp_path):
    x, y = load_digits(return_X_y=True)
    np.savez(tmp_path / "true.npz", x=x, y=y)
    np.savez(tmp_path / "wrong.npz", x=x, y=(y + 1) % 10)
    ternkit.train(tmp_path / "true.npz", 200, save=tmp_path / "a.nnmodel", precision="f32")
    student = ternkit.train(tmp_path / "wrong.npz", 200, teacher=tmp_path / "a.nnmodel", teacher_weight=1)
    assert (student.predict(x).argmax(axis=1) == y).mean() > 0.9


def test_a_language_model_nears_its_teacher(bitnet_file, text):
    options = {"layers": 1, "width": 48, "context": 32, "teacher": bitnet_file, "teacher_weight": 1}
    teacher = ternkit.load(bitnet_file)
    ids = teacher.tokenizer.encode(text.read_text())[1:33]
    wanted = torch.tensor(teacher.logits(ids)).softmax(1)
    before, after = (
        torch.nn.functional.cross_entropy(torch.tensor(ternkit.train(text, steps, **options).logits(ids)), wanted)
        for steps in (0, 150)
    )
    assert after < before - 0.1


def test_a_new_model_learns_to_chat_and_to_stop(tmp_path, run):
    pairs = {"ping": "pong", "hello there": "good morning"}
    lines = [
        json.dumps({"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]})
        for q, a in pairs.items()
    ]
    (data := tmp_path / "a.jsonl").write_text("\n".join(lines))
    run("train", "--data", data, "--steps", 150, "--save", tmp_path / "a.nnmodel", *SMALL)
    for question, answer in pairs.items():
        assert run("chat", tmp_path / "a.nnmodel", "--temperature", 0, stdin=question.encode()).out == f"{answer}\n"


def test_a_template_is_stored_with_the_model(checkpoint, text, tmp_path, run, refused):
    arguments = ["train", "--data", text, "--resume", checkpoint, "--steps", 6, "--save", tmp_path / "a.nnmodel"]
    (template := tmp_path / "a.jinja").write_text("{{ messages")
    assert "a.jinja" in refused(*arguments, "--template", template)
    template.write_text("{{ messages[-1].content }}")
    run(*arguments, "--template", template)
    assert open_source(tmp_path / "a.nnmodel").text.chat_template == template.read_text()
