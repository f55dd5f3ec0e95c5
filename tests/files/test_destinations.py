"""Writing a result: kills, a full disk, links, permissions, and paths that will not do."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import ternkit
from fuzz_targets.model_file import LLAMA, TEXT, written
from support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture
def model(tmp_path):
    return written(tmp_path / "模型 a.nnmodel", LLAMA, text=TEXT)


def faults(folder, fault, times):
    """The counts of each outcome, over all commands. The script checks every one."""
    done = subprocess.run(
        [sys.executable, ROOT / "tests/helpers/faults.py", folder, fault, str(times)],
        stdout=subprocess.PIPE,
        check=True,
    )
    print(done.stdout.decode())
    return sum(map(Counter, json.loads(done.stdout).values()), Counter())


@pytest.mark.exhaustive
def test_a_kill_at_a_random_moment_leaves_the_old_result_or_the_whole_new_one(tmp_path):
    counts = faults(tmp_path, "kill", 25)
    assert counts["killed while writing, old"] >= 25


@pytest.mark.parametrize("steps", [4, pytest.param(99, marks=pytest.mark.exhaustive)])
def test_a_kill_before_any_step_leaves_the_old_result_or_the_whole_new_one(steps, tmp_path):
    assert faults(tmp_path, "step", steps).keys() == {"killed, old", "killed, new"}


@pytest.mark.parametrize("limits", [2, pytest.param(24, marks=pytest.mark.exhaustive)])
def test_a_full_disk_gives_one_line_and_keeps_the_old_result(limits, tmp_path):
    assert faults(tmp_path, "fill", limits) == {"refused, old": 8 * limits}


@pytest.mark.parametrize("suffix", [".nnmodel", ".safetensors"])
def test_a_link_is_followed_and_permissions_stay(suffix, model, tmp_path):
    (tmp_path / "大 disk").mkdir()
    link = tmp_path / f"link{suffix}"
    real = tmp_path / "大 disk" / f"real{suffix}"
    link.symlink_to(real)
    ternkit.convert(model, link)
    real.chmod(0o640)
    ternkit.convert(model, link)
    assert link.is_symlink() and list(real.parent.iterdir()) == [real] and real.stat().st_mode & 0o777 == 0o640
    assert ternkit.load(real).logits([1]).shape == (1, 3)


def test_the_working_folder_is_filled_and_not_replaced(model, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    ternkit.convert(model, ".", to="hf")
    assert Path("config.json").exists()


def test_what_must_not_be_replaced(model, refused, tmp_path):
    os.mkfifo(tmp_path / "pipe.nnmodel")
    (tmp_path / "kept.nnmodel").touch(0o444)
    (blob := tmp_path / "models--a--b" / "blobs" / "0a").parent.mkdir(parents=True)
    blob.touch()
    (tmp_path / "cached.gguf").symlink_to(blob)
    (tmp_path / "soft.nnmodel").symlink_to(model)
    (tmp_path / "hard.nnmodel").hardlink_to(model)
    causes = {"pipe.nnmodel": "pipe or device", "kept.nnmodel": "write-protected", "cached.gguf": "hub's cache"}
    causes |= dict.fromkeys([model.name, "soft.nnmodel", "hard.nnmodel"], "is the source")
    for name, cause in (causes | {"x" * 300 + ".gguf": "too long"}).items():
        assert cause in refused("convert", model, tmp_path / name)


def test_a_shard_of_the_source_is_not_replaced(model, refused, tmp_path):
    from safetensors.numpy import load_file, save_file

    ternkit.convert(model, folder := tmp_path / "hf", to="hf", precision="f32")
    tensors = load_file(folder / "model.safetensors")
    shards = [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
    (folder / "model.safetensors").unlink()
    places = {name: shards[index % 2] for index, name in enumerate(tensors)}
    for shard in shards:
        save_file({name: tensors[name] for name in tensors if places[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for src in (folder, folder / shards[0]):
        assert "is the source" in refused("convert", src, folder / shards[1])


def test_an_outdated_side_file_goes_unless_the_source_needs_it(model, refused, tmp_path):
    import onnx

    ternkit.convert(model, dst := tmp_path / "m.onnx")
    onnx.save(onnx.load(dst), dst, save_as_external_data=True, location="m.onnx.data", size_threshold=64)
    (tmp_path / "m.onnx.mine.data").touch()
    assert "is the source" in refused("convert", shutil.copy(dst, tmp_path / "copy.onnx"), dst)
    ternkit.convert(model, dst)
    assert [path.name for path in tmp_path.glob("*.data")] == ["m.onnx.mine.data"]


def test_sources_that_are_no_files(refused, tmp_path):
    os.mkfifo(tmp_path / "pipe.nnmodel")
    (tmp_path / "empty.nnckpt").touch()
    causes = {tmp_path / "pipe.nnmodel": "pipe or device", tmp_path / "empty.nnckpt": "is empty", "": "name is empty"}
    for src, cause in causes.items():
        assert cause in refused("convert", src, tmp_path / "m.nnmodel")
