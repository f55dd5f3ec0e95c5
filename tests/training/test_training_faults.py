"""What may befall a run of days: signals, lost folders, full disks, and checkpoints that lie."""

import gc
import json
import random
import shutil
import signal
import sys
import tempfile
from dataclasses import replace

import numpy as np
import pytest

import ternkit
from mutations import changed
from ternkit._files.writer import write_file
from ternkit._plugins.importing import read_file
from ternkit._training import loop, saving

FIXED = {"hidden": [8], "schedule": "fixed", "warmup": 0, "batch": 4}


@pytest.fixture
def data(tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    (path := tmp_path / "a.csv").write_text("".join(f"{i % 7},{i % 5},{i % 2}\n" for i in range(20)))
    return path


@pytest.fixture
def save(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "a.nnckpt"


@pytest.fixture
def before_step(monkeypatch):
    """A dict from a step's number to what happens just before it."""
    events = {}
    step = loop._step

    def disturbed(run, steps):
        events.pop(run.progress.step + 1, lambda: None)()
        return step(run, steps)

    monkeypatch.setattr(loop, "_step", disturbed)
    return events


def step_of(path):
    return read_file(path).source.origin["step"]


@pytest.fixture
def delivered():
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    found = []
    handlers = [signal.signal(number, lambda number, frame: found.append(number)) for number in numbers]
    yield found
    for number, handler in zip(numbers, handlers, strict=True):
        signal.signal(number, handler)


@pytest.mark.parametrize("names", [["SIGHUP", "SIGHUP"], ["SIGTERM", "SIGTERM", "SIGHUP"], ["SIGINT"]])
def test_signals_wait_for_the_save(names, data, save, delivered, monkeypatch):
    write = saving.write_checkpoint
    numbers = [signal.Signals[name] for name in names]

    def interrupted(*arguments):
        for number in numbers if not save.exists() else ():
            signal.raise_signal(number)
        assert not delivered
        write(*arguments)

    monkeypatch.setattr(saving, "write_checkpoint", interrupted)
    ternkit.train(data, 9, save=save, save_interval=3, **FIXED)
    assert step_of(save) == 3 and delivered == numbers[:1]


def test_a_second_ctrl_c_acts_at_once(data, save, before_step):
    before_step[5] = lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)]
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with pytest.raises(KeyboardInterrupt):
        ternkit.train(data, 9, save=save, save_interval=3, **FIXED)
    signal.signal(signal.SIGINT, handler)
    assert step_of(save) == 3


def test_a_run_outlasts_a_lost_folder_and_a_full_log(data, save, before_step, caplog):
    before_step |= {3: lambda: shutil.rmtree(save.parent), 6: save.parent.mkdir}
    ternkit.train(data, 7, save=save, save_interval=2, log="/dev/full", **FIXED)
    assert step_of(save) == 7
    assert caplog.text.count("No space left") == 1 and "step 4 is not saved" in caplog.text


def test_a_last_save_that_fails_goes_elsewhere(data, save, before_step, tmp_path):
    ternkit.train(data, 4, save=(whole := tmp_path / "whole.nnmodel"), **FIXED)
    before_step[3] = lambda: shutil.rmtree(save.parent)
    with pytest.raises(ternkit.TernkitError, match="does not exist; the run is in") as caught:
        ternkit.train(data, 4, save=save.with_suffix(".nnmodel"), **FIXED)
    (rescued,) = tmp_path.glob("temporary/*/a.nnckpt")
    assert str(rescued) in str(caught.value)
    ternkit.train(data, 4, resume=rescued, save=tmp_path / "b.nnmodel")
    assert (tmp_path / "b.nnmodel").read_bytes() == whole.read_bytes()


def test_a_long_run_with_nowhere_to_go_waits(data, save, before_step, monkeypatch, caplog):
    before_step[3] = lambda: [shutil.rmtree(folder) for folder in (save.parent, tempfile.tempdir)]
    monkeypatch.setattr(saving, "_PATIENCE", 1e9)
    monkeypatch.setattr(saving, "_pause", lambda hurried: save.parent.mkdir())
    ternkit.train(data, 4, save=save, **FIXED)
    assert step_of(save) == 4 and "mend that within" in caplog.text


def test_the_steps_before_a_nan_are_kept_apart(data, save, before_step, monkeypatch):
    before_step[6] = lambda: monkeypatch.setattr("ternkit._training.trainer.Trainer.gradients", lambda *_: np.nan)
    with pytest.raises(ternkit.TernkitError, match="NaN or infinite at step 6"):
        ternkit.train(data, 9, save=save, save_interval=3, **FIXED)
    assert {path.name: step_of(path) for path in save.parent.iterdir()} == {"a.nnckpt": 3, "a-step5.nnckpt": 5}


def test_no_output_replaces_an_input(data, save, tmp_path, run, refused):
    ternkit.train(data, 1, save=save, **FIXED)
    (link := tmp_path / "link.nnckpt").symlink_to(save)
    train = ["train", "--data", data, "--steps", 1]
    for target in (save, link, save.with_suffix(".nnmodel")):
        assert "its --teacher" in refused(*train, "--teacher", save, "--save", target)
    assert "its --data" in refused(*train, "--data", save, "--save", save)
    assert "other files" in refused(*train, "--save", save, "--log", data)
    assert "part of the data" in refused(*train, "--data", tmp_path, "--save", save, "--log", tmp_path / "log.txt")
    assert "will replace" in run(*train, "--save", save).err
    assert "will replace" not in run(*train, "--save", save, "--resume", link).err


def test_memory_does_not_grow_with_steps(tmp_path, before_step):
    """Conversations give batches of ever new lengths."""
    turns = ([{"role": "user", "content": "a " * i}, {"role": "assistant", "content": "b"}] for i in range(25))
    (path := tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"messages": messages}) for messages in turns))
    counts = []

    def count():
        gc.collect()
        counts.append(sys.getallocatedblocks())

    before_step |= {100: count, 500: count}
    ternkit.train(path, 500, layers=1, width=16, heads=1, context=64, batch=3, threads=1)
    assert counts[1] - counts[0] < 400


def rewritten(path, run=None, moments=None):
    """With valid checksums."""
    file = read_file(path)
    state = {"ternkit_run": json.dumps(run) if run is not None else file.state.blob("ternkit_run")}
    write_file(target := path.with_stem("lying"), file.source, state, moments or file.moments)
    return target


@pytest.mark.parametrize(
    ("optimizer", "index", "value"),
    [("adamw", 0, np.nan), ("adamw", 1, -1), ("adamwquant", 3, -1), ("adamw8bit", 0, np.nan), ("hc8", 0, np.nan)],
)
def test_impossible_moments_are_refused(optimizer, index, value, data, save):
    ternkit.train(data, 2, save=save, optimizer=optimizer, **FIXED)
    ternkit.train(data, 3, resume=rewritten(save))
    moments = read_file(save).moments
    moments[index] = replace(moments[index], data=np.full_like(moments[index].data, value))
    with pytest.raises(ternkit.TernkitError, match="impossible values"):
        ternkit.train(data, 3, resume=rewritten(save, moments=moments))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [80, pytest.param(3000, marks=pytest.mark.exhaustive)])
def test_a_lying_training_state_is_refused_or_runs(count, data, save):
    ternkit.train(data, 2, save=save, precision_budget=16, replan_interval=1, **FIXED)
    state = json.loads(read_file(save).state.blob("ternkit_run"))
    rng = random.Random(0)
    refusals = 0
    for _ in range(count):
        lie = changed(state, rng)
        if isinstance(options := isinstance(lie, dict) and lie.get("options"), dict) and 1 << 16 in options.values():
            continue  # valid, but slow
        try:
            ternkit.train(data, 3, resume=rewritten(save, lie), threads=1)
        except ternkit.TernkitError:
            refusals += 1
    assert count / 4 < refusals < count * 0.95
