"""The example architecture, found through its entry point, against transformers' GPT-NeoX."""

import json
import re
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import save_file

import checkpoints
import ternkit
import ternkit_torch
from checkpoints import IDS
from gradients import our_gradients, text_batch
from onnx_decoder import decode
from serving import serving
from support import BACKENDS, ROOT, error, install_plugin, need
from ternkit._plugins.importing import open_source
from ternkit._plugins.registry import registry

PROJECT = ROOT / "examples" / "ternkit-neox"
PYTHIA = "EleutherAI/pythia-70m"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    install_plugin(PROJECT, folder := tmp_path_factory.mktemp("site"))
    return folder


@pytest.fixture(autouse=True)
def uninstall(site):
    """Installs the plugin for a test, which can call this to remove it."""

    def remove():
        sys.path[:] = [entry for entry in sys.path if entry != str(site)]
        registry.cache_clear()

    sys.path.append(str(site))
    registry.cache_clear()
    yield remove
    remove()


def save(folder, partial_rotary_factor=0.5, **options):
    rope = {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": partial_rotary_factor}
    checkpoints.save(folder, "gpt_neox", "float", rope_parameters=rope, **options)
    checkpoints.add_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("neox"))


@pytest.fixture
def packed(folder, tmp_path):
    assert ternkit.convert(folder, tmp_path / "m.nnmodel", precision="f32").lossless
    return tmp_path / "m.nnmodel"


def test_it_is_short_and_the_core_does_not_know_it():
    assert sum(len(path.read_text().splitlines()) for path in PROJECT.iterdir() if path.is_file()) <= 200
    folders = [ROOT / name for name in ("ternkit", "backends", "native", "converters/ternkit_hf")]
    sources = [path for folder in folders for path in folder.rglob("*") if path.suffix in (".py", ".c", ".h", ".comp")]
    assert [path for path in sources if re.search("neox|pythia", path.read_text(), re.IGNORECASE)] == []


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_parallel_residual": False},
        {"tie_word_embeddings": True, "attention_bias": False, "hidden_act": "gelu_fast", "partial_rotary_factor": 1.0},
    ],
    ids=["parallel", "sequential", "tied"],
)
def test_logits_are_those_of_transformers(options, tmp_path):
    expected = checkpoints.logits(save(tmp_path / "hf", **options), rounding=False)
    ternkit.convert(tmp_path / "hf", tmp_path / "m.nnmodel", precision="f32")
    for backend in BACKENDS:
        assert error(ternkit.load(tmp_path / "m.nnmodel", backend, activations="f32").logits(IDS), expected) < 1e-4
        assert error(ternkit.load(tmp_path / "hf", backend).logits(IDS), expected) < 0.05  # as i8


def test_the_real_pythia(tmp_path):
    """Its config has the keys of transformers 4, and its checkpoint has causal masks."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(PYTHIA)
    except OSError as failure:
        need(False, f"the hub: {failure}")
    text = "The capital of France is Paris, and the capital of Italy is"
    ids = tokenizer.encode(text)
    ternkit.convert(PYTHIA, tmp_path / "m.nnmodel", precision="f16")
    model = ternkit.load(tmp_path / "m.nnmodel", activations="f32")
    assert model.tokenizer.encode(text) == ids
    assert error(model.logits(ids), checkpoints.logits(PYTHIA, False, ids)) < 1e-4


@pytest.mark.parametrize("backend", BACKENDS)
def test_gradients_are_those_of_autograd(backend, folder, packed):
    ids = torch.tensor(IDS).reshape(2, -1)
    oracle = checkpoints.open_model(folder)
    expected = oracle(ids, labels=ids).loss
    expected.backward()
    model = ternkit.load(packed, backend, intent="trainable", activations="f32")
    loss, gradients = our_gradients(model, text_batch(ids))
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert error(gradients["embedding"], oracle.gpt_neox.embed_in.weight.grad.numpy()) < 1e-4
    for index, layer in enumerate(oracle.gpt_neox.layers):
        fused = layer.attention.query_key_value.weight.grad.reshape(6, 3, 12, 72)  # heads, q k v, head_dim, width
        for place, part in enumerate("qkv"):
            assert (
                error(gradients[f"blocks.{index}.attention.{part}.weight"], fused[:, place].flatten(0, 1).numpy())
                < 1e-4
            )
        assert error(gradients[f"blocks.{index}.ffn.up.weight"], layer.mlp.dense_h_to_4h.weight.grad.numpy()) < 1e-4


def test_it_trains_as_a_ternary_model_and_resumes(folder, tmp_path):
    log = tmp_path / "log.jsonl"
    options = {"log": log, "batch": 2, "context": 32, "lr": 0.003}
    ternkit.train(ROOT / "LICENSE", 20, resume=folder, precision="t1_58", save=tmp_path / "a.nnckpt", **options)
    ternkit.train(ROOT / "LICENSE", 40, resume=tmp_path / "a.nnckpt", save=tmp_path / "b.nnmodel", **options)
    losses = [row["loss"] for row in map(json.loads, log.read_text().splitlines()) if "loss" in row]
    assert len(losses) == 40 and sum(losses[-5:]) < 0.8 * sum(losses[:5])
    trained = open_source(tmp_path / "b.nnmodel")
    assert trained.spec.architecture == "gpt-neox"
    assert trained.weights["blocks.0.attention.q.weight"].precision == "t1_58"


def test_it_serves(folder, packed):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = torch.tensor([tokenizer.encode("Hello")])
    (ids,) = checkpoints.open_model(folder).generate(prompt, max_new_tokens=12, do_sample=False)
    with serving(ternkit.load(packed, activations="f32")) as server:
        (choice,) = server.complete("Hello", max_tokens=12).choices
    assert choice.text and choice.text == tokenizer.decode(ids[prompt.shape[1] :], skip_special_tokens=True)


def test_it_exports_to_onnx_and_back(folder, packed, tmp_path):
    assert ternkit.convert(packed, tmp_path / "m.onnx", to="onnx:f32").lossless
    assert error(decode(tmp_path / "m.onnx", IDS), checkpoints.logits(folder, rounding=False)) < 1e-4
    ternkit.convert(tmp_path / "m.onnx", tmp_path / "back.nnmodel")
    assert (tmp_path / "back.nnmodel").read_bytes() == packed.read_bytes()


def test_it_is_a_pytorch_module(folder, packed):
    with torch.no_grad():
        logits = ternkit_torch.load(packed, activations="f32")(torch.tensor(IDS)[None])["logits"][0]
    assert error(logits.numpy(), checkpoints.logits(folder, rounding=False)) < 1e-4


def test_the_other_commands_take_it(folder, packed, tmp_path, run):
    assert json.loads(run("inspect", packed, "--json").out)["spec"]["type"] == "gpt-neox"
    findings = run("verify", packed, folder).out
    assert "transformers" in findings and "differs" not in findings and "not checked" not in findings
    calibration = {"calibrate": json.__file__, "calibrate_tokens": 1024}
    careful = ternkit.convert(packed, tmp_path / "a.nnmodel", precision="i4", **calibration)
    assert careful.kl_divergence < ternkit.convert(packed, tmp_path / "b.nnmodel", precision="i4").kl_divergence


@pytest.mark.parametrize("target", [["a.gguf"], ["a", "--to", "hf"]])
def test_a_format_that_cannot_hold_it_says_so(target, packed, tmp_path, refused):
    assert "architecture gpt-neox" in refused("convert", packed, tmp_path / target[0], *target[1:])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "RoPE type 'linear'"),
        ({"hidden_act": "relu"}, "activation 'relu'"),
        ({"num_attention_heads": 5}, "5 heads do not divide"),
        ({"num_hidden_layers": 2}, "would be left unused"),
        ({"hidden_size": 144}, "but the config implies"),
        ({"is_causal": False}, "bidirectional"),
        ({"model_type": "llama"}, "has model_type gpt_neox"),
        ({"quantization_config": {"quant_method": "bitnet"}}, "read only from floats"),
    ],
)
def test_a_config_that_it_cannot_honour_is_refused(changes, cause, folder, tmp_path, refused):
    checkpoints.edit_json(shutil.copytree(folder, tmp_path / "hf") / "config.json", **changes)
    assert cause in refused("convert", tmp_path / "hf", tmp_path / "m.nnmodel")


def test_without_the_plugin_every_kind_of_file_names_what_is_missing(folder, packed, tmp_path, uninstall, refused):
    for name in ("m.safetensors", "m.onnx"):
        ternkit.convert(packed, tmp_path / name)
    ternkit.load(packed, intent="trainable").save(tmp_path / "m.nnckpt")
    save_file(ternkit_torch.load(packed).state_dict(), tmp_path / "state.safetensors")
    uninstall()
    for name in ("m.nnmodel", "m.nnckpt", "m.safetensors", "m.onnx", "state.safetensors"):
        assert "no installed plugin provides its architecture, 'gpt-neox'" in refused("inspect", tmp_path / name)
    assert "GPTNeoXForCausalLM is not supported" in refused("inspect", folder)
