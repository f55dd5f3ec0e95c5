"""Which family a config belongs to. Each module holds what sets one apart from Llama."""

import json
import re

from ternkit.plugin import HfFamily, TernkitError, hf_families, require, validated
from ternkit_hf._families.bitnet import BitNet, OneBitLlm
from ternkit_hf._families.experts import Maple, Qwen3Moe
from ternkit_hf._families.gemma3 import Gemma3
from ternkit_hf._families.gpt2 import Gpt2
from ternkit_hf._families.llama import Llama
from ternkit_hf._families.minicpm import Granite, MiniCpm
from ternkit_hf._families.mistral import Mistral
from ternkit_hf._families.phi3 import Phi3
from ternkit_hf._families.qwen3 import Qwen2, Qwen3
from ternkit_hf._families.qwen35 import HadamardPack, Qwen35
from ternkit_hf._families.smollm3 import SmolLm3
from ternkit_hf._folder import WEIGHTS, Fields

Family = Llama
# Those that transformers itself has. A model is written as the first that describes it.
WRITTEN = (
    Llama(),
    Mistral(),
    BitNet(),
    Qwen2(),
    Qwen3(),
    Granite(),
    Gemma3(),
    SmolLm3(),
    Phi3(),
    Qwen3Moe(),
    Qwen35(),
    Gpt2(),
)
_READ = (*WRITTEN, OneBitLlm(), MiniCpm(), Maple())

# Patterns for keys that change a model deeply. A family that does not list such a key as its own cannot honour it.
_DEEP_KEYS = {
    "a rotated basis": r"hadamard",
    "a hybrid model": r"^linear_(num|key|value|conv)_|linear_att|mamba|full_attention_interval",
    "a mixture of experts": r"moe|^(num|n)_\w*experts$",
}
# For these keys null does not mean the default, but as many as there are heads, and no window.
_NULLABLE = ("num_key_value_heads", "sliding_window")
# Keys that transformers heeds in every family: the value that changes nothing, and what another one asks for.
_UNSUPPORTED = {
    "is_causal": (True, "bidirectional attention"),
    "per_layer_config": ({}, "layers with settings of their own"),
    "transformers_weights": (WEIGHTS, "another name for the weights"),
}


def _identity(config: Fields) -> tuple[str, str]:
    """The config's architecture and its model_type. One of them may be empty."""
    model_type = validated(config.get("model_type") or "", str)
    name = validated(config.get("architectures") or [""], list[str])[0]
    require(name or model_type, "it names neither architectures nor a model_type")
    return name, model_type


def _require_plain(config: Fields, expected_type: str, other_type: str | None = None) -> None:
    """Refuses what transformers would run otherwise than as the family that the config names."""
    name, model_type = _identity(config)
    for key, (usual, meaning) in _UNSUPPORTED.items():
        require(config.get(key) in (None, usual), f"{key} is not supported: it asks for {meaning}")
    # transformers goes by the model_type, unless the checkpoint brings its own code.
    mismatch = f"architecture {name} has model_type {expected_type}, not {model_type}; correct the one that is wrong"
    require(model_type in ("", expected_type, other_type) or config.get("auto_map") is not None, mismatch)


def plugin_family(config: Fields) -> HfFamily | None:
    name, model_type = _identity(config)
    for family in hf_families():
        if name.lower() == family.architecture.lower() or (not name and model_type == family.model_type):
            _require_plain(config, family.model_type)
            return family
    return None


def family_of(config: Fields) -> tuple[Family, bool]:
    """The config's built-in family, and whether its architecture has a head."""
    name, model_type = _identity(config)
    if model_type == HadamardPack.model_type:
        _require_plain(config, model_type)
        return HadamardPack(), True
    matches = [family for family in _READ if _is_named(family, name, model_type)]
    if not matches:
        known = dict.fromkeys([*(family.name for family in _READ), *(family.architecture for family in hf_families())])
        supported = ", ".join(known)
        raise TernkitError(f"architecture {name or model_type} is not supported, only {supported}; a plugin can add it")
    family = next((family for family in matches if family.model_type == model_type), matches[0])
    _require_plain(config, family.model_type, family.wrapper_type)
    return family, name.lower() != family.base_model.lower()


def _is_named(family: Family, name: str, model_type: str) -> bool:
    if not name:
        return model_type in (family.model_type, family.wrapper_type)
    names = [family.architecture, family.base_model]
    if family.wrapper_type:
        names.append(f"{family.name}ForConditionalGeneration")
    return name.lower() in map(str.lower, names)


def text_settings(family: Family, config: Fields) -> Fields:
    """The keys of the language model, with the family's defaults. Refuses those that the family cannot honour."""
    outer = _without_nulls(config)
    inner = _without_nulls(validated(outer.get("text_config", {}), Fields))
    for section in (outer, inner, outer.get("quantization")):
        if isinstance(section, dict):
            _require_known(family, section)
    if not family.wrapper_type:
        return {**family.defaults, **outer}
    _require_plain(inner | {"model_type": family.model_type, "architectures": None}, family.model_type)
    settings = {**family.defaults, **outer, **inner}
    if "tie_word_embeddings" in outer and not isinstance(family, HadamardPack):  # the outer model owns the head
        settings["tie_word_embeddings"] = outer["tie_word_embeddings"]
    return settings


def _without_nulls(section: Fields) -> Fields:
    return {key: value for key, value in section.items() if value is not None or key in _NULLABLE}


def _require_known(family: Family, section: Fields) -> None:
    for key, value in section.items():
        if key in family.fixed:
            only = json.dumps(family.fixed[key])
            require(value == family.fixed[key], f"{key} is not supported for {family.name} unless it is {only}")
        elif value and key not in family.own_keys:
            for kind, pattern in _DEEP_KEYS.items():
                require(not re.search(pattern, key), f"{key}, a setting of {kind}, is not supported for {family.name}")
    for kind in validated(section.get("layer_types", []), list[str]):
        supported = " and ".join(family.layer_types)
        require(kind in family.layer_types, f"layer type {kind!r} is not supported for {family.name}, only {supported}")
