"""Adapters against PEFT and llama.cpp. All weights are random."""

import importlib.util
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import checkpoints
import ggufs
import hf_models
import ternkit
from gradients import our_gradients, text_batch
from support import error, need
from ternkit._files.writer import write_file
from ternkit._plugins.importing import open_source
from ternkit._training.lora import LoraOptions, with_trainable_adapter
from ternkit._weights import Conversion, as_stored

IDS = checkpoints.IDS[:30]
FAMILIES = {
    "llama": hf_models.WIDTHS | {"num_attention_heads": 4},
    "phi3": {"hidden_size": 96},
    "qwen3_5_text": hf_models.HYBRID | {"linear_key_head_dim": 16},
    "qwen3_moe": hf_models.WIDTHS | hf_models.EXPERTS | {"norm_topk_prob": True},
    "gpt2": {"hidden_size": 96},
}


@pytest.fixture(scope="module")
def peft():
    need(importlib.util.find_spec("peft"), "peft")
    return importlib.import_module("peft")


def make_base(family, folder):
    """The checkpoint's folder, and its .nnmodel in f32."""
    if family == "bitnet":
        checkpoints.save(folder / "base", "llama", "latent", {"use_rms_norm": True})
    else:
        hf_models.save(folder / "base", family, **FAMILIES[family])
    ternkit.convert(folder / "base", folder / "base.nnmodel", precision=None if family == "bitnet" else "f32")
    return folder / "base", folder / "base.nnmodel"


def make_tuned(base, targets=()):
    source = with_trainable_adapter(Conversion(as_stored(open_source(base))), LoraOptions(4, 6.0, targets), 0)
    random = np.random.default_rng(0)
    for name, tensor in source.weights.items():
        if name.endswith(".lora_b"):
            tensor.data[:] = random.standard_normal(tensor.shape) / 5
    write_file(path := base.with_name("tuned.nnmodel"), source)
    assert error(ours(path), ours(base)) > 0.05
    return path


def ours(path, **options):
    return ternkit.load(path, "cpu", 1, activations="f32", **options).logits(IDS)


def theirs(model):
    with torch.no_grad(), checkpoints.unrounded():
        return model.eval()(torch.tensor(IDS)[None]).logits[0].numpy()


@pytest.mark.parametrize("family", ["llama", "bitnet", "qwen3_5_text", "gpt2"])
def test_ours_runs_in_peft(family, peft, tmp_path):
    folder, base = make_base(family, tmp_path)
    tuned = make_tuned(base)
    ternkit.convert(tuned, tmp_path / "adapter", to="peft")
    model = peft.PeftModel.from_pretrained(checkpoints.open_model(folder), tmp_path / "adapter")
    assert error(ours(tuned), theirs(model)) < 1e-4
    assert error(ours(base, adapter=tmp_path / "adapter"), ours(tuned)) < 1e-5


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 20}}),
        ("llama", {"use_rslora": True, "target_modules": ["lm_head", "v_proj"]}),
        ("phi3", {}),
        ("qwen3_5_text", {}),
        ("gpt2", {}),
    ],
)
def test_pefts_runs_in_ternkit(family, settings, peft, tmp_path):
    folder, base = make_base(family, tmp_path)
    config = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **{"target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(checkpoints.open_model(folder), config)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    expected = theirs(model)
    assert error(ours(base, adapter=tmp_path / "adapter"), expected) < 1e-4 < 0.05 < error(ours(base), expected)


def test_a_reads_the_unrotated_input(peft, tmp_path):
    plain = hf_models.save(tmp_path / "plain", "qwen3_5_text", **hf_models.HYBRID)
    tuned = make_tuned(hf_models.rotated_twins(plain))
    ternkit.convert(tuned, tmp_path / "adapter", to="peft")
    expected = theirs(peft.PeftModel.from_pretrained(checkpoints.open_model(plain), tmp_path / "adapter"))
    assert error(ours(tuned), expected) < 1e-4
    ternkit.convert(tuned, tmp_path / "sum", to="hf")
    assert error(theirs(checkpoints.open_model(tmp_path / "sum")), expected) < 1e-4


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_gradients_are_pytorchs(backend, peft, tmp_path):
    folder, base = make_base("bitnet", tmp_path)
    tuned = make_tuned(base)
    ternkit.convert(tuned, tmp_path / "adapter", to="peft")
    model = peft.PeftModel.from_pretrained(checkpoints.open_model(folder), tmp_path / "adapter", is_trainable=True)
    ids = torch.tensor(IDS).reshape(2, -1)
    with checkpoints.unrounded():
        model(ids, labels=ids).loss.backward()
    expected = [parameter.grad.numpy() for parameter in model.parameters() if parameter.requires_grad]
    _, gradients = our_gradients(ternkit.load(tuned, backend, 1, "trainable", "f32"), text_batch(ids))
    for (name, actual), wanted in zip(gradients.items(), expected, strict=True):
        assert error(actual, wanted) < 1e-4, name


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "qwen3_moe", "gpt2"])
def test_ours_runs_in_llama_cpp(family, tmp_path):
    _, base = make_base(family, tmp_path)
    tuned = make_tuned(base)
    ternkit.convert(base, tmp_path / "base.gguf")
    ternkit.convert(tuned, adapter := tmp_path / "adapter.gguf", to="gguf:lora")
    assert error(ours(base, adapter=adapter), ours(tuned)) < 1e-5
    assert error(ggufs.library_logits(tmp_path / "base.gguf", IDS, lora_path=str(adapter)), ours(tuned)) < 2e-3


def test_other_formats_hold_both_or_their_sum(tmp_path, run, refused):
    checkpoints.save(tmp_path / "base", "llama", "baked", **FAMILIES["llama"])
    tuned = make_tuned(tmp_path / "base", ("q", "down"))
    for name in ("a.nnmodel", "a.safetensors"):
        assert "added" not in run("convert", tmp_path / "base", tmp_path / name, "--adapter", tuned).err
        assert np.array_equal(ours(tmp_path / name), ours(tuned))
    assert "added to its weights" in run("convert", tuned, tmp_path / "a.gguf").err
    assert error(ours(tmp_path / "a.gguf"), ours(tuned)) < 1e-3
    assert "added to its weights" in run("convert", tuned, tmp_path / "a.onnx").err
    assert "adapter" in refused("convert", tuned, tmp_path / "b.gguf", "--to", "gguf:TQ2_0")
    whole = make_tuned(tmp_path / "base")
    assert "adapter" in refused("convert", whole, tmp_path / "b", "--to", "hf-packed")
    assert "no adapter" in refused("convert", tmp_path / "base", tmp_path / "b", "--to", "peft")
    assert "precision" in refused("convert", tuned, tmp_path / "b", "--to", "peft", "--precision", "f16")


def test_what_does_not_fit_is_refused_by_name(tmp_path, run, refused):
    _, base = make_base("llama", tmp_path)
    tuned = make_tuned(base)
    run("convert", tuned, adapter := tmp_path / "adapter", "--to", "peft")
    run("convert", tuned, file := tmp_path / "adapter.gguf", "--to", "gguf:lora")

    def refusal(model, given):
        return refused("generate", model, "--adapter", given, "-p", "a")

    assert "_proj: it has 64 outputs" in refusal("default", adapter)
    assert "blk.0.attn_q.weight: its shapes" in refusal("default", file)
    assert "has an adapter already" in refusal(tuned, adapter)
    assert "has no adapter" in refusal(base, base)
    assert "no such file" in refusal(base, tmp_path / "absent")
    assert all("--adapter" in refused("inspect", given) for given in (adapter, file))
    assert "'llama', but the model's is 'qwen3moe'" in refusal(make_base("qwen3_moe", tmp_path / "moe")[1], file)
    experts = make_tuned(tmp_path / "moe" / "base.nnmodel")
    assert "experts of blocks.0.ffn.gate" in refused("convert", experts, tmp_path / "b", "--to", "peft")

    settings = {"use_dora": True, "bias": "all", "lora_bias": True, "modules_to_save": ["lm_head"], "peft_type": "IA3"}
    settings |= {"init_lora_weights": "pissa", "alpha_pattern": {"(q|k)_proj": 1}, "new_setting": 1}
    for key, value in settings.items():
        changed = shutil.copytree(adapter, tmp_path / "changed", dirs_exist_ok=True)
        checkpoints.edit_json(changed / "adapter_config.json", **{key: value})
        assert key in refusal(base, changed)
    tensors = load_file(adapter / "adapter_model.safetensors")
    table = {"base_model.model.model.embed_tokens.lora_embedding_A": torch.zeros(4, 331)}
    save_file(tensors | table, adapter / "adapter_model.safetensors")
    assert "lora_embedding_A" in refusal(base, adapter)
