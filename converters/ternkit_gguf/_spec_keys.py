"""A decoder's spec as keys. A spec that would not survive is refused."""

import math
from typing import Any

import msgspec
import numpy as np

from ternkit.plugin import DecoderSpec, TernkitError, parameters_of
from ternkit_gguf._architectures import BITNET, GEMMA3, MINICPM, Architecture, stored_name
from ternkit_gguf._spec import FLOAT_INPUTS, INT8_INPUTS, LAST_TOKEN, ROPE_DIVISORS, SpecReader, yarn_growth

REMEDY = "--to onnx and --to safetensors hold any model"


def spec_keys(spec: DecoderSpec, architecture: Architecture) -> tuple[dict[str, Any], list[float]]:
    """The file's keys for a spec, and RoPE's divisors if it has any."""
    keys: dict[str, Any] = {
        "vocab_size": spec.vocabulary,
        "context_length": spec.context,
        "embedding_length": spec.width,
        "feed_forward_length": spec.ffn_width,
        "block_count": spec.layers,
        "attention.head_count": spec.heads,
        "attention.head_count_kv": spec.kv_heads,
        "attention.key_length": spec.head_dim,
        "attention.value_length": spec.head_dim,
        "attention.layer_norm_rms_epsilon": float(spec.epsilon),
        "rope.dimension_count": spec.head_dim,
        "rope.freq_base": float(spec.rope_base),
    }
    if architecture.sub_norms:
        keys["hidden_activation"] = architecture.activation
    if architecture is MINICPM:
        keys["embedding_scale"] = float(spec.embedding_scale)
        keys["residual_scale"] = float(spec.branch_scale)
        keys["logit_scale"] = 1 / spec.head_scale
    if architecture is GEMMA3 and spec.local_layers:
        keys["attention.sliding_window"] = spec.context
        keys["rope.freq_base_swa"] = float(spec.local_rope_base)
        first_global = min(set(range(spec.layers + 1)) - set(spec.local_layers))
        keys["attention.sliding_window_pattern"] = first_global + 1
    if spec.head == "none":
        keys["pooling_type"] = LAST_TOKEN
    scaling, divisors = _rope(spec, architecture)
    keys |= {f"rope.scaling.{key}": value for key, value in scaling.items()}

    metadata = {"general.architecture": architecture.name, INT8_INPUTS: spec.int8_inputs}
    metadata |= {f"{architecture.name}.{key}": value for key, value in keys.items()}
    if spec.float_inputs != ("head",):
        metadata[FLOAT_INPUTS] = list(spec.float_inputs)
    _check(spec, architecture, metadata, divisors)
    return metadata, divisors


def _rope(spec: DecoderSpec, architecture: Architecture) -> tuple[dict[str, Any], list[float]]:
    match msgspec.to_builtins(spec.rope_scaling):
        case {"type": "linear", "factor": factor}:
            return {"type": "linear", "factor": float(factor)}, []
        case {"type": "yarn", "factor": factor, "original_context": original, "amplitude": amplitude}:
            keys = {"type": "yarn", "factor": float(factor), "original_context_length": original}
            return keys | {"attn_factor": amplitude / yarn_growth(factor)}, []
        case {"type": "divided", "divisors": divisors} as scaling if architecture.llama_graph:
            return {"attn_factor": float(scaling.get("amplitude", 1))}, list(divisors)
        case {"type": "llama3"} as scaling if architecture.llama_graph:
            frequencies = spec.rope_base ** (-np.arange(0, spec.head_dim, 2) / spec.head_dim)
            turns = scaling["original_context"] * frequencies / (2 * np.pi)
            band = scaling["low_frequency_factor"], scaling["high_frequency_factor"]
            return {}, (1 / np.interp(turns, band, [1 / scaling["factor"], 1])).tolist()
    return {}, []


def _check(spec: DecoderSpec, architecture: Architecture, metadata: dict[str, Any], divisors: list[float]) -> None:
    """Reads the keys back as llama.cpp would, so that a field without a key cannot be dropped unnoticed."""
    names = [stored_name(parameter.name) for parameter in parameters_of(spec)]
    found = SpecReader(metadata, names, {ROPE_DIVISORS: divisors} if divisors else {}, spec.vocabulary, False).spec()
    wanted, held = map(msgspec.structs.asdict, (spec, found))
    if divisors or msgspec.to_builtins(spec.rope_scaling) == {"type": "linear", "factor": 1}:
        del wanted["rope_scaling"]
    if not spec.local_layers:
        del wanted["local_rope_base"]
    if architecture is BITNET and spec.head == "table":
        held["head"] = "tied"
    for field, value in wanted.items():
        ours = msgspec.to_builtins(value)
        theirs = msgspec.to_builtins(held[field])
        if not _agree(ours, theirs):
            raise TernkitError(
                f"llama.cpp would compute this model wrongly: its nearest architecture, {architecture.name},"
                f" has {field} {theirs}, not {ours}; {REMEDY}"
            )
    if architecture.sub_norms and spec.heads * spec.head_dim != spec.width:
        raise TernkitError(f"architecture {architecture.name} needs heads that add up to the model's width; {REMEDY}")
    if spec.input_norm_epsilon and not (architecture.head_norms and "head" in spec.float_inputs):
        raise TernkitError(f"architecture {architecture.name} has no norm inside each projection; {REMEDY}")


def _agree(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(_agree(ours[key], theirs[key]) for key in ours)
    return math.isclose(ours, theirs, rel_tol=1e-6) if isinstance(ours, float) and theirs else ours == theirs
