"""A small checkpoint of each published family, beside a twin in a form that transformers computes.

The configs have the published keys and values, with the sizes shrunk. The weights are random.
"""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

import checkpoints
from checkpoints import IDS, SIZES, edit_json, edit_tensors

WIDE = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_hidden_layers": 2}
PACKED = {"quantization_config": {"quant_method": "bitnet"}, "is_bitnet_config": True}


@dataclass
class Pair:
    published: Path
    twin: Path

    def open_twin(self):
        model = transformers.AutoModelForCausalLM.from_pretrained(self.twin, dtype=torch.float32)
        return torch.nn.Module.float(model)

    @property
    def embeds(self):
        return "embedding" in self.published.parent.name

    def expected(self):
        """Logits, or an embedding model's states, with inputs unrounded."""
        model = self.open_twin()
        with torch.no_grad(), checkpoints.unrounded():
            return (model.model if self.embeds else model)(torch.tensor(IDS)[None])[0][0].numpy()


def _publish(twin, config, rename=lambda name: name):
    """Beside the twin, with a config written afresh."""
    folder = shutil.copytree(twin, twin.with_name("任意 name"))
    sizes = json.loads((twin / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({key: sizes[key] for key in SIZES} | config))
    tensors = load_file(twin / "model.safetensors")
    save_file({rename(name): tensor for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def _bake(tensors, cells, dtype, suffixes=("_proj.weight",), binary=False):
    """`cells` gives the rows and columns that share a scale, from a tensor's name and shape."""
    for name, weight in tensors.items():
        if name.endswith(suffixes):
            rows, cols = cells(name, *weight.shape)
            scales = (0.04 + 0.05 * torch.rand(len(weight) // rows, weight.shape[1] // cols)).to(dtype)
            trits = torch.where(weight < 0, -1, 1).to(dtype) if binary else (weight / 0.1).round().clamp(-1, 1)
            tensors[name] = trits * scales.repeat_interleave(rows, 0).repeat_interleave(cols, 1)


def _bitnet(twin, storage):
    settings = {"tie_word_embeddings": True, "rms_norm_eps": 1e-5, "rope_theta": 500000.0, "hidden_act": "relu2"}
    checkpoints.save(twin, "bitnet", storage, dtype=torch.bfloat16, **settings)
    quantization = {"quant_method": "bitnet", **checkpoints.QUANTIZATION[storage]}
    names = {"architectures": ["BitNetForCausalLM"], "model_type": "bitnet", "quantization_config": quantization}
    return _publish(twin, names | settings)


def _1bitllm(twin):
    settings = {"tie_word_embeddings": True, "rms_norm_eps": 1e-5, "rope_theta": 10000.0, "hidden_act": "silu"}
    checkpoints.save(twin, "bitnet", "latent", num_key_value_heads=6, **settings)
    names = {"architectures": ["BitnetForCausalLM"], "model_type": "llama", "weight_bits": 1, "input_bits": 8}
    return _publish(
        twin,
        names | settings,
        lambda name: name.replace("attn_sub_norm", "inner_attn_ln").replace("ffn_sub_norm", "ffn_layernorm"),
    )


def _packed_llama(twin, **settings):
    checkpoints.save(twin, "llama", "dividing", dtype=torch.bfloat16, **settings)
    return _publish(twin, {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **PACKED, **settings})


def _trilm(twin):
    """Three shards: o_proj and down_proj are cut by columns, the others by rows."""
    sizes = {"hidden_size": 144, "intermediate_size": 240, "num_key_value_heads": 6, "num_hidden_layers": 2}
    checkpoints.save(twin, "llama", "float", dtype=torch.float16, rms_norm_eps=1e-5, **sizes)

    def shard(name, rows, cols):
        return (rows, cols // 3) if "o_proj" in name or "down_proj" in name else (rows // 3, cols)

    edit_tensors(twin, lambda tensors: _bake(tensors, shard, torch.float16))
    names = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    return _publish(twin, names | {"rms_norm_eps": 1e-5, "pretraining_model_parallel": 3})


def _bonsai(twin, binary, tied, mlx=False):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}
    settings = {"head_dim": 32, "rope_theta": 1e6, "rope_scaling": yarn, "tie_word_embeddings": tied}
    checkpoints.save(twin, "qwen3", "float", dtype=torch.float16, **WIDE, **json.loads(json.dumps(settings)))
    matrices = ("_proj.weight", "embed_tokens.weight", "lm_head.weight")
    edit_tensors(twin, lambda tensors: _bake(tensors, lambda *_: (1, 128), torch.float16, matrices, binary))
    config = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "sliding_window": None, **settings}
    if not mlx:
        return _publish(twin, config)
    bits = 1 if binary else 2
    folder = _publish(
        twin, config | {key: {"group_size": 128, "bits": bits} for key in ["quantization", "quantization_config"]}
    )

    def pack(tensors):
        for name in [name for name in tensors if name.endswith(matrices)]:
            weight = tensors[name]
            layer = name.removesuffix("weight")
            sizes = weight.unflatten(1, (-1, 128)).abs().amax(2)
            codes = ((weight.sign() + 1) / (2 if binary else 1)).long().unflatten(1, (-1, 32 // bits))
            tensors[name] = (codes << torch.arange(0, 32, bits)).sum(2).to(torch.uint32)
            tensors |= {f"{layer}scales": sizes * (2 if binary else 1), f"{layer}biases": -sizes}

    edit_tensors(folder, pack)
    return folder


def _bitcpm(twin, small):
    """Granite is transformers' name for MiniCPM's arithmetic."""
    factors = np.geomspace(1, 30, 6).tolist()
    rope = {"rope_type": "longrope", "short_factor": factors, "long_factor": factors}
    rope |= {"original_max_position_embeddings": 160 if small else 80}
    multipliers = {"embedding_multiplier": 12.0, "residual_multiplier": 1.4 / 3**0.5, "logits_scaling": 72 / 18}
    checkpoints.save(
        twin,
        "granite",
        "baked",
        dtype=torch.bfloat16,
        group=204,
        rope_scaling=dict(rope),
        tie_word_embeddings=small,
        attention_multiplier=12**-0.5,
        **multipliers,
    )
    config = {"architectures": ["MiniCPMForCausalLM"], "scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 18}
    return _publish(
        twin,
        config | {"rope_scaling": rope} | ({} if small else {"model_type": "minicpm", "tie_word_embeddings": False}),
    )


def _embedding(twin, model_type, architecture, **settings):
    settings |= {"head_dim": 16, "tie_word_embeddings": True, "pad_token_id": None}
    quantization = {"use_rms_norm": True, "rms_norm_eps": 1e-6}
    checkpoints.save(twin, model_type, "latent", quantization, torch.bfloat16, **json.loads(json.dumps(settings)))
    config = {"architectures": [architecture], "model_type": model_type, **settings}
    return _publish(twin, config, lambda name: name.removeprefix("model.").replace("rms_norm", "norm"))


_MAKERS = {
    "2b4t": lambda twin: _bitnet(twin, "multiplying"),
    "2b4t-bf16": lambda twin: _bitnet(twin, "latent"),
    "1bitllm": _1bitllm,
    "llama3-1.58": lambda twin: _packed_llama(twin, rope_theta=500000.0, rms_norm_eps=1e-5),
    "falcon3": lambda twin: _packed_llama(twin, rope_theta=1000042, head_dim=24, rms_norm_eps=1e-6),
    "falcon-e": lambda twin: _packed_llama(twin, rope_theta=1e6, head_dim=16, rms_norm_eps=1e-5),
    "trilm": _trilm,
    "bonsai-ternary": lambda twin: _bonsai(twin, binary=False, tied=True),
    "bonsai-binary": lambda twin: _bonsai(twin, binary=True, tied=False),
    "bonsai-ternary-mlx": lambda twin: _bonsai(twin, binary=False, tied=False, mlx=True),
    "bonsai-binary-mlx": lambda twin: _bonsai(twin, binary=True, tied=True, mlx=True),
    "bitcpm-0.5b": lambda twin: _bitcpm(twin, small=True),
    "bitcpm-8b": lambda twin: _bitcpm(twin, small=False),
    "embedding-0.6b": lambda twin: _embedding(twin, "qwen3", "Qwen3Model", rope_theta=1e6),
    "embedding-270m": lambda twin: _embedding(
        twin, "gemma3_text", "Gemma3TextModel", query_pre_attn_scalar=16, rope_theta=1e4, sliding_window_pattern=1
    ),
    "embedding-sliding": lambda twin: _embedding(
        twin,
        "gemma3_text",
        "Gemma3TextModel",
        sliding_window=96,
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
        rope_parameters={
            "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        },
    ),
}
NAMES = list(_MAKERS)
_made = {}


def pair(name, tmp_path_factory):
    """Made once in a session. Copy a folder before changing it."""
    if name not in _made:
        twin = tmp_path_factory.mktemp(name) / "twin"
        _made[name] = Pair(_MAKERS[name](twin), twin)
        checkpoints.add_tokenizer(_made[name].published)
    return _made[name]


def copy_of(name, tmp_path_factory, **changes):
    folder = shutil.copytree(pair(name, tmp_path_factory).published, tmp_path_factory.mktemp("copy") / "model")
    edit_json(folder / "config.json", **changes)
    return folder
