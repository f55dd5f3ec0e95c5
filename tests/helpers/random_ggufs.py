"""Small GGUF files of random trits, by llama.cpp's own names and shapes. No code of ternkit's takes part."""

import json

import numpy as np

import ggufs

WIDTH = 256
VOCABULARY = 331
LAYERS = 4
HEADS = 4
KV_HEADS = 2
HEAD_DIM = 64
KEY_HEADS = 2
VALUE_HEADS = 6
STATE = 64
EXPERTS = 6

_EXPERT_KEYS = {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": WIDTH}
_OWN_KEYS = {
    "qwen35": {
        "rope.dimension_count": 16,
        "rope.dimension_sections": [3, 3, 2, 0],
        "full_attention_interval": 2,
        "ssm.conv_kernel": 4,
        "ssm.state_size": STATE,
        "ssm.group_count": KEY_HEADS,
        "ssm.time_step_rank": VALUE_HEADS,
        "ssm.inner_size": VALUE_HEADS * STATE,
    },
    "maple": _EXPERT_KEYS
    | {
        "rope.dimension_count": 32,
        "attention.sliding_window": 512,
        "attention.sliding_window_pattern": [True, True, True, False],
        "swiglu_clamp_exp": [7.0] * LAYERS,
    },
    "qwen3moe": _EXPERT_KEYS,
    "phi3": {"rope.dimension_count": 48, "rope.scaling.original_context_length": 256, "rope.scaling.attn_factor": 1.2},
    "gemma3": {"attention.sliding_window": 9, "attention.sliding_window_pattern": 2, "rope.freq_base_swa": 100.0},
    "gpt2": {"attention.head_count_kv": HEADS, "attention.layer_norm_epsilon": 1e-5},
}


class _Maker:
    def __init__(self, group):
        self.random = np.random.default_rng(0)
        self._group = group

    def trits(self, *shape, gain=1.0):
        """Trits times f16 scales."""
        grid = self.random.uniform(0.8, 1.6, (*shape[:-1], -(-shape[-1] // self._group))) * gain / shape[-1] ** 0.5
        scales = grid.astype(np.float16).astype(np.float32).repeat(self._group, -1)[..., : shape[-1]]
        return self.random.integers(-1, 2, shape, np.int8) * scales

    def floats(self, *shape, mean=0.0, deviation=0.2):
        return self.random.normal(mean, deviation, shape).astype(np.float32)

    def norm(self, width=WIDTH):
        return self.floats(width, mean=1.0)

    def attention(self, architecture):
        queries = HEADS * HEAD_DIM * (2 if architecture == "qwen35" else 1)
        keys = HEAD_DIM * (HEADS if architecture == "gpt2" else KV_HEADS)
        fused = architecture in ("gpt2", "phi3")
        heights = {"attn_qkv": queries + 2 * keys} if fused else {"attn_q": queries, "attn_k": keys, "attn_v": keys}
        tensors = {f"{name}.weight": self.trits(rows, WIDTH) for name, rows in heights.items()}
        if architecture in ("qwen2", "gpt2"):
            tensors |= {f"{name}.bias": self.floats(rows) for name, rows in heights.items()}
        if architecture in ("qwen3", "qwen3moe", "qwen35", "maple", "gemma3"):
            tensors |= {f"attn_{name}_norm.weight": self.norm(HEAD_DIM) for name in "qk"}
        return tensors | {"attn_output.weight": self.trits(WIDTH, HEADS * HEAD_DIM)}

    def delta_net(self):
        values = VALUE_HEADS * STATE
        channels = 2 * KEY_HEADS * STATE + values
        return {
            "attn_qkv.weight": self.trits(channels, WIDTH),
            "attn_gate.weight": self.trits(values, WIDTH),
            "ssm_alpha.weight": self.floats(VALUE_HEADS, WIDTH, deviation=0.06),
            "ssm_beta.weight": self.floats(VALUE_HEADS, WIDTH, deviation=0.06),
            "ssm_conv1d.weight": self.floats(channels, 4, deviation=0.5),
            "ssm_a": -np.exp(self.floats(VALUE_HEADS, mean=-2, deviation=1)),
            "ssm_dt.bias": self.floats(VALUE_HEADS, deviation=1),
            "ssm_norm.weight": self.norm(STATE),
            "ssm_out.weight": self.trits(WIDTH, values, gain=0.5),
        }

    def feed_forward(self, architecture):
        if architecture in ("maple", "qwen3moe"):
            gain = 5 if architecture == "maple" else 1  # so that many values pass its limit
            return {
                "ffn_gate_inp.weight": self.floats(EXPERTS, WIDTH, deviation=0.1),
                "ffn_gate_exps.weight": self.trits(EXPERTS, WIDTH, WIDTH, gain=gain),
                "ffn_up_exps.weight": self.trits(EXPERTS, WIDTH, WIDTH, gain=gain),
                "ffn_down_exps.weight": self.trits(EXPERTS, WIDTH, WIDTH, gain=gain**-2),
            }
        tensors = {"ffn_up.weight": self.trits(WIDTH * (2 if architecture == "phi3" else 1), WIDTH)}
        if architecture not in ("phi3", "gpt2"):
            tensors["ffn_gate.weight"] = self.trits(WIDTH, WIDTH)
        return tensors | {"ffn_down.weight": self.trits(WIDTH, WIDTH)}

    def block(self, architecture, recurrent):
        norms = {"qwen35": ["post_attention_norm"], "gemma3": ["post_attention_norm", "ffn_norm", "post_ffw_norm"]}
        tensors = {f"{name}.weight": self.norm() for name in ["attn_norm", *norms.get(architecture, ["ffn_norm"])]}
        if architecture == "gpt2":
            biased = ("attn_norm", "attn_output", "ffn_norm", "ffn_up", "ffn_down")
            tensors |= {f"{name}.bias": self.floats(WIDTH) for name in biased}
        return (
            tensors
            | (self.delta_net() if recurrent else self.attention(architecture))
            | self.feed_forward(architecture)
        )


def contents(architecture, tied=False, group=128, recurrent=(0, 2), layers=LAYERS):
    """Keys and f32 tensors. `group` inputs share a scale, and `recurrent` are a hybrid's delta-net layers."""
    sizes = {
        "context_length": 1024,
        "embedding_length": WIDTH,
        "feed_forward_length": WIDTH,
        "block_count": layers,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD_DIM,
        "attention.value_length": HEAD_DIM,
        "attention.layer_norm_rms_epsilon": None if architecture == "gpt2" else 1e-6,
        "rope.freq_base": None if architecture == "gpt2" else 5000.0,
    }
    keys = {f"{architecture}.{key}": value for key, value in (sizes | _OWN_KEYS.get(architecture, {})).items()}
    keys |= {"general.architecture": architecture}
    keys |= ggufs.tokenizer_keys(json.loads(ggufs.trained_tokenizer(None).to_str()), VOCABULARY)

    maker = _Maker(group)
    tensors = {"token_embd.weight": maker.trits(VOCABULARY, WIDTH, gain=8), "output_norm.weight": maker.norm()}
    if not tied:
        tensors["output.weight"] = maker.trits(VOCABULARY, WIDTH, gain=3)
    if architecture == "gpt2":
        tensors |= {"position_embd.weight": maker.floats(1024, WIDTH), "output_norm.bias": maker.floats(WIDTH)}
    if architecture == "phi3":
        tensors["rope_factors_short.weight"] = np.linspace(1, 2, 24, dtype="f")
        tensors["rope_factors_long.weight"] = np.linspace(1, 9, 24, dtype="f")
    for layer in range(layers):
        block = maker.block(architecture, architecture == "qwen35" and layer in recurrent)
        tensors |= {f"blk.{layer}.{name}": values for name, values in block.items()}
    return keys, tensors


def ternary_names(tensors):
    floats = ("ssm_alpha", "ssm_beta", "ssm_conv1d", "ffn_gate_inp", "position_embd")
    return [name for name, values in tensors.items() if values.ndim > 1 and not any(word in name for word in floats)]


def rotation_keys(tensors):
    """Keys that say that all the ternary tensors are rotated, as in Ternary-Bonsai-2."""
    names = [name for name in ternary_names(tensors) if name != "token_embd.weight"]
    widths = sorted({tensors[name].shape[-1] for name in names})
    tied = "output.weight" not in tensors
    keys = {
        "version": 2 if tied else 1,
        "tied_output": tied,
        "block_size": 128,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "sign_widths": widths,
        "sign_values": np.random.default_rng(1).choice([-1, 1], sum(widths)).tolist(),
        "weight_names": names,
        "inverse_weight_names": ["token_embd.weight"],
        "gdn_v_grouped": any("ssm_out" in name for name in names),
    }
    return {f"prism.hadamard.{key}": value for key, value in keys.items()}


def packed(tensors, encode):
    """With each ternary tensor replaced by `encode(floats)`, a type and bytes."""
    encoded = {name: encode(tensors[name]) for name in ternary_names(tensors)}
    return tensors | {name: (kind, tensors[name].shape, data) for name, (kind, data) in encoded.items()}
