"""Which family a config belongs to. Each module holds what sets one apart from Llama."""

import re
from pathlib import Path

from ternkit.plugin import TernkitError, require, validated
from ternkit_hf._families.bitnet import BitNet, OneBitLlm
from ternkit_hf._families.gemma3 import Gemma3
from ternkit_hf._families.llama import Fields, Llama
from ternkit_hf._families.minicpm import Granite, MiniCpm
from ternkit_hf._families.qwen3 import Qwen3
from ternkit_hf._folder import ROTATION

Family = Llama
WRITTEN = (Llama(), BitNet(), Qwen3(), Granite(), Gemma3())  # those that transformers itself has
_READ = (*WRITTEN, OneBitLlm(), MiniCpm())

_ROTATED = "weights in a rotated basis (Hadamard transform)"
# Patterns for the config's keys, architectures and layer types.
_REFUSED = {
    _ROTATED: r"hadamard",
    "hybrid models, with recurrent or linear-attention layers,": (
        r"qwen3_?5|qwen3_?next|falcon_?h1|linear_attention|^linear_(num|key|value|conv)_|mamba|full_attention_interval"
    ),
    "mixtures of experts": r"moe|^(num|n)_\w*experts$|^maple",
}


def family_of(config: Fields) -> tuple[Family, bool]:
    """And whether the architecture has a head."""
    model_type = str(config.get("model_type", "unnamed")).lower()
    name = validated(config.get("architectures") or [""], list[str])[0]
    _refuse_by_kind(config, name or model_type)
    matches = [
        family
        for family in _READ
        if name.lower() in (f"{family.name}ForCausalLM".lower(), family.base_model.lower())
        or (not name and family.model_type == model_type)
    ]
    if not matches:
        known = ", ".join(dict.fromkeys(family.name for family in _READ))
        raise TernkitError(f"architecture {name or model_type} is not supported, only {known}")
    family = next((family for family in matches if family.model_type == model_type), matches[0])
    return family, name.lower() != family.base_model.lower()


def _refuse_by_kind(config: Fields, name: str) -> None:
    signs = [name]
    for section in (config, config.get("text_config"), config.get("quantization")):
        if isinstance(section, dict):
            kinds = validated(section.get("layer_types") or [], list[str])
            signs += [str(section.get("model_type")), *kinds, *(key for key, value in section.items() if value)]
    for kind, pattern in _REFUSED.items():
        if sign := next((sign for sign in signs if re.search(pattern, sign.lower())), None):
            raise TernkitError(f"architecture {name} is not supported: {kind} cannot be read ({sign})")


def refuse_rotation(folder: Path) -> None:
    require(not (folder / ROTATION).exists(), f"{_ROTATED} are not supported, and {ROTATION} declares them")
