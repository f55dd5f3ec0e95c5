"""A Hugging Face folder, a single .safetensors or a state dict, with its files joined into one input."""

import contextlib
import json
import re
import shutil

import msgspec
import numpy as np
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2

import small_checkpoints as small
import ternkit
from mutations import changed, damaged
from small_checkpoints import as_json, checkpoint

_FILE = re.compile(rb"\n==> ((?:1_Pooling/)?[a-zA-Z][\w.-]{0,40}) <==\n")
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8, "mscale": 1, "mscale_all_dim": 2}
_LONGROPE = {"type": "longrope", "short_factor": [1, 2, 3, 4], "long_factor": [2, 3, 4, 5]}
_LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
_BITNET = {"quant_method": "bitnet", "modules_to_not_convert": ["lm_head", r"model\.x.*"], "use_rms_norm": True}
_MULTIPLYING = {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "offline"}
_LAYER_ROPES = {"full_attention": {"rope_type": "linear", "factor": 2}, "sliding_attention": {"rope_theta": 100}}
_HYBRID = {"num_hidden_layers": 2, "full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
_HYBRID |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_conv_kernel_dim": 4}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_WINDOW = {"layer_types": ["sliding_attention"], "sliding_window": 4, "partial_rotary_factor": 0.5}
_ROTATION = {
    "schema_version": 2,
    "kind": "hadamard-weight-fold",
    "status": "requires-matching-runtime",
    "transform": {"name": "normalized-signed-sylvester-walsh-hadamard", "block_size": 8, "sign_mode": "explicit"},
    "signs": {"16": [1, -1] * 8},
    "tensors": [
        {"name": "model.embed_tokens.weight", "axis": -1, "role": "inverse-after-lookup"},
        {"name": "model.layers.1.self_attn.q_proj.weight", "axis": -1},
    ],
}
# Keys that a mutation adds to a JSON file.
_KEYS = [
    *({"rope_scaling": rope} for rope in (_YARN, _LONGROPE, _LLAMA3, {"type": "dynamic"})),
    *(
        {"quantization_config": kind}
        for kind in (_BITNET, _MULTIPLYING, _MULTIPLYING | {"quantization_mode": "online"})
    ),
    {"rope_theta": 100, "original_max_position_embeddings": 16, "partial_rotary_factor": 1.0},
    {"tie_word_embeddings": True, "attention_bias": False, "rms_norm_eps": 1e-6, "hidden_act": "relu2"},
    {"ternkit_int8_inputs": {"modules_to_not_convert": ["lm_head"]}, "is_bitnet_config": True},
    {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0, "layer_types": ["sliding_attention"]},
    {"model_type": "llama", "text_config": {"layer_types": []}, "eos_token_id": [1, 2]},
    {"chat_template": [{"name": "default", "template": "a"}], "pad_token": "b", "add_prefix_space": False},
]


def _joined(files):
    return b"".join(b"\n==> %s <==\n%s" % (name.encode(), data) for name, data in files.items())


def _split(data):
    parts = _FILE.split(data)
    return dict(zip(map(bytes.decode, parts[1::2]), parts[2::2], strict=True))


def seeds(folder):
    text = small.text_files()
    pieces = {
        "tokenizer.model": small.tokenizer_model(),
        "tokenizer_config.json": as_json({"legacy": False, "add_eos_token": True, "chat_template": small.TEMPLATE}),
        "special_tokens_map.json": as_json({"eos_token": "</s>"}),
        "added_tokens.json": as_json({"<pad>": 8}),
    }
    pooling = {"1_Pooling/config.json": as_json({"pooling_mode_lasttoken": True})}
    gemma = {"rope_parameters": _LAYER_ROPES, "sliding_window": 16, "query_pre_attn_scalar": 8}
    folders = [
        small.sharded(checkpoint(storage="float", rope_scaling=_LLAMA3)) | text,
        checkpoint(storage="packed", quantization_config=_BITNET),
        checkpoint("BitNetForCausalLM", "packed", quantization_config=_MULTIPLYING, attention_bias=True) | text,
        checkpoint("BitnetForCausalLM", "float", "model.inner_attn_ln", model_type="llama", weight_bits=1) | pieces,
        checkpoint("Qwen3ForCausalLM", "mlx", quantization={"bits": 2}, rope_parameters=_YARN),
        checkpoint("MiniCPMForCausalLM", rope_scaling=_LONGROPE, scale_emb=12, scale_depth=1.4, dim_model_base=8)
        | {"tokenizer.model": small.tokenizer_model(unigram=True)},
        checkpoint("GraniteForCausalLM", logits_scaling=4, attention_multiplier=0.3, embedding_multiplier=12),
        checkpoint("Gemma3TextModel", "float", "q_proj.norm.weight", **gemma) | text | pooling,
        checkpoint("Qwen3_5ForCausalLM", **_HYBRID) | {"hadamard_packing.json": as_json(_ROTATION)},
        checkpoint("Qwen3MoeForCausalLM", "mlx", quantization={"bits": 2}, mlp_only_layers=[], **_EXPERTS),
        checkpoint("MapleForCausalLM", **_EXPERTS, **_WINDOW),
        checkpoint("Phi3ForCausalLM", rope_scaling=_LONGROPE, original_max_position_embeddings=8, sliding_window=4),
        checkpoint("SmolLM3ForCausalLM", no_rope_layers=[0], use_sliding_window=True, sliding_window=4),
        checkpoint("GPT2LMHeadModel", "float", n_inner=16),
        small.single_file(folder),
        small.state_dict(),
    ]
    return [_joined(files) for files in folders]


def check(data, folder):
    shutil.rmtree(folder := folder / "case", ignore_errors=True)
    (source := folder / "in").mkdir(parents=True)
    small.write(files := _split(data), source)
    source = source / "single.safetensors" if "single.safetensors" in files else source
    model = ternkit.load(source, "cpu", threads=1)
    with np.errstate(all="ignore"):  # finite weights can still overflow
        model.embed([[0, 1]])
    with contextlib.suppress(ternkit.TernkitError):  # it may have no tokenizer
        model.tokenizer.decode(model.tokenizer.encode("ab a</s> 中"))
    if len(data) % 3 == 0:
        to = ("nnmodel", "safetensors", "hf")[len(data) // 3 % 3]
        ternkit.convert(source, folder / ("out" if to == "hf" else f"out.{to}"), to=to)


def mutate(data, rng):
    if not (files := _split(data)):
        return data
    name = rng.choice([*files, *{"config.json"} & set(files)])
    kinds = {"json": _json, "safetensors": _safetensors, "model": _sentencepiece}
    if rng.random() < 0.04:
        files[rng.choice([name.upper(), "other", *small.text_files()])] = files.pop(name)
    else:
        # What an earlier mutation has broken no longer parses.
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, OverflowError, DecodeError):
            files[name] = kinds.get(name.rpartition(".")[2], damaged)(files[name], rng)
    return _joined(files)


def _json(data, rng):
    content = json.loads(data)
    if rng.random() < 0.3:
        keys = rng.choice(_KEYS)
        return as_json(content | (keys if rng.random() < 0.5 else changed(keys, rng)))
    return as_json(changed(content, rng))


def _safetensors(data, rng):
    """Changes the description or one tensor, and keeps the offsets right."""
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    metadata = header.pop("__metadata__", {})
    payloads = {name: data[end:][slice(*entry["data_offsets"])] for name, entry in header.items()}
    name = rng.choice(list(header))
    choice = rng.randrange(6)
    if choice < 2 and "ternkit" in metadata:
        metadata["ternkit"] = json.dumps(changed(json.loads(metadata["ternkit"]), rng))
    elif choice < 2 and (name := "ternkit._extra_state") in header:
        payloads[name] = msgspec.msgpack.encode(changed(msgspec.msgpack.decode(payloads[name]), rng))
        header[name]["shape"] = [len(payloads[name])]
    elif choice == 2:
        header[other := rng.choice([f"{name}_scale", "lm_head.weight", name.upper()])] = dict(header[name])
        payloads[other] = payloads.pop(name) if rng.random() < 0.5 else payloads[name]
    elif choice == 3:
        dtype, size = rng.choice([("F32", 4), ("F16", 2), ("BF16", 2), ("U8", 1), ("U32", 4), ("F64", 8), ("BOOL", 1)])
        shape = rng.choice([header[name]["shape"]] * 4 + [[], [0], [1], [1, 1], [16, 1], [0, 16], [1, 16, 16]])
        header[name] = {"dtype": dtype, "shape": shape}
        count = min(size * int(np.prod(shape)), 4096)
        payloads[name] = (payloads[name] * 16).ljust(count, b"\0")[:count]
    else:  # zeros, the smallest and largest numbers, infinity, NaN
        name = rng.choice(list(header))
        pattern = rng.choice(
            [b"\0\0", b"\1\0", b"\xff\x7b", b"\x7f\x7f", b"\x80\x7f", b"\0\x7c", b"\x81\xff", b"\x7f\xff"]
        )
        count = rng.choice([min(4, len(payloads[name])), len(payloads[name])])
        payloads[name] = (pattern * count)[:count] + payloads[name][count:]
    entries = {"__metadata__": metadata}
    start = 0
    for name, payload in payloads.items():
        entries[name] = header[name] | {"data_offsets": [start, start := start + len(payload)]}
    text = json.dumps(changed(entries, rng) if rng.random() < 0.1 else entries).encode()
    return len(text).to_bytes(8, "little") + text + b"".join(payloads.values())


def _sentencepiece(data, rng):
    model = sentencepiece_model_pb2.ModelProto.FromString(data)
    piece = rng.choice(model.pieces)
    trainer = model.trainer_spec
    rules = model.normalizer_spec
    table = rng.choice([4, 8, 1024, 1 << 31]).to_bytes(4, "little") + rng.choice([bytes, rng.randbytes])(1024) + b"a\0"
    message, field, values = rng.choice(
        [
            (piece, "piece", ["", "\0", " ", "<0x41>", "(", "a" * 2000, "a", "中"]),
            (piece, "type", range(1, 7)),
            (piece, "score", [0, 1e38, np.inf, np.nan]),
            (trainer, "model_type", range(1, 5)),
            (trainer, rng.choice(["bos_id", "eos_id"]), [-2, 0, 8, (1 << 31) - 1]),
            (trainer, rng.choice(["byte_fallback", "treat_whitespace_as_suffix"]), [True]),
            (rules, rng.choice(["add_dummy_prefix", "remove_extra_whitespaces", "escape_whitespaces"]), [False]),
            (rules, "precompiled_charsmap", [table, table[:3]]),
        ]
    )
    setattr(message, field, rng.choice(values))
    return model.SerializeToString()
