"""A calibrated conversion that is stopped, and started again."""

import signal
import subprocess
import sys

import pytest

import ternkit
from calibrating import WHOLE_BLOCKS, write_llama
from ternkit._convert.calibration import budget, distil, layers, own_text, sample, saved, sensitivity

OPTIONS = {"budget": "120kB", "calibrate_tokens": 512, "distil_tokens": 1024, "threads": 1}
KILLED = f"""
import os, signal, sys, ternkit
from ternkit._convert.calibration import saved
keep = saved.Saved.keep_tensor
def keep_or_die(self, name, tensor):
    if name == "blocks.1.attention.o.weight":
        os.kill(os.getpid(), signal.SIGKILL)
    keep(self, name, tensor)
saved.Saved.keep_tensor = keep_or_die
ternkit.convert(*sys.argv[1:], **{OPTIONS})
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"), **WHOLE_BLOCKS)


@pytest.fixture(scope="module")
def whole(folder, tmp_path_factory):
    """The bytes of a run that nothing stops. Its plan has ternary layers, and distilling has changed them."""
    path = tmp_path_factory.mktemp("whole") / "m.nnmodel"
    rounded = ternkit.convert(folder, path, **OPTIONS | {"distil_tokens": None})
    distilled = ternkit.convert(folder, path, **OPTIONS)
    assert "t1_58" in distilled.plan.values() and distilled.kl_divergence < rounded.kl_divergence
    return path.read_bytes()


def interrupt(folder, path, name, count, **changes):
    """Converts until `name` has been saved `count` times, with a snapshot at every chance."""

    def save(self, key, arrays, real=saved.Saved.__setitem__):
        real(self, key, arrays)
        names.append(key)
        if names.count(name) == count:
            raise KeyboardInterrupt

    names = []
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(saved.Saved, "__setitem__", save)
        for stage in (budget, layers, distil):
            patch.setattr(stage, "_SNAPSHOT_SECONDS", 0)
        ternkit.convert(folder, path, **OPTIONS | changes)
    assert not path.exists()


def calls(monkeypatch, owner, name):
    made = []
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: made.append(args) or real(*args))
    return made


def test_a_killed_conversion_resumes_to_the_same_bytes(folder, whole, tmp_path, monkeypatch):
    path = tmp_path / "m.nnmodel"
    assert subprocess.run([sys.executable, "-c", KILLED, folder, path], check=False).returncode == -signal.SIGKILL
    fitted = calls(monkeypatch, layers, "_fitted")
    held_out = calls(monkeypatch, own_text.Author, "held_out")
    ternkit.convert(folder, path, **OPTIONS)
    assert path.read_bytes() == whole and list(tmp_path.iterdir()) == [path]
    assert 1 <= len(fitted) <= 4 and not held_out


@pytest.mark.parametrize(("name", "count", "steps"), [("activations", 2, 8), ("training", 5, 3)])
def test_rounding_and_distilling_resume(name, count, steps, folder, whole, tmp_path, monkeypatch):
    interrupt(folder, path := tmp_path / "m.nnmodel", name, count)
    trained = calls(monkeypatch, distil.Trainer, "step")
    ternkit.convert(folder, path, **OPTIONS)
    assert path.read_bytes() == whole and len(trained) == steps


def test_weighing_resumes(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "_CHUNK_TOKENS", 128)  # so that there are four chunks
    ternkit.convert(folder, whole := tmp_path / "whole.nnmodel", **OPTIONS)
    interrupt(folder, path := tmp_path / "m.nnmodel", "sensitivity", 3)
    weighed = calls(monkeypatch, sensitivity, "_terms")
    ternkit.convert(folder, path, **OPTIONS)
    assert path.read_bytes() == whole.read_bytes() and len(weighed) == 1


def test_measuring_resumes(folder, whole, tmp_path, monkeypatch):
    interrupt(folder, path := tmp_path / "m.nnmodel", "losses", 5)
    measured = calls(monkeypatch, budget, "_losses")
    report = ternkit.convert(folder, path, **OPTIONS)
    assert path.read_bytes() == whole and len(measured) == len(report.plan) - 5


def test_other_options_start_afresh(folder, whole, tmp_path):
    interrupt(folder, path := tmp_path / "m.nnmodel", "activations", 2, budget="200kB")
    ternkit.convert(folder, path, **OPTIONS)
    assert path.read_bytes() == whole and list(tmp_path.iterdir()) == [path]


def test_damaged_work_is_named(folder, tmp_path):
    interrupt(folder, path := tmp_path / "m.nnmodel", "losses", 1)
    (losses,) = tmp_path.glob("*/losses.npz")
    losses.write_bytes(losses.read_bytes()[:100])
    with pytest.raises(ternkit.TernkitError, match="unfinished is damaged; delete it"):
        ternkit.convert(folder, path, **OPTIONS)
