"""GGUF files written from transformers' checkpoints with the `gguf` library, and llama.cpp's answers about them."""

import importlib.util
import io
import json
import platform
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import sentencepiece
import tokenizers
from safetensors.numpy import load_file

from support import need, need_program

# Whole blocks of every type, with two blocks in the rows of the down projection.
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = (
    "JSON (JavaScript Object Notation) is a subset of the syntax, used as a lightweight data interchange format."
    " It exposes an API familiar to users of the standard library: 12345 objects, encoding and decoding!"
)
HARD_TEXT = "I'LL pay 1234567.89 for 東京 🙂👍🏽!!\n\n\tdef f(x):\r\n    return x**2  # it's `ok`?\n   Größe  "
Type = gguf.GGMLQuantizationType


def need_llama(program):
    if platform.machine() != "x86_64" and not shutil.which(f"llama-{program}"):
        pytest.skip("needs llama.cpp, which CI installs on x86-64 only")
    need_program(f"llama-{program}")


def llama(program, *arguments, stdin=b""):
    need_llama(program)
    done = subprocess.run([f"llama-{program}", *map(str, arguments)], input=stdin, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout


def llama_ids(path, text):
    return json.loads(llama("tokenize", "-m", path, "--ids", "--no-escape", "--stdin", stdin=text.encode()))


def llama_logits(path, *options, text=TEXT):
    """The ids of a text, and the logits after each. A build with BLAS multiplies batches of 32 or more in floats."""
    results = path.with_name("results.bin")
    llama("results", "-m", path, "-p", text, "-o", results, "-c", 256, "-t", 1, "-fa", "off", "-dev", "none", *options)
    tensors = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(results).tensors}
    return tensors["tokens"], tensors["logits"].reshape(len(tensors["tokens"]), -1)


def need_library():
    """llama-cpp-python is compiled when it is installed, so it is in no extra. `.ci/run` installs it."""
    need(importlib.util.find_spec("llama_cpp"), "llama-cpp-python 0.3.38 or later")


def hide_library(monkeypatch):
    """Makes `verify` ask llama.cpp's programs."""
    monkeypatch.setattr("ternkit_gguf._oracle._library_version", lambda: ())


def library_logits(path, ids, context=None, lora_path=None):
    """The logits after each id, from llama-cpp-python with a cache of f32."""
    need_library()
    import llama_cpp

    options = {"n_threads": 1, "n_threads_batch": 1, "type_k": Type.F32, "type_v": Type.F32, "verbose": False}
    model = llama_cpp.Llama(str(path), n_ctx=context or len(ids), logits_all=True, lora_path=lora_path, **options)
    model.eval([int(token) for token in ids])
    logits = model.scores[: len(ids)].copy()
    model.close()
    return logits


def contents(folder, architecture):
    """The keys and f32 tensors that llama.cpp's converter makes of a checkpoint of floats."""
    config = json.loads((folder / "config.json").read_text())
    heads = config["num_attention_heads"]
    layers = config["num_hidden_layers"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    sizes = {
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "block_count": layers,
        "attention.head_count": heads,
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": config["rope_parameters"].get("full_attention", config["rope_parameters"])["rope_theta"],
    }
    keys = {"general.architecture": architecture} | {f"{architecture}.{key}": value for key, value in sizes.items()}
    if (folder / "tokenizer.json").exists():
        keys |= tokenizer_keys(json.loads((folder / "tokenizer.json").read_text()), config["vocab_size"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.partition("-")[0].upper()], layers)
    tensors = {}
    for name, values in load_file(folder / "model.safetensors").items():
        if architecture in ("llama", "minicpm") and (".q_proj." in name or ".k_proj." in name):
            values = values.reshape(-1, 2, head_dim // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            values = values + 1
        name = name.replace("attn_sub_norm", "inner_attn_ln").replace("ffn_sub_norm", "ffn_layernorm")
        tensors[names.get_name(name, (".weight", ".bias"))] = values.astype(np.float32)
    return keys, tensors


def tokenizer_keys(tokenizer, rows):
    vocabulary = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    added = {token["id"] for token in tokenizer["added_tokens"]}
    padding = range(len(vocabulary), rows)
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": sorted(vocabulary, key=vocabulary.get) + [f"[PAD{index}]" for index in padding],
        "token_type": [3 if index in added else 1 for index in range(len(vocabulary))] + [5] * len(padding),
        "merges": [" ".join(pair) for pair in tokenizer["model"]["merges"]],
        "bos_token_id": 0,
        "eos_token_id": 1,
        "add_bos_token": True,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def split(pattern):
    return tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")


def trained_tokenizer(splitter):
    """Byte-level, with room for its merges to cover HARD_TEXT."""
    rules = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    as_bytes = rules.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = rules.Sequence([splitter, as_bytes]) if splitter else as_bytes
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=331,
        special_tokens=["<s>", "</s>", "<|eot_id|>"],
        initial_alphabet=rules.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([HARD_TEXT], trainer)
    return tokenizer


def sentencepiece_keys():
    """The keys of a tokenizer trained as Llama's was, and that tokenizer."""
    data = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT]),
        model_writer=data,
        model_type="bpe",
        vocab_size=331,
        byte_fallback=True,
        user_defined_symbols=["<user>"],
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=data.getvalue())
    ids = range(331)
    keys = dict.fromkeys(["pre", "merges", "bos_token_id", "eos_token_id", "add_bos_token"]) | {
        "model": "llama",
        "tokens": [model.id_to_piece(index) for index in ids],
        "scores": [model.get_score(index) for index in ids],
        "token_type": [2, 3, 3, 4] + [6 if model.is_byte(index) else 1 for index in ids[4:]],
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}, model


def write(path, keys, tensors):
    """A tensor is an array, or (type, shape, bytes). Keys and tensors of None are left out."""
    writer = gguf.GGUFWriter(path, keys["general.architecture"])
    for key, value in keys.items():
        if value is not None and key != "general.architecture":
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            kind, shape, data = tensor
            writer.add_tensor(name, np.frombuffer(bytes(data), np.int8), shape, kind)
        elif tensor is not None:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def stored(tensors, encode, tables=False):
    """With each projection's floats replaced by `encode(floats)`, a type and bytes."""
    chosen = {name: values for name, values in tensors.items() if values.ndim == 2 and (tables or "blk." in name)}
    encoded = {name: encode(values) for name, values in chosen.items()}
    return tensors | {name: (kind, chosen[name].shape, data) for name, (kind, data) in encoded.items()}


def i2_s(values):
    """The published layout, as are the next two from the formats' descriptions and not from ternkit's code."""
    a, b, c, d = (np.sign(values) + 1).astype(np.uint8).reshape(-1, 4, 32).swapaxes(0, 1)
    return 36, (a << 6 | b << 4 | c << 2 | d).tobytes() + np.abs(values).max().tobytes() + bytes(28)


def _blocks(values, size):
    blocks = values.reshape(-1, size)
    return (np.sign(blocks) + 1).astype(int), np.abs(blocks).max(1, keepdims=True).astype(np.float16).view(np.uint8)


def two_bit(kind, size):
    def encode(values):
        codes, scales = _blocks(values, size)
        return kind, np.hstack([scales, codes.reshape(len(codes), -1, 4) @ [1, 4, 16, 64]]).astype(np.uint8).tobytes()

    return encode


def ptq1_0(values):
    codes, scales = _blocks(values, 128)
    columns = [[*range(j, 80, 16)] for j in range(16)] + [[*range(j, 120, 8)] for j in range(80, 88)]
    columns += [[*range(j, 128, 2)] for j in (120, 121)]
    numbers = np.transpose([codes[:, digits] @ [81, 27, 9, 3, 1][: len(digits)] for digits in columns])
    return 143, np.hstack([np.ceil(numbers * 256 / 243), scales]).astype(np.uint8).tobytes()


PRISM = {"Q2_0": two_bit(42, 64), "Q2_0 (128)": two_bit(42, 128), "PQ2_0": two_bit(142, 128), "PTQ1_0": ptq1_0}


def _scaled_rows(values, scale_type):
    """Codes (rows, blocks, 64), and the bytes of each row's scale."""
    codes = (np.sign(values) + 1).astype(int).reshape(len(values), -1, 64)
    return codes, np.abs(values).max(1, keepdims=True).astype(scale_type).view(np.uint8)


def iq1_bn(values):
    codes, scales = _scaled_rows(values, np.float16)
    columns = [[*range(16 * i + 5 * k, 16 * i + 5 * k + 5)] for i in range(4) for k in range(3)] + [[15, 31, 47, 63]]
    numbers = np.stack([codes[..., digits] @ [1, 3, 9, 27, 81][: len(digits)] for digits in columns], -1)
    return 134, np.hstack([scales, np.ceil(numbers * 256 / 243).reshape(len(values), -1)]).astype(np.uint8).tobytes()


def iq2_bn(values):
    codes, scales = _scaled_rows(values, np.float32)
    data = np.einsum("rbpj,p->rbj", codes.reshape(len(values), -1, 4, 16), [1, 4, 16, 64])
    return 135, np.hstack([scales, data.reshape(len(values), -1)]).astype(np.uint8).tobytes()


def iq2_bn_r4(values):
    codes, scales = _scaled_rows(values, np.float32)
    groups = len(values) // 4
    data = np.einsum("grblpi,p->gblri", codes.reshape(groups, 4, -1, 4, 4, 4), [1, 4, 16, 64])
    return 335, np.hstack([scales.reshape(groups, -1), data.reshape(groups, -1)]).astype(np.uint8).tobytes()
