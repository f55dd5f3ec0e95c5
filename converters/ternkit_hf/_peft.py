"""Reads and writes LoRA adapters as PEFT's folder."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ternkit.plugin import (
    DecoderSpec,
    Factors,
    Shards,
    ShardWriter,
    Spec,
    TernkitError,
    TransformerSpec,
    about,
    notes,
    parameters_of,
    require,
    validated,
)
from ternkit_hf._families import WRITTEN, Family
from ternkit_hf._folder import ADAPTER_CONFIG, Fields, Folder
from ternkit_hf._layout import Names, as_parts
from ternkit_hf._matching import config_for

_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
# What stands before a module's name depends on the class that the base was loaded with.
_OUTER = re.compile(r"^((model|language_model|transformer)\.)+")
_PLAIN_PATTERN = re.compile(r"\^?[\w.]+")
_HEADER_ROOM = 640  # bytes for a module's two tensors
# These keys change nothing that a trained adapter computes. Which modules it has shows in its tensors.
_HARMLESS = {"auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type", "inference_mode"}
_HARMLESS |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"}
_HARMLESS |= {"lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying"}
# Other ways to initialise also change the base's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")

_Members = dict[str, np.ndarray]  # the weights in one module, each with its rows there


class _Config(msgspec.Struct):
    peft_type: str
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    bias: str = "none"
    init_lora_weights: bool | str = True


def _modules(spec: TransformerSpec, family: Family) -> dict[str, _Members]:
    """The linear modules that transformers has for a model. Experts have none."""
    names = Names(family, "" if spec.head == "none" else family.prefix)
    modules = defaultdict[str, _Members](dict)
    for parameter in parameters_of(spec):
        place = names.place(spec, parameter.name)
        if parameter.name.endswith(".weight") and ".experts." not in place.tensors[0]:
            rows = np.arange(parameter.shape[0]) if place.rows is None else place.rows
            modules[place.tensors[0].removesuffix(".weight")][parameter.name] = rows
    return modules


def _decoder(base: Spec) -> DecoderSpec | TransformerSpec:
    if type(base) is DecoderSpec or type(base) is TransformerSpec:
        return base
    raise TernkitError(f"PEFT's adapters fit the models of transformers, not one of architecture {base.architecture}")


def write_adapter(adapter: Mapping[str, Factors], base: Spec, folder: Path) -> None:
    family, _ = config_for(_decoder(base))
    spec = as_parts(_decoder(base))
    left = dict(adapter)
    modules = {}
    for module, members in _modules(spec, family).items():
        if parts := [(rows, left.pop(name)) for name, rows in members.items() if name in left]:
            modules[module] = Factors.joined(parts, sum(map(len, members.values())))
    require(not left, f"PEFT has no module for the experts of {next(iter(left), '')}; use --to gguf:lora or --to hf")

    folder.mkdir()
    with (folder / _WEIGHTS).open("wb") as stream:
        out = ShardWriter(stream, room=_HEADER_ROOM * len(modules))
        for module, factors in modules.items():
            out.add(f"{_PREFIX}{module}.lora_A.weight", factors.a)
            out.add(f"{_PREFIX}{module}.lora_B.weight", factors.b)
        out.finish({"format": "pt"})
    first = next(iter(modules.values()))
    config = {
        "peft_type": "LORA",
        "task_type": "FEATURE_EXTRACTION" if spec.head == "none" else "CAUSAL_LM",
        "base_model_name_or_path": None,
        "inference_mode": True,
        "r": first.rank,
        "lora_alpha": first.alpha,
        "rank_pattern": {module: own.rank for module, own in modules.items() if own.rank != first.rank},
        "alpha_pattern": {module: own.alpha for module, own in modules.items() if own.alpha != first.alpha},
        "target_modules": list(modules),
        "fan_in_fan_out": any(map(family.is_transposed, adapter)),
    }
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    notes.info(f"Its modules have the names that they have in {family.architecture}.")


def read_adapter(location: str, base: Spec) -> dict[str, Factors]:
    other_file = Path(location).is_file() and Path(location).name != _WEIGHTS
    require(not other_file, f"PEFT keeps an adapter in a folder, as {_WEIGHTS} and {ADAPTER_CONFIG}")
    folder = Folder(location)
    fields = folder.json(ADAPTER_CONFIG, Fields)
    with about(ADAPTER_CONFIG):
        config = _checked(fields)
    shards = Shards([folder.path(_WEIGHTS)])
    found = {}
    for name in shards.names:
        match = _FACTOR.fullmatch(name)
        if not match or not shards.holds_floats(name):
            raise TernkitError(f"tensor {name[:200]} is not supported, only the floats of linear layers' lora_A and _B")
        found[match[1]] = _OUTER.sub("", match[1])
    require(len(set(found.values())) == len(found), "two of its modules differ only in their prefix")

    modules = _best_modules(_decoder(base), set(found.values()))
    adapter = {}
    for module, inner in found.items():
        with about(module[:200]):
            require(inner in modules, "the model has no such linear layer, or it is an expert's")
            factors = _factors(shards, module, config)
            outputs = sum(map(len, modules[inner].values()))
            require(len(factors.b) == outputs, f"it has {len(factors.b)} outputs, but the model's layer has {outputs}")
        for name, rows in modules[inner].items():
            adapter[name] = Factors(a=factors.a, b=factors.b[rows], alpha=factors.alpha)
    return adapter


def _checked(fields: Fields) -> _Config:
    config = validated(fields, _Config)
    require(config.peft_type == "LORA", f"peft_type {config.peft_type[:80]} is not supported, only LORA")
    require(config.bias == "none", "bias is not supported unless it is none")
    start = config.init_lora_weights
    require(
        start in _PLAIN_STARTS, f"init_lora_weights {start!s:.80} changes the base; have PEFT save it as plain LoRA"
    )
    for key, value in fields.items():
        require(not value or key in _HARMLESS or key in _Config.__struct_fields__, f"{key[:80]} is not supported")
    for key in ("rank_pattern", "alpha_pattern"):
        plain = all(map(_PLAIN_PATTERN.fullmatch, getattr(config, key) or ()))
        require(plain, f"{key} is supported only with names of modules, not with regular expressions")
    return config


def _best_modules(base: DecoderSpec | TransformerSpec, wanted: set[str]) -> dict[str, _Members]:
    """The modules in the family that has most of those `wanted`. A Phi-3 may read as a Llama with other names."""
    own, _ = config_for(base)
    families = [own, *(family for family in WRITTEN if own.name == "Llama" and family.name == "Phi3")]
    choices = [
        {_OUTER.sub("", module): members for module, members in _modules(as_parts(base), family).items()}
        for family in families
    ]
    return max(choices, key=lambda modules: len(wanted & modules.keys()))


def _factors(shards: Shards, module: str, config: _Config) -> Factors:
    names = [f"{_PREFIX}{module}.lora_{factor}.weight" for factor in "AB"]
    require(all(name in shards.names for name in names), "it has only one of lora_A and lora_B")
    a, b = (shards.read(name).astype(np.float32) for name in names)
    rank = _setting(config.rank_pattern, module, config.r)
    fits = a.ndim == b.ndim == 2 and len(a) == b.shape[1] == rank and a.size
    require(fits, f"its shapes {a.shape} and {b.shape} do not have the config's rank of {rank}")
    alpha = _setting(config.alpha_pattern, module, config.lora_alpha)
    return Factors(a=a, b=b, alpha=alpha * math.sqrt(rank) if config.use_rslora else alpha)


def _setting(patterns: Mapping[str, Any] | None, module: str, default: Any) -> Any:
    """The value of the first pattern that is the module's name, or its last parts."""
    fitting = (
        value for key, value in (patterns or {}).items() if f".{module}".endswith(f".{key}") or key == f"^{module}"
    )
    return next(fitting, default)
