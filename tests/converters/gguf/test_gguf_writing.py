"""ternkit's GGUF files in llama.cpp, in the `gguf` library, and back in ternkit."""

import shutil

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers

import checkpoints
import families
import ggufs
import ternkit
from ggufs import HARD_TEXT, SIZES, llama
from support import SMOL, error
from ternkit._plugins.importing import open_source

STORY = (
    "When the rain had stopped, the two sisters walked down to the village, where their aunt was waiting with a letter"
    " from town. It said that their brother would not return before the spring, and that he had sold his horse to pay"
    ' for the journey. "I never thought him so prudent," said the elder, "and I am sure that my father will be glad of'
    ' it." The younger made no answer, for she had hoped to see him at the ball, and could not hide her disappointment.'
    " They went home by the river, and found the whole house in confusion, because the king was to pass that way in the"
    " morning, and nobody knew what he would like to eat."
)


def checkpoint(tmp_path, family="llama", storage="baked", **options):
    folder = tmp_path / family
    checkpoints.save(folder, family, storage, **SIZES | options)
    checkpoints.add_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def ternary(tmp_path_factory):
    """A Llama with an f16 scale for each 256 inputs."""
    return checkpoint(tmp_path_factory.mktemp("ternary"), dtype=torch.float16, group=256)


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def same_model(path, original):
    ours = open_source(path)
    theirs = open_source(original)
    assert ours.spec == theirs.spec and ours.profile.param == theirs.profile.param
    for part in ("chat_template", "special_tokens", "stop_ids"):
        assert getattr(ours.text, part) == getattr(theirs.text, part)
    return all(np.array_equal(ours.weights[name].floats(), theirs.weights[name].floats()) for name in ours.weights)


@pytest.mark.parametrize("kind", ["TQ1_0", "TQ2_0"])
def test_runs_in_llama_cpp_and_equals_its_own_bytes(ternary, tmp_path, kind):
    path = tmp_path / "ours.gguf"
    theirs = tmp_path / "theirs.gguf"
    assert ternkit.convert(ternary, path, to=f"gguf:{kind}").lossless and same_model(path, ternary)
    llama("quantize", ggufs.write(tmp_path / "f32.gguf", *ggufs.contents(ternary, "llama")), theirs, kind, 1)
    written = tensors_of(path)
    for name, tensor in tensors_of(theirs).items():
        assert "blk." not in name or np.array_equal(tensor.data, written[name].data), name
    ids, logits = ggufs.llama_logits(path)
    assert error(logits, ternkit.load(ternary, activations="f32").logits(ids)) < 0.1


@pytest.mark.parametrize("kind", ["TQ1_0", "TQ2_0"])
def test_trained_model_has_the_same_top_tokens_in_llama_cpp(tmp_path, kind):
    """The built-in model, with zeros that widen its feed-forward to whole blocks."""
    folder = tmp_path / "wide"
    path = tmp_path / "model.gguf"
    ternkit.convert("default", folder, to="hf")
    checkpoints.edit_json(folder / "config.json", intermediate_size=768)

    def widen(tensors):
        for name in [name for name in tensors if ".mlp." in name]:
            tensors[name] = torch.nn.functional.pad(tensors[name], (0, 64) if "down" in name else (0, 0, 0, 64))

    checkpoints.edit_tensors(folder, widen)
    ternkit.convert(folder, path, to=f"gguf:{kind}")
    ids, logits = ggufs.llama_logits(path, "--ubatch-size", 16, text=STORY)  # in its integer kernels
    assert len(ids) > 100 and np.mean(logits.argmax(1) == ternkit.load("default").logits(ids).argmax(1)) >= 0.95


@pytest.mark.parametrize("kind", ["Q2_0", "PQ2_0", "PTQ1_0", "Q4_0", "Q8_0", "F16", "F32"])
def test_other_types_hold_trits_exactly(ternary, tmp_path, kind):
    path = tmp_path / "model.gguf"
    assert ternkit.convert(ternary, path, to=f"gguf:{kind}").lossless and same_model(path, ternary)
    values = ggufs.contents(ternary, "llama")[1]["blk.1.attn_k.weight"]
    if kind in ggufs.PRISM:
        assert ggufs.PRISM[kind](values)[1] in path.read_bytes()
    else:
        tensor = tensors_of(path)["blk.1.attn_k.weight"]
        assert tensor.tensor_type.name == kind
        assert np.array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), values)


@pytest.mark.parametrize("storage", ["multiplying", "dividing", "latent"])
def test_bitnet_goes_to_i2_s(tmp_path, run, storage):
    folder = checkpoint(tmp_path, "bitnet", storage, dtype=torch.bfloat16, tie_word_embeddings=True)
    path = tmp_path / "model.gguf"
    packed = tmp_path / "model.nnmodel"
    outcome = run("convert", folder, path)
    assert "lossless" in outcome.out and "not in llama.cpp itself" in outcome.err
    ternkit.convert(folder, packed)
    assert same_model(path, packed) and open_source(path).origin["architecture"] == "bitnet-b1.58"
    assert ggufs.i2_s(open_source(packed).weights["blocks.1.attention.k.weight"].floats())[1] in path.read_bytes()


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"rope_theta": 1e4, "original_max_position_embeddings": 40}
MINICPM = {"architectures": ["MiniCPMForCausalLM"], "scale_emb": 3, "scale_depth": 0.5, "dim_model_base": 64}
NETWORKS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}, {}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}, {}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | ORIGINAL}, {}),
    "yarn": (
        "llama",
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "attention_factor": 0.9} | ORIGINAL},
        {},
    ),
    "bitnet": ("bitnet", {"hidden_act": "silu", "tie_word_embeddings": True}, {}),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_parameters": {"rope_type": "yarn", "factor": 4.0} | ORIGINAL}, {}),
    "minicpm": ("llama", {}, MINICPM | {"model_type": "minicpm"}),
    "gemma3": (
        "gemma3_text",
        {"head_dim": 32, "query_pre_attn_scalar": 32, "layer_types": ["sliding_attention", "full_attention"]},
        {},
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_llama_cpp_computes_the_same_network(tmp_path, name):
    family, options, config = NETWORKS[name]
    folder = checkpoint(tmp_path, family, "float", **options)
    path = tmp_path / "model.gguf"
    checkpoints.edit_json(folder / "config.json", **config)
    assert ternkit.convert(folder, path).lossless
    ids, logits = ggufs.llama_logits(path)
    for model in (folder, path):
        ternkit.convert(model, tmp_path / "f32.nnmodel", precision="f32")
        assert error(ternkit.load(tmp_path / "f32.nnmodel", activations="f32").logits(ids), logits) < 0.005  # f16 cache


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({}, "BF16"),
        ({"precision": "f16"}, "F16"),
        ({"precision": "i8"}, "Q8_0"),
        ({"precision": "i4"}, "Q4_0"),
        ({"to": "gguf:q8_0"}, "Q8_0"),
        ({"to": "gguf:q4_0"}, "Q4_0"),
    ],
)
def test_ordinary_model(tmp_path, options, kind):
    folder = checkpoint(tmp_path, storage="float", dtype=torch.bfloat16)
    path = tmp_path / "model.gguf"
    report = ternkit.convert(folder, path, **options)
    tensor = tensors_of(path)["blk.0.ffn_up.weight"]
    values = open_source(folder).weights["blocks.0.ffn.up.weight"]
    assert tensor.tensor_type.name == kind and report.lossless == (kind == "BF16")
    actual = error(gguf.dequantize(tensor.data, tensor.tensor_type), values.floats())
    assert actual == pytest.approx(report.errors.get("blocks.0.ffn.up.weight", 0), rel=1e-3) and actual < 0.1


def test_each_tensor_gets_a_type_that_holds_it(tmp_path, run):
    """The built-in model has rows of 256 and of 704 weights."""
    outcome = run("convert", "default", tmp_path / "model.gguf")
    assert "30 TQ2_0, 5 Q4_0" in outcome.err
    ids, logits = ggufs.llama_logits(tmp_path / "model.gguf")
    assert error(logits, ternkit.load("default").logits(ids)) < 0.05


def test_rounded_scales_are_reported(tmp_path):
    report = ternkit.convert(checkpoint(tmp_path, storage="dividing"), tmp_path / "model.gguf")
    assert not report.lossless and len(report.errors) == 14 and max(report.errors.values()) < 2**-11
    assert open_source(tmp_path / "model.gguf").spec.int8_inputs


def shrink(tensors):
    tensors["model.layers.1.mlp.up_proj.weight"] *= 1e-7


@pytest.mark.parametrize(
    ("family", "options", "kind", "words"),
    [
        ("bitnet", {}, "TQ2_0", "SiLU, and this model needs relu2; --to gguf:I2_S"),
        ("bitnet", {"group": 256}, "I2_S", "no other type will do"),
        ("bitnet", {"hidden_act": "silu"}, "TQ2_0", "has head tied, not table"),
        ("llama", {"hidden_act": "relu2"}, "F16", "has activation silu, not relu2"),
        (
            "llama",
            {"group": 128},
            "TQ1_0",
            "each 128 inputs, and TQ1_0 one for each 256; the nearest type that can is Q2_0",
        ),
        ("llama", {"group": 256}, "I2_S", "I2_S one for the tensor; the nearest type that can is TQ2_0"),
        ("llama", {"intermediate_size": 96}, "Q2_0", "no multiple of 64; the nearest type that can is Q4_0"),
        ("llama", {"edit": shrink}, "TQ2_0", "out of f16's range; the nearest type that can is F32"),
        ("llama", {"storage": "float"}, "TQ2_0", "not ternary, and TQ2_0 would ruin it; use --to gguf:Q4_0"),
        ("llama", {"storage": "dividing", "quantization": {"use_rms_norm": True}}, "I2_S", "no norm inside"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "beta_fast": 8} | ORIGINAL},
            "F32",
            "has beta_fast 32.0, not 8.0",
        ),
    ],
)
def test_refused(tmp_path, refused, family, options, kind, words):
    folder = checkpoint(tmp_path, family, **{key: value for key, value in options.items() if key != "edit"})
    checkpoints.edit_tensors(folder, options.get("edit", len))
    assert words in refused("convert", folder, tmp_path / "model.gguf", "--to", f"gguf:{kind}")


RULES = tokenizers.pre_tokenizers
GPT2 = RULES.ByteLevel(add_prefix_space=False)


@pytest.mark.parametrize(
    ("rules", "pre"),
    [
        (GPT2, "gpt-2"),
        (RULES.Sequence([RULES.Digits(individual_digits=True), GPT2]), "smollm"),
        (transformers.Qwen2Tokenizer().backend_tokenizer.pre_tokenizer, "stablelm2"),  # qwen2 without NFC
        (RULES.ByteLevel(add_prefix_space=True), None),
        (RULES.ByteLevel(add_prefix_space=False, use_regex=False), None),
    ],
)
def test_llama_cpp_gets_the_same_ids(ternary, tmp_path, refused, rules, pre):
    folder = shutil.copytree(ternary, tmp_path / "copy")
    path = tmp_path / "model.gguf"
    tokenizer = ggufs.trained_tokenizer(None)
    tokenizer.pre_tokenizer = rules
    tokenizer.save(str(folder / "tokenizer.json"))
    if not pre:
        assert "llama.cpp would split text otherwise" in refused("convert", folder, path)
        return
    ternkit.convert(folder, path)
    assert gguf.GGUFReader(path).fields["tokenizer.ggml.pre"].contents() == pre
    assert ggufs.llama_ids(path, HARD_TEXT) == tokenizer.encode(HARD_TEXT).ids


def test_sentencepiece_survives(ternary, tmp_path):
    keys, tensors = ggufs.contents(ternary, "llama")
    pieces, original = ggufs.sentencepiece_keys()
    path = tmp_path / "again.gguf"
    ternkit.convert(ggufs.write(tmp_path / "model.gguf", keys | pieces, tensors), path)
    kinds = gguf.GGUFReader(path).fields["tokenizer.ggml.token_type"].contents()
    assert kinds == pieces["tokenizer.ggml.token_type"]
    for text in (HARD_TEXT, ggufs.TEXT):
        assert ggufs.llama_ids(path, text) == [1, *original.encode(text)]


def test_model_without_a_tokenizer(tmp_path):
    checkpoints.save(tmp_path / "bare", "llama", "baked", group=16)
    assert ternkit.convert(tmp_path / "bare", tmp_path / "model.gguf", to="gguf:F32").lossless
    assert same_model(tmp_path / "model.gguf", tmp_path / "bare")
    llama("quantize", tmp_path / "model.gguf", tmp_path / "f16.gguf", "F16", 1)


@pytest.mark.parametrize("name", ["1bitllm", "falcon3", "trilm", "bonsai-ternary", "bonsai-binary", "bitcpm-8b"])
def test_family_comes_back(tmp_path_factory, tmp_path, name):
    pair = families.pair(name, tmp_path_factory)
    path = tmp_path / "model.gguf"
    report = ternkit.convert(pair.published, path)
    assert open_source(path).profile.param == "t1_58"
    assert report.lossless or name in ("1bitllm", "falcon3")  # their scales are no f16 numbers
    actual = ternkit.load(path, activations="f32").logits(checkpoints.IDS)
    assert error(actual, pair.expected()) < (1e-4 if report.lossless else 0.01)


def test_bonsai_keeps_its_size(tmp_path_factory, tmp_path):
    ternkit.convert(families.pair("bonsai-ternary", tmp_path_factory).published, tmp_path / "model.gguf")
    source = open_source(tmp_path / "model.gguf")
    assert source.origin["weights"] == "Q2_0" and source.weights["embedding"].scales.group == 128


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_embedding_model_comes_back(tmp_path, family):
    options = {"head_dim": 32, "tie_word_embeddings": True, "query_pre_attn_scalar": 32}
    folder = checkpoint(tmp_path, family, "latent", quantization={"use_rms_norm": True}, **options)
    checkpoints.edit_json(
        folder / "config.json", architectures=["Qwen3Model" if family == "qwen3" else "Gemma3TextModel"]
    )
    assert ternkit.convert(folder, tmp_path / "model.gguf").lossless
    actual, expected = (ternkit.load(path).embed([ggufs.TEXT[:50]]) for path in (tmp_path / "model.gguf", folder))
    assert np.array_equal(actual, expected)


@pytest.mark.slow
def test_real_model(smol_file, tmp_path):
    path = tmp_path / "smol.gguf"
    assert max(ternkit.convert(smol_file, path).errors.values(), default=0) < 1e-4
    assert ggufs.llama_ids(path, HARD_TEXT) == transformers.AutoTokenizer.from_pretrained(SMOL).encode(HARD_TEXT)
    ids, logits = ggufs.llama_logits(path)
    assert error(logits, ternkit.load(smol_file, activations="f32").logits(ids)) < 0.05


def test_verify_asks_llama_cpp(ternary, tmp_path, run, monkeypatch):
    ggufs.need_llama("results")
    ggufs.hide_library(monkeypatch)
    keys, tensors = ggufs.contents(ternary, "llama")
    path = tmp_path / "model.gguf"

    def findings(status):
        lines = run("verify", path, path, status=status).out.partition("against llama.cpp")[2]
        return " ".join(lines.split())

    pieces = ggufs.sentencepiece_keys()[0]
    for more, ids in (
        ({"tokenizer.ggml.pre": "qwen2"}, "same"),
        (pieces | {"tokenizer.ggml.add_space_prefix": False}, "same"),
        (pieces, "not checked llama.cpp: it puts a space after '<user>'"),
    ):
        ggufs.write(path, keys | more, tensors)
        found = findings(0)
        assert f"token ids {ids}" in found and "logits close" in found
    ggufs.write(path, keys, tensors)
    monkeypatch.setattr("ternkit_gguf._layout.Layout.rows", lambda *_: None)  # a faulty importer
    assert "logits differs" in findings(1)
    monkeypatch.setenv("PATH", "")
    assert "not checked llama-tokenize is not on PATH" in findings(0)


def test_verify_says_what_llama_cpp_cannot_check(tmp_path, run, monkeypatch):
    ggufs.need_llama("tokenize")
    ggufs.hide_library(monkeypatch)
    folder = checkpoint(tmp_path, "bitnet", "multiplying", tie_word_embeddings=True)
    ternkit.convert(folder, tmp_path / "model.gguf")
    found = run("verify", tmp_path / "model.gguf", tmp_path / "model.gguf").out
    assert "llama-tokenize failed" in found and "logits         not checked" in found
