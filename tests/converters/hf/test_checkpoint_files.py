"""A checkpoint's files as people save them, their limits, and config keys as transformers reads them."""

import json
import os
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
import transformers

import checkpoints
import small_checkpoints as small
import ternkit
from small_checkpoints import INDEX, WEIGHTS, as_json
from support import error
from ternkit._files.safetensors import MAX_HEADERS
from ternkit._plugins.importing import open_source
from ternkit_hf import _families, _folder, _quantization

PACKED = {"quant_method": "bitnet", "linear_class": "autobitlinear"}
CONFIG = {"model_type": "llama", "hidden_act": "relu2", "rope_scaling": {"rope_type": "linear", "factor": 2}}
FILES = small.checkpoint(storage="packed", quantization_config=PACKED, **CONFIG) | small.text_files()
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 1234\n" % (64 * b"0")


def with_keys(files, name="config.json", **keys):
    return files | {name: as_json(json.loads(files[name]) | keys)}


def with_tensors(files, **tensors):
    return files | {WEIGHTS: safetensors.numpy.save(safetensors.numpy.load(files[WEIGHTS]) | tensors)}


def renamed(files, rename):
    return {rename(name): data for name, data in files.items()}


def texts_changed(files, change):
    return {name: data if name.endswith("safetensors") else change(data) for name, data in files.items()}


@pytest.fixture
def reason(tmp_path, refused):
    return lambda files: refused("convert", small.write(files, tmp_path), tmp_path / "m.nnmodel")


@pytest.mark.parametrize(
    "files",
    [
        texts_changed(FILES, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")),
        {name: data.replace(b"\n", b"\n\n") + b"\n" if name.endswith("json") else data for name, data in FILES.items()},
        renamed(FILES, str.upper),
        FILES | {"config.json": FILES["config.json"].upper()},
        renamed(FILES, lambda name: name.replace(WEIGHTS, "模型 1.safetensors"))
        | {"._模型 1.safetensors": b"\0\5\26\7"},
        FILES | {INDEX: b"left over"},
    ],
    ids=["bom-crlf", "blank-lines", "upper-names", "upper-config", "macos", "stale-index"],
)
def test_other_ways_to_save_give_the_same_model(files, tmp_path):
    for name, content in (("plain", FILES), ("我的 模型 [1]", files)):
        ternkit.convert(small.write(content, tmp_path / name), tmp_path / f"{name}.nnmodel")
    assert len({path.read_bytes() for path in tmp_path.glob("*.nnmodel")}) == 1


@pytest.mark.parametrize("name", [*FILES, "tokenizer.model"])
def test_git_lfs_pointers(name, reason):
    files = small.checkpoint() if name == "tokenizer.model" else FILES
    assert f"{name}: it is a Git LFS pointer; run `git lfs pull`" in reason(files | {name: POINTER})


def header(**entries):
    text = json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text


def index(*shards):
    return {"config.json": FILES["config.json"], INDEX: as_json({"weight_map": dict(zip(shards, shards, strict=True))})}


def skipping(*entries):
    return with_keys(FILES, quantization_config=PACKED | {"modules_to_not_convert": entries})


_SCALE = "model.layers.0.mlp.up_proj.weight_scale"
_FLOAT = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}
_PLAIN = small.checkpoint("LlamaForCausalLM", "float", quantization_config=PACKED | {"quantization_mode": "online"})
REFUSED = {
    "save the file as UTF-8": FILES | {"config.json": FILES["config.json"].decode().encode("utf-16")},
    "config.json: it is not valid JSON": FILES | {"config.json": b""},
    "Expected `object`, got `array`": FILES | {"config.json": b"[]"},
    "surrogates not allowed": with_keys(FILES, "tokenizer_config.json", bos_token="\ud800"),
    "config.json is missing": {WEIGHTS: FILES[WEIGHTS]},
    "tokenizer.json is missing": small.checkpoint() | {"tokenizer.json/a": b""},
    "eos_token_id": with_keys(FILES, eos_token_id=1 << 64),
    "most ids below its largest one have no token": FILES
    | {"tokenizer.json": FILES["tokenizer.json"].replace(b": 7", b": 4000000000")},
    "the same id": FILES | {"tokenizer.json": FILES["tokenizer.json"].replace(b": 7", b": 6")},
    "a shard that is no .safetensors file": index("pytorch_model.bin"),
    "is in two shards": index("a.safetensors", "b.safetensors")
    | dict.fromkeys(["a.safetensors", "b.safetensors"], FILES[WEIGHTS]),
    "invalid offset": FILES | {WEIGHTS: header(a=_FLOAT, b=_FLOAT) + bytes(4)},
    "not fully covered": FILES | {WEIGHTS: FILES[WEIGHTS] + bytes(4)},
    "it ends inside its header": FILES | {WEIGHTS: FILES[WEIGHTS][:99]},
    "values of shape (0,)": with_tensors(
        small.checkpoint(storage="packed", quantization_config=PACKED), **{_SCALE: np.zeros(0, "f4")}
    ),
    "values of type F64": with_tensors(_PLAIN, **{"model.norm.weight": np.ones(16)}),
    "nested more than 32 deep": with_keys(FILES, a=json.loads("[" * 32 + "]" * 32)),
    "its JSON is nested": FILES | {"config.json": b"[" * 1000000},
    "it has 1,001 shards": index(*(f"{number}.safetensors" for number in range(_folder.MAX_SHARDS + 1))),
    "'(.*)*x' in modules_to_not_convert is too involved": skipping("(.*)*x"),
    "'.*.*.*x' in modules_to_not_convert is too involved": skipping(".*.*.*x"),
    "(.|.)x' in modules_to_not_convert is too involved": skipping("(.|.)" * 30 + "x"),
    "(((' in modules_to_not_convert is too involved": skipping("(" * 5000),
    "more than 8 patterns": skipping(*(f"{number}.*" for number in range(_quantization.MAX_PATTERNS + 1))),
    "bidirectional attention": with_keys(FILES, is_causal=False),
    "layers with settings of their own": with_keys(FILES, per_layer_config={"0": {"rms_norm_eps": 1}}),
    "another name for the weights": with_keys(FILES, transformers_weights="other.safetensors"),
    "model_type llama, not granite": with_keys(FILES, model_type="granite"),
    "RoPE by type of layer": with_keys(FILES, rope_scaling={"full_attention": {"rope_theta": 5}}),
    "num_key_value_heads": with_keys(FILES, num_key_value_heads=0),
    "max_position_embeddings": with_keys(FILES, max_position_embeddings=10**400),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message, reason):
    assert message in reason(REFUSED[message])


def test_names_that_differ_only_in_case(tmp_path, reason):
    small.write({"Config.json": FILES["config.json"]}, tmp_path)
    if (tmp_path / "config.json").exists():
        pytest.skip("this file system ignores case")
    assert "differ only in case" in reason({"CONFIG.JSON": FILES["config.json"]})


@pytest.mark.parametrize(
    ("name", "limit"),
    [("config.json", _folder.MAX_TEXT), ("tokenizer.json", _folder.MAX_TOKENIZER), (WEIGHTS, MAX_HEADERS)],
)
def test_large_files_are_refused_unread(name, limit, tmp_path):
    small.write(FILES | {name: (limit + 1).to_bytes(8, "little")}, tmp_path)
    os.truncate(tmp_path / name, limit + 9)
    tracemalloc.start()
    with pytest.raises(ternkit.TernkitError, match=f"{name}: .* {limit >> 20} MiB"):
        open_source(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < limit / 4


def test_the_limit_on_tensors(monkeypatch, reason):
    monkeypatch.setattr("ternkit._files.safetensors.MAX_TENSORS", 11)  # each shard has fewer
    assert "more than 11 tensors" in reason(small.sharded(small.checkpoint()))


def test_an_adapter_is_not_left_out_silently(tmp_path, run):
    assert "adapter" in run("inspect", small.write(FILES | {"adapter_config.json": b"{}"}, tmp_path)).err


_YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"rope_scaling": {}, "rope_parameters": _YARN | {"rope_theta": 100.0}}),
        (
            "llama",
            {"rope_scaling": _YARN | {"original_max_position_embeddings": 32}, "original_max_position_embeddings": 8},
        ),
        (
            "qwen3",
            {
                "use_sliding_window": True,
                "sliding_window": None,
                "max_window_layers": 0,
                "max_position_embeddings": 5000,
            },
        ),
        ("bitnet", {"num_key_value_heads": None}),
        (
            "gemma3_text",
            {
                "layer_types": ["full_attention"],
                "rope_parameters": {"full_attention": {"rope_theta": 100.0}},
                "rope_scaling": {"rope_type": "linear", "factor": 2.0},
            },
        ),
    ],
)
def test_keys_are_read_as_in_transformers(family, keys, tmp_path):
    config = transformers.AutoConfig.for_model(family)
    architecture = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__
    small.write(small.checkpoint(architecture, "float", model_type=family, **keys), tmp_path)
    ternkit.convert(tmp_path, tmp_path / "m.nnmodel", precision="f32")
    ids = np.arange(24) % 7
    ours = open_source(tmp_path)
    actual = ternkit.load(tmp_path / "m.nnmodel", activations="f32").logits(ids)
    assert error(actual, checkpoints.logits(tmp_path, False, ids)) < 1e-4
    assert ours.spec.context == keys.get("max_position_embeddings", 32)
    assert ours.text.stop_ids == tuple(filter(None, [config.eos_token_id]))


@pytest.mark.parametrize("family", [family.model_type for family in _families.WRITTEN])
def test_defaults_are_those_of_transformers(family):
    from ternkit_hf._config import Config

    sizes = {"vocab_size": 8, "hidden_size": 1280, "intermediate_size": 8, "num_hidden_layers": 7}
    sizes |= {"num_attention_heads": 160}
    spelled_out = transformers.AutoConfig.for_model(family, **sizes).to_dict()
    assert Config({"model_type": family, **sizes}).spec == Config(spelled_out).spec


def test_skipped_modules_are_those_of_transformers():
    from transformers.quantizers.quantizers_utils import should_convert_module

    modules = ["lm_head", *(f"model.layers.{number}.mlp.{name}_proj" for number in (1, 10) for name in ("up", "down"))]
    entries = ["", "head", "model", "model.", "model.lay", "layers.1", "model.layers.1", "model.layers.1.", "p_proj"]
    for entry in [*entries, r".*\.(up|gate)_proj", r"model\.layers\.\d+\.mlp\.up", "^lm_head$", "model.layers.1.*"]:
        skipped = _quantization.Quantization(modules_to_not_convert=[entry]).skips()
        assert [skipped(name) for name in modules] == [not should_convert_module(name, [entry]) for name in modules]


@pytest.mark.parametrize(
    "beside",
    [
        {"tokenizer_config.json": {"added_tokens_decoder": {"8": {"content": "<|end|>", "special": True}}}},
        {"tokenizer_config.json": {"eos_token": "<s>"}, "special_tokens_map.json": {"eos_token": "\u2581a"}},
        {"added_tokens.json": {"<|end|>": 8}},
    ],
)
def test_the_files_beside_tokenizer_json_count_as_in_transformers(beside, tmp_path):
    files = {"tokenizer.json": small.tokenizer_json()} | {name: as_json(content) for name, content in beside.items()}
    small.write(small.checkpoint(model_type="llama") | files, tmp_path)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    text = "ab<|end|>\u2581ab"
    assert ternkit.load(tmp_path).tokenizer.encode(text) == theirs.encode(text)
    assert open_source(tmp_path).text.special_tokens == theirs.special_tokens_map
