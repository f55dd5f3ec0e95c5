"""A bad checkpoint or request gets one line, and leaves no file."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch

import checkpoints
import ternkit
from support import python

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(bitnet_folder, tmp_path):
    return shutil.copytree(bitnet_folder, tmp_path / "copy")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "architecture MambaForCausalLM is not supported"),
        ({"hidden_act": "mish"}, "activation 'mish' is not supported"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "RoPE type 'longrope' is not supported"),
        ({"rope_parameters": {"rope_type": "proportional"}}, "RoPE type 'proportional' is not supported"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor"),
        ({"partial_rotary_factor": 0.5}, "partial and interleaved RoPE"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quant_method 'gptq'"),
        ({"quantization_config": None}, "would be left unused"),
        ({"num_hidden_layers": 4}, "model.layers.3.self_attn.q_proj.weight (and 17 more) is missing"),
        ({"num_hidden_layers": 2}, "would be left unused"),
        ({"num_hidden_layers": 10**9}, "layers"),
        ({"num_key_value_heads": 4}, "4 key-value heads do not divide 6 heads"),
        ({"intermediate_size": 208}, "but the config implies"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"tie_word_embeddings": True}, "but they differ"),
    ],
)
def test_bad_config(changes, cause, folder, refused):
    checkpoints.edit_json(folder / "config.json", **changes)
    assert cause in refused("convert", folder, folder / "m.nnmodel")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.pop(UP), f"tensor {UP} is missing"),
        (lambda t: t.update(extra=torch.ones(3)), "tensor extra would be left unused"),
        (lambda t: t[UP].fill_(255), "the code 3"),
        (lambda t: t[f"{UP}_scale"].fill_(float("nan")), "its scale is nan"),
        (lambda t: t["model.norm.weight"].fill_(float("inf")), "NaN or infinity"),
        (lambda t: t.update({UP: t[UP].long()}), "I64"),
    ],
)
def test_bad_tensors(change, cause, folder, refused):
    checkpoints.edit_tensors(folder, change)
    assert cause in refused("convert", folder, folder / "m.nnmodel")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"])
def test_truncated_parts(name, folder, refused):
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    assert name in refused("convert", folder, folder / "m.nnmodel")


def test_missing_shard(folder, refused):
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}})
    )
    assert "b.safetensors is missing" in refused("convert", folder, folder / "m.nnmodel")


class _MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickles_are_not_opened(folder, refused):
    """`refused` would see the new folder."""
    (folder / "model.safetensors").unlink()
    torch.save(_MakesAFolder(folder / "unpickled"), folder / "pytorch_model.bin")
    assert "never opened" in refused("convert", folder, folder / "m.nnmodel")
    assert refused("convert", folder / "pytorch_model.bin", folder / "m.nnmodel")
    (folder / "pytorch_model.bin").rename(folder / "model.safetensors")
    assert "truncated or damaged" in refused("convert", folder, folder / "m.nnmodel")


def test_a_checkpoints_template_runs_in_the_sandbox(folder, run, refused):
    reach = "cycler.__init__.__globals__.os.mkdir"
    (folder / "chat_template.jinja").write_text(f"{{{{ {reach}({str(folder / 'escaped')!r}) }}}}")
    run("convert", folder, folder / "m.nnmodel")
    assert "unsafe" in refused("chat", folder / "m.nnmodel", stdin=b"hello")
    assert not (folder / "escaped").exists()


@pytest.mark.parametrize("name", ["../outside.safetensors", "sub/../../outside.safetensors", "{}/outside.safetensors"])
def test_a_shard_index_cannot_leave_its_folder(name, folder, tmp_path, refused):
    (folder / "model.safetensors").rename(tmp_path / "outside.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": name.format(tmp_path)}}))
    assert "a shard outside the folder" in refused("convert", folder, tmp_path / "m.nnmodel")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (
            ["--f16"],
            "layer blocks.0.attention.q (BitLinear) does not support f16 as its compute precision; allowed: f32",
        ),
        (["--precision-stable", "f16"], "does not support f16 as its stable precision"),
        (["--precision-compute", "t1_58"], "the compute precision is f16 or f32"),
        (["--precision-compute", "t1_58", "--f16"], "the compute precision is f16 or f32"),
        (["--precision-optimizer", "f16"], "no optimiser"),
        (["--precision", "t158"], "unknown precision 't158'"),
        (["--embedding", "f64"], "reserved"),
        (["--precision", "i4", "--precision", "i8"], "given twice"),
    ],
)
def test_bad_profiles(options, cause, folder, refused):
    assert cause in refused("convert", folder, folder / "m.nnmodel", *options)


def test_later_precision_options_override_earlier_ones(folder, run, refused):
    run("convert", folder, folder / "m.nnmodel", "--t1_58", "--precision-compute", "f32")
    assert "compute precision" in refused(
        "convert", folder, folder / "n.nnmodel", "--precision-compute", "f32", "--t1_58"
    )


def test_bad_paths(folder, bitnet_file, refused):
    assert "no such file" in refused("convert", folder / "absent", folder / "m.nnmodel")
    assert "not a format" in refused("convert", folder / "config.json", folder / "m.nnmodel")
    assert "does not exist" in refused("convert", folder, folder / "absent" / "m.nnmodel")
    assert "must end in .nnmodel" in refused("convert", folder, folder / "m.bin")
    assert "only training writes checkpoints" in refused("convert", folder, folder / "m.nnckpt")
    assert "is the source" in refused("convert", bitnet_file, bitnet_file)


def test_json_with_bom_and_crlf(folder, bitnet_file):
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    ternkit.convert(folder, folder / "M.NNMODEL")
    assert (folder / "M.NNMODEL").read_bytes() == bitnet_file.read_bytes()


def test_no_tokenizer_converts_with_a_note(folder, run, refused):
    (folder / "tokenizer.json").unlink()
    assert "no tokenizer" in run("convert", folder, folder / "m.nnmodel").err
    assert ternkit.load(folder / "m.nnmodel").logits([1, 2]).shape == (2, 331)
    assert "no tokenizer" in refused("generate", folder / "m.nnmodel", "-p", "a")


@pytest.mark.parametrize("fault", ["SIGINT", "SIGTERM", "SIGKILL", "full disk"])
def test_a_stopped_conversion_keeps_the_old_file(fault, bitnet_folder, tmp_path):
    setup = f"os.fsync = lambda descriptor: os.kill(os.getpid(), signal.{fault}) or time.sleep(30)"
    if fault == "full disk":
        setup = "resource.setrlimit(resource.RLIMIT_FSIZE, (50000, 50000))"
    code = f"import os, resource, signal, time; signal.signal(2, signal.default_int_handler); {setup}"
    code += "; from ternkit.cli import main; main()"
    target = tmp_path / "m.nnmodel"
    target.write_bytes(b"old")
    done = subprocess.run(
        [sys.executable, "-c", code, "convert", bitnet_folder, target], capture_output=True, text=True
    )
    assert done.returncode == {"SIGINT": 130, "SIGTERM": 143, "SIGKILL": -signal.SIGKILL, "full disk": 1}[fault]
    assert target.read_bytes() == b"old" and done.stderr.count("\n") <= 1
    assert list(tmp_path.iterdir()) == [target]


def test_conversion_holds_one_tensor_at_a_time(tmp_path):
    checkpoints.save(tmp_path, "llama", "baked", hidden_size=384, intermediate_size=1024, num_hidden_layers=32)
    code = """
import sys, ternkit, ternkit_hf._importer
from ternkit._measure.bench.model import peak_resident_bytes
before = peak_resident_bytes()
ternkit.convert(sys.argv[1], sys.argv[1] + "/m.nnmodel", precision="f32")
print(peak_resident_bytes() - before, "torch" in sys.modules)
"""
    growth, imported_torch = python(code, tmp_path).split()
    assert int(growth) < (tmp_path / "m.nnmodel").stat().st_size / 5 and imported_torch == "False"
