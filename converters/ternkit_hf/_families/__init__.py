"""Which family a config belongs to. Each module holds what sets one apart from Llama."""

import re

from ternkit.plugin import HfFamily, TernkitError, hf_families, require, validated
from ternkit_hf._families.bitnet import BitNet, OneBitLlm
from ternkit_hf._families.gemma3 import Gemma3
from ternkit_hf._families.llama import Llama
from ternkit_hf._families.minicpm import Granite, MiniCpm
from ternkit_hf._families.qwen3 import Qwen3
from ternkit_hf._folder import WEIGHTS, Fields, Folder

Family = Llama
WRITTEN = (Llama(), BitNet(), Qwen3(), Granite(), Gemma3())  # those that transformers itself has
_READ = (*WRITTEN, OneBitLlm(), MiniCpm())

_ROTATION = "hadamard.json"
_ROTATED = "weights in a rotated basis (Hadamard transform)"
# Patterns for the config's keys, architectures and layer types.
_REFUSED = {
    _ROTATED: r"hadamard",
    "hybrid models, with recurrent or linear-attention layers,": (
        r"qwen3_?5|qwen3_?next|falcon_?h1|linear_attention|^linear_(num|key|value|conv)_|mamba|full_attention_interval"
    ),
    "mixtures of experts": r"moe|^(num|n)_\w*experts$|^maple",
}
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


def _require_plain(config: Fields, expected_type: str) -> None:
    """Refuses what transformers would run otherwise than as the family that the config names."""
    name, model_type = _identity(config)
    for key, (usual, meaning) in _UNSUPPORTED.items():
        require(config.get(key) in (None, usual), f"{key} is not supported: it asks for {meaning}")
    # transformers goes by the model_type, unless the checkpoint brings its own code.
    mismatch = f"architecture {name} has model_type {expected_type}, not {model_type}; correct the one that is wrong"
    require(model_type in ("", expected_type) or config.get("auto_map") is not None, mismatch)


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
    _refuse_by_kind(config, name or model_type)
    matches = [
        family
        for family in _READ
        if name.lower() in (f"{family.name}ForCausalLM".lower(), family.base_model.lower())
        or (not name and family.model_type == model_type)
    ]
    if not matches:
        known = dict.fromkeys([*(family.name for family in _READ), *(family.architecture for family in hf_families())])
        supported = ", ".join(known)
        raise TernkitError(f"architecture {name or model_type} is not supported, only {supported}; a plugin can add it")
    family = next((family for family in matches if family.model_type == model_type), matches[0])
    _require_plain(config, family.model_type)
    return family, name.lower() != family.base_model.lower()


def _refuse_by_kind(config: Fields, name: str) -> None:
    clues = [name]
    for section in (config, config.get("text_config"), config.get("quantization")):
        if isinstance(section, dict):
            kinds = validated(section.get("layer_types") or [], list[str])
            clues += [str(section.get("model_type")), *kinds, *(key for key, value in section.items() if value)]
    for kind, pattern in _REFUSED.items():
        if clue := next((clue for clue in clues if re.search(pattern, clue.lower())), None):
            raise TernkitError(f"architecture {name} is not supported: {kind} cannot be read ({clue})")


def refuse_rotation(folder: Folder) -> None:
    require(_ROTATION not in folder, f"{_ROTATED} are not supported, and {_ROTATION} declares them")
