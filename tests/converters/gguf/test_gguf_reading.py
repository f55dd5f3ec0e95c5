"""GGUF files that ternkit did not write, against transformers, llama.cpp and the `gguf` library."""

import dataclasses
import hashlib
import json
import shutil

import gguf
import msgspec
import numpy as np
import pytest
import tokenizers
import torch
from transformers.integrations import bitnet

import checkpoints
import ggufs
import ternkit
from ggufs import HARD_TEXT, PRISM, SIZES, Type, llama
from support import error
from ternkit._model import language_of
from ternkit._plugins.importing import open_source
from ternkit_gguf import _codecs
from ternkit_gguf._exporter import write_model

IDS = checkpoints.IDS[:24]
TRITS = (np.frombuffer(hashlib.shake_128(b"trits").digest(2048), np.uint8) % 3).astype(np.int8).reshape(8, 256) - 1
# SHA-256 of what other quantisers make of TRITS * 0.375: ggml's quantize_row_q2_0_ref (October 2026), and each build
# of bitnet.cpp's quantize_i2_s (16da220). That project's Python converter agrees with x86.
UPSTREAM = {
    "Q2_0": "17a31ff5effa1b4a",
    "Q2_0 (128)": "0d3b6eef5ebd6378",  # from PrismML's fork (c85e97a)
    "x86": "97178e3230760ea9",
    "arm": "b1d23b5cfb0e8d86",
    "rows": "d521a00da703ce63",
}
# The same for TRITS with a scale of (row + 1) / 8, from ik_llama.cpp's quantisers (8337e4c).
IK_LLAMA = {"IQ1_BN": "e8da45b7804556eb", "IQ2_BN": "c663992a1ac36a71", "IQ2_BN_R4": "fa5a8449c5d6887f"}


def digest(data):
    return hashlib.sha256(bytes(data)).hexdigest()[:16]


def logits(path, ids=IDS):
    return ternkit.load(path, activations="f32").logits(ids)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Ternary checkpoints whose scales f16 holds, by family and by the inputs that share a scale."""
    folders = {}

    def folder(family="llama", group=None):
        if (family, group) not in folders:
            path = folders[family, group] = tmp_path_factory.mktemp(family)
            options = SIZES | ({"tie_word_embeddings": True} if family == "bitnet" else {"head_dim": 64})
            checkpoints.save(path, family, "baked", dtype=torch.float16, group=group, **options)
            checkpoints.add_tokenizer(path)
        return folders[family, group]

    return folder


@pytest.fixture
def edited(made, tmp_path):
    """A Llama file with other keys or tensors."""

    def write(keys=None, tensors=None, architecture="llama", name="model.gguf"):
        found = ggufs.contents(made("bitnet" if "bitnet" in architecture else "llama"), architecture)
        return ggufs.write(tmp_path / name, found[0] | (keys or {}), found[1] | (tensors or {}))

    return write


def same_trits(path, folder):
    ours = open_source(path)
    theirs = open_source(folder)
    for name in [name for name in theirs.weights if theirs.weights[name].scales]:
        tensor = ours.weights[name]
        expected = theirs.weights[name]
        assert tensor.precision == "t1_58" and np.array_equal(tensor.codes(), expected.codes()), name
        assert np.array_equal(tensor.scales.values, expected.scales.values), name
    return ours.profile.param == theirs.profile.param == "t1_58"


@pytest.mark.parametrize(("kind", "group"), [("TQ1_0", None), ("TQ2_0", 256), ("TQ2_0", 512), ("F16", 128)])
def test_quantised_by_llama_cpp(made, tmp_path, kind, group):
    floats = ggufs.write(tmp_path / "f32.gguf", *ggufs.contents(made(group=group), "llama"))
    path = tmp_path / "q.gguf"
    llama("quantize", floats, path, kind, 1)
    assert same_trits(path, made(group=group))
    tables = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, stored in (("embedding", tables["token_embd.weight"]), ("head.weight", tables["output.weight"])):
        assert stored.tensor_type.name == ("F16" if kind == "F16" else "Q4_K" if name == "embedding" else "Q6_K")
        assert np.array_equal(
            open_source(path).weights[name].floats(), gguf.dequantize(stored.data, stored.tensor_type)
        )
    ids, expected = ggufs.llama_logits(path)
    assert error(logits(path, ids), expected) < 0.06  # llama.cpp may round inputs to int8
    assert ternkit.convert(path, tmp_path / "out.nnmodel").lossless


def test_binary_bonsai_quantised_by_llama_cpp(made, tmp_path):
    keys, tensors = ggufs.contents(made("qwen3"), "qwen3")
    random = np.random.default_rng(0)
    for name, values in tensors.items():
        if values.ndim == 2:
            scales = random.integers(32, 96, (len(values), values.shape[1] // 128)).repeat(128, 1) / 1024
            tensors[name] = (random.choice([-1, 1], values.shape) * scales).astype(np.float32)
    floats = ggufs.write(tmp_path / "f32.gguf", keys, tensors)
    path = tmp_path / "q.gguf"
    llama("quantize", "--pure", floats, path, "Q1_0", 1)
    source = open_source(path)
    assert source.origin["weights"] == "Q1_0"
    for name, stored in (("embedding", "token_embd"), ("blocks.1.ffn.down.weight", "blk.1.ffn_down")):
        assert source.weights[name].scales.group == 128
        assert np.array_equal(source.weights[name].floats(), tensors[f"{stored}.weight"])
    ids, expected = ggufs.llama_logits(path)
    assert error(logits(path, ids), expected) < 0.05


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q5_0", "Q4_1", "Q5_1", "BF16", "F16"])
def test_other_types_keep_their_values(made, tmp_path, kind):
    keys, tensors = ggufs.contents(made(), "llama")
    random = np.random.default_rng(0)
    tensors = {name: values + random.normal(0, 0.1, values.shape).astype("f") for name, values in tensors.items()}
    stored = ggufs.stored(tensors, lambda values: (Type[kind], gguf.quantize(values, Type[kind])), tables=True)
    path = ggufs.write(tmp_path / "model.gguf", keys, stored)
    expected = gguf.dequantize(stored["blk.0.ffn_down.weight"][2], Type[kind])
    assert np.array_equal(open_source(path).weights["blocks.0.ffn.down.weight"].floats(), expected)
    assert ternkit.convert(path, tmp_path / "out.nnmodel").lossless == kind.endswith("_0")  # floats become i8


def test_bytes_equal_those_of_upstream_quantisers():
    values = TRITS * np.float32(0.375)
    assert digest(_codecs.Q2_0.encode(TRITS.reshape(-1, 64), np.full((32, 1), 0.375))) == UPSTREAM["Q2_0"]
    assert digest(ggufs.two_bit(42, 64)(values)[1]) == UPSTREAM["Q2_0"]
    assert digest(PRISM["PQ2_0"](values)[1]) == UPSTREAM["Q2_0 (128)"]  # the same blocks under another number
    assert digest(ggufs.i2_s(values)[1]) == UPSTREAM["x86"]


@pytest.mark.parametrize("layout", ["x86", "arm", "rows"])
def test_i2_s_layouts(made, tmp_path, monkeypatch, layout):
    def encode(values):
        data = _codecs.i2_s_layouts(values.shape[1])[layout].pack(np.sign(values).astype(np.int8).reshape(1, -1))
        return 36, data.tobytes() + np.abs(values).max().tobytes() + bytes(28)

    assert digest(encode(TRITS * np.float32(0.375))[1]) == UPSTREAM[layout]
    keys, tensors = ggufs.contents(made(), "llama")  # as Falcon's files are
    path = ggufs.write(tmp_path / "model.gguf", keys, ggufs.stored(tensors, encode))
    monkeypatch.setenv("TERNKIT_I2_S_LAYOUT", layout.upper())
    assert same_trits(path, made()) and open_source(path).spec.int8_inputs


@pytest.mark.parametrize("kind", IK_LLAMA)
def test_ik_llama_types(made, tmp_path, refused, kind):
    encode = getattr(ggufs, kind.lower())
    assert digest(encode(TRITS * np.arange(1, 9, dtype="f")[:, None] / 8)[1]) == IK_LLAMA[kind]
    keys, tensors = ggufs.contents(made(group=512), "llama")  # a scale for each row
    path = ggufs.write(tmp_path / "model.gguf", keys, ggufs.stored(tensors, encode))
    source = open_source(path)
    assert same_trits(path, made(group=512)) and source.origin["weights"] == kind and source.spec.int8_inputs

    number, data = encode(tensors[UP])
    ggufs.write(path, keys, tensors | {UP: (number, (512, 256), data[:-512])})  # as if its rows had no scales
    assert f"overlaps tensor {UP}" in refused("inspect", path)


def test_i2_s_runs_may_cross_rows(tmp_path):
    checkpoints.save(tmp_path, "llama", "baked", hidden_size=96, intermediate_size=200)
    keys, tensors = ggufs.contents(tmp_path, "llama")
    assert same_trits(ggufs.write(tmp_path / "model.gguf", keys, ggufs.stored(tensors, ggufs.i2_s)), tmp_path)


@pytest.mark.parametrize("kind", PRISM)
def test_ternary_bonsai(made, tmp_path, refused, kind):
    """Both layouts of type 42 load, and neither passes for the other when it is cut short."""
    keys, tensors = ggufs.contents(made("qwen3", 128), "qwen3")
    tensors["token_embd.weight"] = np.sign(tensors.pop("token_embd.weight")) / 8
    table = ggufs.stored({"token_embd.weight": tensors["token_embd.weight"]}, PRISM[kind], tables=True)
    path = ggufs.write(tmp_path / "model.gguf", keys, ggufs.stored(tensors, PRISM[kind]) | table)
    source = open_source(path)
    assert source.origin["weights"] == kind and same_trits(path, made("qwen3", 128))
    assert np.array_equal(source.weights["embedding"].floats(), tensors["token_embd.weight"])
    whole = path.read_bytes()
    for cut in (40, 331 * 4, len(whole) // 2):
        path.write_bytes(whole[:-cut])
        assert "truncated" in refused("convert", path, tmp_path / "out.nnmodel")


def test_q2_0_may_hold_two_and_negative_scales(edited):
    block = np.float16(-0.5).tobytes() + bytes([0b11_10_01_00] * 16)
    path = edited(tensors={"blk.0.ffn_up.weight": (42, (512, 256), block * 2048)})
    assert open_source(path).weights["blocks.0.ffn.up.weight"].floats()[-1, -4:].tolist() == [0.5, 0, -0.5, -1]
    block = np.float16(-0.5).tobytes() + bytes([0b01_10_01_00] * 16)
    path = edited(tensors={"blk.0.ffn_up.weight": (42, (512, 256), (bytes(18) + block * 3) * 512)})
    tensor = open_source(path).weights["blocks.0.ffn.up.weight"]
    assert tensor.scales.values.tolist() == [[0.5]] and tensor.floats()[0, 62:68].tolist() == [0, 0, 0.5, 0, -0.5, 0]


YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 40}
FAMILIES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}, {}),
    "qwen3": (
        "qwen3",
        {"head_dim": 16, "rope_parameters": YARN, "tie_word_embeddings": True},
        {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 40},
    ),
    "minicpm": (  # Granite is MiniCPM under other names, and transformers has it
        "granite",
        {
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.3,
            "logits_scaling": 4.0,
            "attention_multiplier": 12**-0.5,
        },
        {"embedding_scale": 3.0, "residual_scale": 0.3, "logit_scale": 4.0},
    ),
    "gemma3": (
        "gemma3_text",
        {"head_dim": 16, "query_pre_attn_scalar": 16, "num_hidden_layers": 7, "sliding_window": 32},
        {"attention.sliding_window": 32},
    ),
    "bitnet-b1.58": ("bitnet", {"tie_word_embeddings": True}, {}),
    "bitnet-25": ("bitnet", {"tie_word_embeddings": True}, {}),
    "bitnet": ("bitnet", {"tie_word_embeddings": True, "hidden_act": "silu"}, {}),
}


@pytest.mark.parametrize("architecture", FAMILIES)
def test_logits_match_transformers(tmp_path, architecture):
    family, options, more = FAMILIES[architecture]
    checkpoints.save(tmp_path, family, "baked", group=16, **options)
    keys, tensors = ggufs.contents(tmp_path, architecture)
    keys |= {f"{architecture}.{key}": value for key, value in more.items()}
    path = ggufs.write(tmp_path / "model.gguf", keys, tensors)
    assert error(logits(path), checkpoints.logits(tmp_path, False, IDS)) < 1e-4


def test_long_rope_and_multipliers_match_llama_cpp(made, tmp_path):
    keys, tensors = ggufs.contents(made(), "minicpm")  # with none of its three scales, as in old files
    keys |= {"minicpm.rope.scaling.type": "longrope", "minicpm.rope.scaling.attn_factor": 1.2}
    tensors |= {f"rope_factors_{kind}.weight": np.linspace(1, 9, 32, dtype="f") for kind in ("long", "short")}
    tensors |= {"blk.0.attn_v.scale": np.array([3], "f"), "blk.1.attn_q.scale": np.array([0.25], "f")}
    path = ggufs.write(tmp_path / "model.gguf", keys, tensors)
    ids, expected = ggufs.llama_logits(path)
    assert error(logits(path, ids), expected) < 0.003  # its cache is f16


@pytest.mark.parametrize(
    ("architecture", "rows", "key", "activation"),
    [
        ("bitnet", 128256, None, "relu2"),
        ("bitnet-b1.58", 128256, None, "relu2"),
        ("bitnet-b1.58", 32002, None, "silu"),
        ("bitnet", 331, "relu2", "relu2"),
    ],
)
def test_bitnet_activation(edited, architecture, rows, key, activation):
    keys = {"tokenizer.ggml.model": "no_vocab", f"{architecture}.hidden_activation": key}
    path = edited(keys, {"token_embd.weight": (Type.TQ1_0, (rows, 256), bytes(54 * rows))}, architecture)
    assert open_source(path).spec.activation == activation


@pytest.mark.parametrize("storage", ["I2_S", "latents"])
@pytest.mark.parametrize("architecture", ["qwen3", "gemma3"])
def test_bitnet_embedding(tmp_path, architecture, storage):
    """Named as Microsoft's converter names them: a norm in each projection, no head, and an EOS after the text."""
    options = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 8, "head_dim": 16}
    options["tie_word_embeddings"] = True
    if architecture == "gemma3":
        options |= {"query_pre_attn_scalar": 16, "layer_types": ["full_attention"] * 3}
    form = "baked" if storage == "I2_S" else "float"
    checkpoints.save(tmp_path, FAMILIES[architecture][0], form, **options)
    checkpoints.add_tokenizer(tmp_path)
    keys, tensors = ggufs.contents(tmp_path, architecture)
    keys |= {f"{architecture}.pooling_type": 1, "tokenizer.ggml.add_eos_token": True}  # the wrong pooling
    model = checkpoints.open_model(tmp_path).model
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 3)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            gain = torch.rand(layer.in_features) + 0.5
            tensors[f"{names.get_name(f'model.{name}')}_norm_in.weight"] = gain.numpy()
            layer.register_forward_pre_hook(lambda _, x, gain=gain: torch.rms_norm(x[0], gain.shape, gain, 1e-6))
            if storage == "latents":
                layer.weight.data = bitnet.WeightQuant.apply(layer.weight.data.half().float())
    encode = ggufs.i2_s if storage == "I2_S" else lambda values: (Type.F16, values.astype(np.float16).tobytes())
    path = ggufs.write(tmp_path / "model.gguf", keys, ggufs.stored(tensors, encode))
    ids = [*tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode("a JSON object").ids, 1]
    states = model(torch.tensor([ids])).last_hidden_state[0].detach().numpy()

    def embeds_as(file, state):
        return error(ternkit.load(file, activations="f32").embed(["a JSON object"])[0], state / np.linalg.norm(state))

    source = open_source(path)
    assert embeds_as(path, states[-1]) < 1e-4 and source.profile.param == "t1_58" and source.spec.int8_inputs
    # In a file of ternkit's own, the key is meant.
    mean = dataclasses.replace(source, spec=msgspec.structs.replace(source.spec, pooling="mean"))
    write_model(mean, tmp_path / "mean.gguf", None)
    assert embeds_as(tmp_path / "mean.gguf", states.mean(0)) < 1e-4


def test_mean_pooling_is_read_and_written(made, tmp_path):
    keys, tensors = ggufs.contents(made("qwen3"), "qwen3")
    path = ggufs.write(tmp_path / "model.gguf", keys | {"qwen3.pooling_type": 1}, tensors | {"output.weight": None})
    model = ternkit.load(path, activations="f32")
    ids = torch.tensor([model.tokenizer.encode("a JSON object")])
    mean = checkpoints.open_model(made("qwen3")).model(ids).last_hidden_state[0].mean(0).detach().numpy()
    assert error(model.embed(["a JSON object"])[0], mean / np.linalg.norm(mean)) < 1e-4
    ternkit.convert(path, tmp_path / "again.gguf")
    assert gguf.GGUFReader(tmp_path / "again.gguf").fields["qwen3.pooling_type"].contents() == gguf.PoolingType.MEAN


def test_published_bitnet_file_is_repaired(edited, tmp_path):
    """It names no pre-tokenizer, its template is wrong, and its only EOS is not the one that ends turns."""
    pattern = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    original = ggufs.trained_tokenizer(ggufs.split(pattern + r"|\s+(?!\S)|\s+"))
    keys = ggufs.tokenizer_keys(json.loads(original.to_str()), 331) | {"tokenizer.ggml.pre": None}
    keys["tokenizer.chat_template"] = "{{ 'Human: ' + messages[0].content + '\\n\\nBITNETAssistant: ' + eos_token }}"
    path = edited(keys, architecture="bitnet-b1.58")
    model = ternkit.load(path)
    assert model.tokenizer.encode(HARD_TEXT) == [0, *original.encode(HARD_TEXT).ids]
    assert model.tokenizer.decode(original.encode(HARD_TEXT).ids) == HARD_TEXT
    turns = [{"role": "system", "content": "Be brief. "}, {"role": "user", "content": "Hi"}]
    assert language_of(model).template().render(turns) == "System: Be brief.<|eot_id|>User: Hi<|eot_id|>Assistant: "
    assert open_source(path).text.stop_ids == (1, 2)


@pytest.mark.parametrize("pre", ["llama-bpe", "qwen2", "olmo", "smollm", "falcon", "dbrx", "default"])
def test_pre_tokenizers_match_llama_cpp(edited, pre):
    """The vocabulary was trained without any splitting, so its merges cross every boundary that a rule may set."""
    keys = ggufs.tokenizer_keys(json.loads(ggufs.trained_tokenizer(None).to_str()), 331)
    path = edited(keys | {"tokenizer.ggml.pre": pre})
    assert ternkit.load(path).tokenizer.encode(HARD_TEXT + "<|eot_id|>") == ggufs.llama_ids(
        path, HARD_TEXT + "<|eot_id|>"
    )


def test_sentencepiece_matches_its_library(edited):
    keys, original = ggufs.sentencepiece_keys()
    path = edited(keys)
    tokenizer = ternkit.load(path).tokenizer
    for text in (HARD_TEXT, ggufs.TEXT, "a<user>b"):
        assert tokenizer.encode(text) == [1, *original.encode(text)]
        assert tokenizer.decode(original.encode(text)) == text


def test_split_files_folders_and_other_names(edited, made, tmp_path, refused):
    folder = tmp_path / "parts"
    folder.mkdir()
    llama("gguf-split", "--split-max-tensors", 12, edited(name="sha256-1234"), folder / "m")
    for path in (tmp_path / "sha256-1234", edited(name="MODEL.GGUF"), folder, folder / "m-00002-of-00002.gguf"):
        assert same_trits(path, made())
    shutil.copy(tmp_path / "MODEL.GGUF", folder)
    assert "2 models (MODEL.GGUF, m-00001-of-00002.gguf)" in refused("inspect", folder)
    (folder / "m-00002-of-00002.gguf").unlink()
    assert "part m-00002-of-00002.gguf: No such file" in refused("inspect", folder / "m-00001-of-00002.gguf")


def test_hub(edited, monkeypatch, refused, tmp_path):
    path = edited()
    asked = []
    files = {"a/one-GGUF": ["README.md", "m.gguf", "mmproj-F16.gguf"], "a/two-gguf": ["m-Q2_0.gguf", "m-PQ2_0.gguf"]}

    class Hub:
        def __init__(self, repository, revision):
            self.repository = repository
            self.revision = revision
            self.files = files[repository]

        def fetch(self, name):
            asked.append((self.repository, name, self.revision))
            return path

    monkeypatch.setattr("ternkit_gguf._location.HubModel", Hub)
    for location, expected in {
        "a/one-GGUF": ("a/one-GGUF", "m.gguf", "main"),
        "a/two-gguf:q2_0": ("a/two-gguf", "m-Q2_0.gguf", "main"),
        "a/two-gguf/m-PQ2_0.gguf": ("a/two-gguf", "m-PQ2_0.gguf", "main"),
        "https://huggingface.co/a/one-GGUF/resolve/v2/m.gguf?download=true": ("a/one-GGUF", "m.gguf", "v2"),
    }.items():
        assert open_source(location).origin["format"] == "gguf" and asked.pop() == expected
    assert "m-PQ2_0.gguf, m-Q2_0.gguf" in refused("inspect", "a/two-gguf")
    assert "no file's name ends in F16" in refused("inspect", "a/two-gguf:F16")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    for mistyped in ("nothing.gguf", "a/nothing.gguf", "models/a/nothing.gguf"):
        assert "no such file" in refused("inspect", mistyped)
    assert not asked


UP = "blk.0.ffn_up.weight"
NAN_BLOCK = bytes(64) + np.float16("nan").tobytes()


@pytest.mark.parametrize(
    ("keys", "tensors", "words"),
    [
        ({"general.architecture": "qwen35moe"}, {}, "architecture 'qwen35moe' is not supported"),
        ({"llama.ssm.state_size": 128}, {}, "llama.ssm.state_size is not supported in architecture llama"),
        ({"llama.expert_count": 8}, {}, "llama.expert_count is not supported in architecture llama"),
        ({"general.architecture": "gpt2\n"}, {}, "architecture 'gpt2\\n' is not supported"),
        ({"llama.hidden_activation": "mish"}, {}, "activation 'mish'"),
        ({"llama.block_count": None}, {}, "block_count"),
        ({"llama.block_count": 4_000_000_000}, {}, "layers"),
        ({"llama.block_count": 3}, {}, "blk.2.attn_q.weight (and 8 more) is missing"),
        ({"llama.block_count": 1}, {}, "would be left unused"),
        ({"llama.attention.head_count": 0}, {}, "a size is 0"),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, "layers of different sizes"),
        ({"llama.feed_forward_length": 256}, {}, "has shape (512, 256), but the metadata implies (256, 256)"),
        ({"llama.rope.dimension_count": 32}, {}, "llama.rope.dimension_count is 32, and only 64"),
        ({"llama.rope.freq_base": float("nan")}, {}, "rope_base"),
        ({"llama.pooling_type": 2}, {}, "pooling_type 2"),
        ({"tokenizer.ggml.model": "bert"}, {}, "tokenizer 'bert'"),
        ({"tokenizer.ggml.pre": "command-r"}, {}, "pre-tokenizer 'command-r'"),
        ({"tokenizer.ggml.tokens": ["a"] * 331}, {}, "a token twice"),
        ({"tokenizer.ggml.tokens": ["a"]}, {}, "1 tokens, but an embedding of 331"),
        ({"tokenizer.ggml.merges": ["<|eot_id|> <|eot_id|>"]}, {}, "a merge"),
        ({"split.count": 2}, {}, "split model"),
        ({}, {"token_embd.weight": None}, "holds no model"),
        ({}, {"rope_freqs.weight": np.ones(3, "f")}, "3 RoPE factors"),
        ({}, {UP: np.full((512, 256), np.inf, "f")}, "NaN or infinity"),
        ({}, {UP: (99, (512, 256), bytes(64))}, "type 99 is unknown"),
        ({}, {UP: (Type.I8, (512, 256), bytes(512 * 256))}, "type I8 is not supported"),
        ({}, {UP: (Type.TQ2_0, (512, 256), NAN_BLOCK * 512)}, "a scale is NaN"),
        ({}, {UP: (Type.TQ2_0, (512, 256), (b"\xff" * 64 + b"\0<") * 512)}, "code 3"),
        ({}, {UP: (36, (512, 256), b"\xff" * 32768 + bytes(32))}, "code 3"),
        ({}, {UP: (Type.TQ2_0, (1 << 40, 1 << 40), bytes(66))}, "overlaps"),
        ({}, {UP: (Type.TQ2_0, (512, 100), bytes(66))}, "no whole blocks"),
        ({}, {UP: (42, (512, 256), bytes(40000))}, "fit neither"),
    ],
)
def test_refused(edited, refused, tmp_path, keys, tensors, words):
    assert words in refused("convert", edited(keys, tensors), tmp_path / "out.nnmodel")


def test_any_damage_to_the_header_is_an_error_of_ours(tmp_path):
    checkpoints.save(tmp_path, "qwen3", "baked", num_hidden_layers=1, head_dim=16)
    path = ggufs.write(tmp_path / "model.gguf", *ggufs.contents(tmp_path, "qwen3"))
    whole = path.read_bytes()
    size = gguf.GGUFReader(path).data_offset
    refusals = 0
    random = np.random.default_rng(0)
    for place, value in zip(random.integers(size, size=300), random.choice([0, 1, 10, 42, 128, 255], 300), strict=True):
        path.write_bytes(whole[:place] + bytes([value]) + whole[place + 1 :])
        try:
            dict(open_source(path).weights)
        except ternkit.TernkitError as refusal:
            refusals += 1
            assert "\n" not in str(refusal)
    assert refusals > 150
