"""Converted checkpoints give transformers' own logits, tokens and prompts."""

import json

import numpy as np
import pytest
import torch
import transformers

import checkpoints
import ternkit
from checkpoints import IDS
from support import BACKENDS, error, outside_file
from ternkit._model import language_of
from ternkit._plugins.importing import open_source


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, **fields}}


SHORT = {"factor": 4.0, "original_max_position_embeddings": 40}
CASES = {
    "bitnet-packed": ("bitnet", "multiplying", {"tie_word_embeddings": True}),
    "bitnet-packed-bf16": ("bitnet", "multiplying", {"dtype": torch.bfloat16}),
    "bitnet-packed-bias": ("bitnet", "multiplying", {"attention_bias": True}),
    "bitnet-latent": ("bitnet", "latent", {}),
    "bitnet-latent-silu": ("bitnet", "latent", {"hidden_act": "silu"}),
    "llama-packed": ("llama", "dividing", {}),
    "llama-packed-bf16-bias": (
        "llama",
        "dividing",
        {"dtype": torch.bfloat16, "attention_bias": True, "mlp_bias": True},
    ),
    "llama-packed-input-norms": ("llama", "dividing", {"quantization": {"use_rms_norm": True, "rms_norm_eps": 0.1}}),
    "llama-packed-in-part": ("llama", "dividing", {"quantization": {"modules_to_not_convert": ["lm_head", "v_proj"]}}),
    "llama-packed-head": ("llama", "dividing", {"quantization": {"modules_to_not_convert": []}, "vocab_size": 332}),
    "llama-baked": ("llama", "baked", {"dtype": torch.float16}),
    "llama-baked-rows": ("llama", "baked", {"group": 204}),
    "llama-baked-groups": ("llama", "baked", {"group": 32, "dtype": torch.bfloat16}),
    "llama-tied": ("llama", "float", {"tie_word_embeddings": True, "head_dim": 20}),
    "llama-linear-rope": ("llama", "float", rope("linear", factor=3.0)),
    "llama-dynamic-rope": ("llama", "float", rope("dynamic", factor=3.0)),
    "llama-llama3-rope": ("llama", "float", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
    "llama-yarn-rope": ("llama", "float", rope("yarn", **SHORT)),
}


@pytest.mark.parametrize("case", CASES)
def test_logits(case, tmp_path):
    family, storage, options = CASES[case]
    checkpoints.save(tmp_path, family, storage, **options)
    path = tmp_path / "model.nnmodel"
    assert ternkit.convert(tmp_path, path, precision="f32" if storage == "float" else None).lossless
    exact = checkpoints.logits(tmp_path, rounding=False)
    rounded = checkpoints.logits(tmp_path, rounding=True)
    for backend in BACKENDS:
        assert error(ternkit.load(path, backend, activations="f32").logits(IDS), exact) < 1e-4
        assert error(ternkit.load(path, backend).logits(IDS), rounded) < 0.05


@pytest.mark.parametrize("backend", BACKENDS)
def test_bitnet_rounds_its_inputs_as_transformers_does(backend, tmp_path):
    """In one layer, and with the cache left in f32, the noise has no room to grow."""
    checkpoints.save(tmp_path, "bitnet", "multiplying", num_hidden_layers=1)
    actual = ternkit.load(tmp_path, backend, kv_cache="f32").logits(IDS)
    by_token = np.abs(actual - checkpoints.logits(tmp_path, rounding=True)).max(axis=1)
    assert np.median(by_token) < 1e-4 < np.abs(actual - checkpoints.logits(tmp_path, rounding=False)).max(axis=1).min()


@pytest.mark.parametrize("backend", BACKENDS)
def test_large_gates_stay_finite(backend, tmp_path):
    """relu² of 1000 is past f16's range."""
    checkpoints.save(tmp_path, "bitnet", "multiplying")
    checkpoints.edit_tensors(tmp_path, lambda t: t["model.layers.0.mlp.gate_proj.weight_scale"].mul_(1000))
    assert error(ternkit.load(tmp_path, backend).logits(IDS), checkpoints.logits(tmp_path, rounding=True)) < 0.05


@pytest.mark.parametrize(("precision", "least", "most"), [(None, 1e-3, 0.06), ("i4", 0.06, 0.6), ("f16", 1e-5, 5e-3)])
def test_float_models_are_rounded_and_say_so(precision, least, most, tmp_path):
    checkpoints.save(tmp_path, "llama", "float")
    report = ternkit.convert(tmp_path, tmp_path / "m.nnmodel", precision=precision)
    assert not report.lossless and report.kl_divergence > 0
    assert open_source(tmp_path / "m.nnmodel").weights["blocks.0.ffn.up.weight"].precision == (precision or "i8")
    assert least < error(ternkit.load(tmp_path / "m.nnmodel").logits(IDS), checkpoints.logits(tmp_path, False)) < most


@pytest.mark.parametrize(
    ("storage", "group", "kind", "scales"),
    [
        ("dividing", None, "packed", "tensor"),
        ("latent", None, "latent", "tensor"),
        ("baked", None, "baked", "tensor"),
        ("baked", 204, "baked", "row"),
        ("baked", 32, "baked", "group 32"),
        ("float", None, "float", None),
    ],
)
def test_kinds_of_weight_are_told_apart(storage, group, kind, scales, tmp_path, run):
    checkpoints.save(tmp_path, "llama", storage, group=group)
    summary = json.loads(run("inspect", tmp_path, "--json").out)
    assert summary["weights"] == kind
    assert {t["scales"] for t in summary["tensors"] if ".ffn.down" in t["name"]} == {scales}


def test_making_a_float_model_ternary_warns_and_reports_the_damage(tmp_path, run):
    checkpoints.save(tmp_path, "llama", "float")
    outcome = run("convert", tmp_path, tmp_path / "m.nnmodel", "--precision", "t1_58")
    assert "plain rounding ruins it" in outcome.err and "lossy, KL divergence" in outcome.out


def test_shards_and_single_files_give_the_same_bytes(tmp_path):
    checkpoints.save(tmp_path / "whole", "llama", "float")
    checkpoints.open_model(tmp_path / "whole").save_pretrained(tmp_path / "分片 dir", max_shard_size="200KB")
    assert len(list((tmp_path / "分片 dir").glob("*.safetensors"))) > 2
    files = set()
    for source in ("whole", "whole/model.safetensors", "分片 dir"):
        ternkit.convert(tmp_path / source, tmp_path / "m.nnmodel")
        files.add((tmp_path / "m.nnmodel").read_bytes())
    assert len(files) == 1


def test_older_config_keys(tmp_path):
    checkpoints.save(tmp_path, "llama", "float", **rope("linear", factor=3.0))
    expected = ternkit.load(tmp_path).logits(IDS)
    old = {"rope_parameters": None, "rope_theta": 1000, "rope_scaling": {"type": "linear", "factor": 3}}
    checkpoints.edit_json(tmp_path / "config.json", **old)
    assert np.array_equal(ternkit.load(tmp_path).logits(IDS), expected)


def test_1bitllm_spelling_and_names(tmp_path):
    checkpoints.save(tmp_path, "bitnet", "latent", hidden_act="silu")
    expected = checkpoints.logits(tmp_path, rounding=False)
    spelled = {"architectures": ["BitnetForCausalLM"], "model_type": "llama", "weight_bits": 1, "input_bits": 8}
    checkpoints.edit_json(tmp_path / "config.json", quantization_config=None, **spelled)

    def rename(tensors):
        for name in list(tensors):
            tensors[name.replace("attn_sub_norm", "inner_attn_ln").replace("ffn_sub_norm", "ffn_layernorm")] = (
                tensors.pop(name)
            )

    checkpoints.edit_tensors(tmp_path, rename)
    assert error(ternkit.load(tmp_path, activations="f32").logits(IDS), expected) < 1e-4


@pytest.mark.parametrize(
    ("name", "family", "storage"),
    [("bitnet-b1.58-2B-4T-bf16", "bitnet", "latent"), ("Llama3-8B-1.58-100B-tokens", "llama", "dividing")],
)
def test_published_configs(name, family, storage, tmp_path):
    """With only their sizes shrunk."""
    published = json.loads(outside_file(f"reference/configs/{name}.json").read_text())
    checkpoints.save(tmp_path, family, storage, tie_word_embeddings=published["tie_word_embeddings"])
    (tmp_path / "config.json").write_text(json.dumps(published | checkpoints.SIZES | {"head_dim": 12}))
    assert error(ternkit.load(tmp_path, activations="f32").logits(IDS), checkpoints.logits(tmp_path, False)) < 1e-4


def test_token_ids(bitnet_folder, bitnet_file):
    theirs = transformers.AutoTokenizer.from_pretrained(bitnet_folder)
    ours = ternkit.load(bitnet_file).tokenizer
    for text in ["", "1234567 + 89", "你好，世界 🙂👩‍👩‍👧", "def f(x):\n\treturn x  # done\r\n", "a<|eot_id|>b"]:  # noqa: RUF001
        assert ours.encode(text) == theirs.encode(text)
        assert ours.decode(ours.encode(text)) == theirs.decode(theirs.encode(text))


def test_chat_prompt(bitnet_folder, bitnet_file):
    theirs = transformers.AutoTokenizer.from_pretrained(bitnet_folder)
    model = ternkit.load(bitnet_file)
    messages = [{"role": "system", "content": " Be {{ brief }} "}, {"role": "user", "content": "<b>你好</b>"}]
    rendered = language_of(model).template().render(messages)
    assert rendered == theirs.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert (
        language_of(model).chat_ids(rendered)
        == theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )


def test_greedy_text_with_a_repetition_penalty(bitnet_folder, bitnet_file):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bitnet_folder)
    model = checkpoints.open_model(bitnet_folder)
    prompt = tokenizer("JSON is", return_tensors="pt")
    with checkpoints.unrounded():
        ids = model.generate(**prompt, max_new_tokens=40, do_sample=False, repetition_penalty=1.3, eos_token_id=[1, 2])
    pieces = ternkit.load(bitnet_file, activations="f32").generate("JSON is", 40, 0, repetition_penalty=1.3)
    assert "".join(pieces) == tokenizer.decode(ids[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
