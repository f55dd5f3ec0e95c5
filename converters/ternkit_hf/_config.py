"""config.json: which network it is, how its projections are stored, and what its tensors are called."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

import msgspec
import numpy as np

from ternkit.plugin import DecoderSpec, HfFamily, Spec, parameters_of, require, validated
from ternkit_hf._families import Family, family_of, plugin_family
from ternkit_hf._families.embedding import is_bitnet_embedding
from ternkit_hf._families.llama import Renames
from ternkit_hf._folder import Fields
from ternkit_hf._quantization import LATENT, Quantization, Storage

# For these keys null does not mean the default, but as many as there are heads, and no window.
_NULLABLE = ("num_key_value_heads", "sliding_window")

# Applied in order to a parameter's name.
_RENAMES = [
    (r"(?<=\w)\.norm\.", ".rms_norm."),
    (r"^embedding$", "embed_tokens.weight"),
    (r"^blocks\.", "layers."),
    (r"\.attention_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"\.attention\.([qkvo])\b", r".self_attn.\1_proj"),
    (r"\.attention\.", ".self_attn."),
    (r"\.ffn\.(gate|up|down)\b", r".mlp.\1_proj"),
    (r"\.gain$", ".weight"),
]


def _renamed(renames: Renames, name: str) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


@dataclass(frozen=True)
class Names:
    family: Family
    prefix: str = "model."  # a checkpoint without a head may lack it
    input_norm: str = "rms_norm"

    def __call__(self, name: str) -> str:
        """The checkpoint's name for a parameter or a layer."""
        name = _renamed([*self.family.renames, *_RENAMES], name)
        name = name.replace(".rms_norm.", f".{self.input_norm}.")
        return f"lm_{name}" if name.startswith("head") else self.prefix + name


@dataclass(frozen=True)
class Layout:
    """Where a checkpoint keeps each parameter of its spec, and in what form."""

    spec: Spec
    stored: Callable[[str], str]  # from a parameter's name to its tensor's
    rows: Callable[[str], np.ndarray | None] = lambda name: None  # a parameter's rows, if it shares a tensor
    is_offset: Callable[[str], bool] = lambda name: False  # whether a parameter is stored as its value minus 1
    unused: str | None = r"\.rotary_emb\.inv_freq$"  # old checkpoints store RoPE's frequencies
    quantization: Quantization | None = None
    quantized: frozenset[str] = frozenset()  # the layers that `quantization` covers


def read_config(fields: Fields) -> "Config | PluginConfig":
    """Reads config.json by its family. A plugin's family goes before the built-in ones."""
    family = plugin_family(fields)
    return PluginConfig(family, fields) if family else Config(fields)


class PluginConfig:
    """The config of a plugin's family. Its weights are floats, which may be trits times scales."""

    eos_id = text_end = None

    def __init__(self, family: HfFamily, fields: Fields) -> None:
        storage = validated(fields, Storage)
        is_packed = storage.quantization or storage.as_bitnet() or storage.ternkit_int8_inputs
        require(not is_packed, f"{family.architecture} is read only from floats, and this checkpoint is quantised")
        self._family = family
        self._spec = family.read(fields)

    def layout(self, tensors: Collection[str]) -> Layout:
        rows = partial(self._family.rows, self._spec)
        return Layout(self._spec, partial(_renamed, self._family.renames), rows, unused=self._family.unused)


class Config:
    """The config of a built-in family, all of which are decoders."""

    def __init__(self, fields: Fields) -> None:
        fields = {key: value for key, value in fields.items() if value is not None or key in _NULLABLE}
        self.family, has_head = family_of(fields)
        self.eos_id = self.family.eos_id
        self.text_end = self.family.text_end
        fields = {**self.family.defaults, **fields}
        self.spec = validated(self.family.read(fields) | ({} if has_head else {"head": "none"}), DecoderSpec)
        storage = validated(fields, Storage)
        self._quantization = storage.as_bitnet()
        self._int8_inputs = storage.ternkit_int8_inputs

    def layout(self, tensors: Collection[str]) -> Layout:
        """The checkpoint's layout, with the spec completed by what only the names of the tensors tell."""
        spec = self.spec
        quantization = self._quantization
        own_norms = is_bitnet_embedding(tensors)
        if own_norms:
            spec = msgspec.structs.replace(spec, head="none")
            quantization = msgspec.structs.replace(LATENT, use_rms_norm=True, rms_norm_eps=spec.epsilon)
        bare = spec.head == "none" and not any(name.startswith("model.") for name in tensors)
        names = Names(self.family.naming(tensors), "" if bare else "model.", "norm" if own_norms else "rms_norm")
        rule = quantization or self._int8_inputs
        if not rule:
            return Layout(spec, names, is_offset=names.family.is_offset)
        skipped = rule.skips()
        covered = {layer for layer in projections(spec) if not skipped(names(layer))}
        require(spec.head != "tied" or "head" not in covered, "modules_to_not_convert must list the tied lm_head")
        inputs = {
            "int8_inputs": True,
            "float_inputs": [layer for layer in dict.fromkeys([*projections(spec), "head"]) if layer not in covered],
            "input_norm_epsilon": rule.rms_norm_eps if rule.use_rms_norm else None,
        }
        spec = validated(msgspec.to_builtins(spec) | inputs, DecoderSpec)
        quantized = frozenset(covered if quantization else ())
        return Layout(spec, names, is_offset=names.family.is_offset, quantization=quantization, quantized=quantized)


def projections(spec: DecoderSpec) -> list[str]:
    """The layers that are linear modules in transformers."""
    inner = [p.name.removesuffix(".weight") for p in parameters_of(spec) if p.role == "linear"]
    return inner if spec.head == "none" else [*inner, "head"]
