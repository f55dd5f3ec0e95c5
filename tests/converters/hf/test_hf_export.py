"""`--to hf`, `--to hf-packed`, and single safetensors files."""

import json

import numpy as np
import pytest
import safetensors
import torch
import transformers
from safetensors.torch import load_file, save_file

import checkpoints
import families
import ternkit
from checkpoints import IDS
from neuralnet import NETWORKS
from support import error, unpack
from ternkit._plugins.importing import open_source
from ternkit._weights.conversion import Conversion


def in_transformers(folder, embeds=False):
    kind = transformers.AutoModel if embeds else transformers.AutoModelForCausalLM
    model, loading = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(loading.values())
    with torch.no_grad(), checkpoints.unrounded():
        return torch.nn.Module.float(model)(torch.tensor(IDS)[None])[0][0].numpy()


def assert_same_model(path, original):
    ours, theirs = (Conversion(open_source(location)).before() for location in (path, original))
    assert repr(ours.spec) == repr(theirs.spec) and ours.text == theirs.text
    for name, tensor in theirs.weights.items():
        back = ours.weights[name]
        assert np.array_equal(back.floats(), tensor.floats()) and bool(back.scales) == bool(tensor.scales), name


@pytest.mark.parametrize(
    ("name", "to"),
    [
        *((name, "hf") for name in families.NAMES if name not in ("falcon3", "falcon-e", "bonsai-binary")),
        *((name, "hf-packed") for name in ("2b4t-bf16", "1bitllm", "falcon3", "embedding-270m")),
    ],
)
def test_transformers_computes_the_export_and_it_comes_back(name, to, tmp_path_factory, tmp_path):
    pair = families.pair(name, tmp_path_factory)
    out = tmp_path / "out"
    assert ternkit.convert(pair.published, out, to=to).lossless
    assert error(in_transformers(out, pair.embeds), pair.expected()) < 1e-4
    assert_same_model(out, pair.published)


@pytest.mark.parametrize(
    ("family", "storage", "options"),
    [
        ("bitnet", "multiplying", {"tie_word_embeddings": True}),
        ("bitnet", "multiplying", {"attention_bias": True}),
        ("llama", "dividing", {"attention_bias": True, "mlp_bias": True, "vocab_size": 333, "hidden_size": 60}),
        ("llama", "dividing", {"quantization": {"use_rms_norm": True, "rms_norm_eps": 0.1}}),
        ("llama", "dividing", {"quantization": {"modules_to_not_convert": ["v_proj"]}, "vocab_size": 332}),
    ],
)
def test_packed_tensors_come_back_identical(family, storage, options, tmp_path):
    source = tmp_path / "source"
    out = tmp_path / "out"
    checkpoints.save(source, family, storage, dtype=torch.bfloat16, **options)
    ternkit.convert(source, tmp_path / "m.nnmodel")
    assert ternkit.convert(tmp_path / "m.nnmodel", out, to="hf-packed").lossless
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (out, source))
    assert ours.keys() == theirs.keys()
    assert all(ours[name].dtype == tensor.dtype and ours[name].equal(tensor) for name, tensor in theirs.items())
    assert np.array_equal(checkpoints.logits(out, rounding=True), checkpoints.logits(source, rounding=True))


@pytest.mark.parametrize(
    ("name", "precision", "dtype"),
    [("2b4t", None, "bfloat16"), ("trilm", None, "float16"), ("falcon3", None, "float32"), ("trilm", "i8", "float32")],
)
def test_floats_are_as_wide_as_they_must_be(name, precision, dtype, tmp_path_factory, tmp_path):
    ternkit.convert(families.pair(name, tmp_path_factory).published, tmp_path, to="hf", precision=precision)
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == dtype


@pytest.mark.parametrize("name", ["2b4t", "bonsai-ternary"])
def test_tokenizer_template_and_stops(name, tmp_path_factory, tmp_path):
    source = families.pair(name, tmp_path_factory).published
    ternkit.convert(source, tmp_path, to="hf")
    ours = transformers.AutoTokenizer.from_pretrained(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(source)
    messages = [{"role": "user", "content": "12345 你好 🙂\n\tx"}]
    assert ours.encode(messages[0]["content"]) == ternkit.load(source).tokenizer.encode(messages[0]["content"])
    assert ours.apply_chat_template(messages, tokenize=False) == theirs.apply_chat_template(messages, tokenize=False)
    assert transformers.GenerationConfig.from_pretrained(tmp_path).eos_token_id == [1, 2]


def test_notes_say_when_the_rounding_of_inputs_changes(bitnet_file, tmp_path, run):
    assert "will not round" in run("convert", bitnet_file, tmp_path / "a", "--to", "hf").err
    checkpoints.save(tmp_path / "baked", "llama", "baked")
    assert "rounds the inputs" in run("convert", tmp_path / "baked", tmp_path / "b", "--to", "hf-packed").err
    assert error(in_transformers(tmp_path / "b"), checkpoints.logits(tmp_path / "baked", False)) < 1e-4


def test_what_a_folder_cannot_hold_is_refused(tmp_path_factory, tmp_path, refused):
    def reason(source, to, *options):
        return refused("convert", source, tmp_path / "out", "--to", to, *options)

    for name, cause in [("bonsai-ternary", "a scale per 128 inputs"), ("trilm", "a scale per row")]:
        assert cause in reason(families.pair(name, tmp_path_factory).published, "hf-packed")
    assert "needs t1_58" in reason(families.pair("2b4t", tmp_path_factory).published, "hf-packed", "--precision", "f16")
    checkpoints.save(tmp_path / "float", "llama", "float")
    checkpoints.add_tokenizer(tmp_path / "float")
    assert "it has none" in reason(tmp_path / "float", "hf-packed")
    checkpoints.save(tmp_path / "odd", "llama", "baked", intermediate_size=202)
    checkpoints.add_tokenizer(tmp_path / "odd")
    assert "a multiple of 4" in reason(tmp_path / "odd", "hf-packed")
    for name, cause in [("mlp-rmsnorm", "a classifier"), ("gpt-alibi", "alibi True"), ("gpt-rope", "gate fused")]:
        with pytest.raises(ternkit.TernkitError, match=f"{cause}.* --to safetensors"):
            ternkit.convert(plain_file(name, tmp_path), tmp_path / "out", to="hf")


def plain_file(name, folder):
    network = NETWORKS[name]()
    network(torch.randn(2, 13) if name.startswith("mlp") else torch.zeros(1, 2, dtype=int))
    (folder / "plain.nnckpt").write_bytes(network.file())
    ternkit.convert(folder / "plain.nnckpt", folder / "plain.nnmodel")
    return folder / "plain.nnmodel"


@pytest.mark.parametrize("name", ["default", "v1-bitnet-shortlist", "v1-llama-dividing", "v1-llama-i4", *NETWORKS])
def test_one_safetensors_file_gives_the_same_bytes_back(name, tmp_path):
    if name == "default":
        original = ternkit._plugins.importing.BUILT_IN
    else:
        original = plain_file(name, tmp_path) if name in NETWORKS else unpack(f"{name}.nnmodel", tmp_path)[0]
    single = tmp_path / "m.safetensors"
    back = tmp_path / "back.nnmodel"
    assert ternkit.convert(original, single).lossless and ternkit.convert(single, back).lossless
    assert back.read_bytes() == original.read_bytes()
    theirs = load_file(single)
    for key, tensor in open_source(original).weights.items():
        assert theirs[key].view(torch.uint8).numpy().tobytes() == tensor.data.tobytes()


UP = "blocks.0.ffn.up.weight"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors, facts: tensors.pop(UP), f"tensor {UP} is missing"),
        (lambda tensors, facts: tensors.update(extra=torch.ones(1)), "tensor extra is not in its spec"),
        (lambda tensors, facts: tensors.update({UP: tensors[UP][:, 1:].clone()}), "does not match its shape"),
        (lambda tensors, facts: tensors.update({f"{UP}.scales": torch.ones(3)}), "scales do not match"),
        (lambda tensors, facts: tensors[f"{UP}.scales"].fill_(torch.nan), "a scale is NaN"),
        (lambda tensors, facts: facts["packed"][UP].update(precision="f16"), "must hold packed codes"),
        (lambda tensors, facts: facts["spec"].update(window=5), "from a newer ternkit"),
        (lambda tensors, facts: facts.update(version=2), "upgrade it"),
    ],
)
def test_bad_single_files(change, cause, bitnet_file, tmp_path, refused):
    ternkit.convert(bitnet_file, path := tmp_path / "m.safetensors")
    tensors = load_file(path)
    facts = json.loads(safetensors.safe_open(path, "pt").metadata()["ternkit"])
    change(tensors, facts)
    save_file(tensors, bad := tmp_path / "bad.safetensors", {"ternkit": json.dumps(facts)})
    assert cause in refused("convert", bad, tmp_path / "m.nnmodel")
