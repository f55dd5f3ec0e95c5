"""config.json: which network it is, how its projections are stored, and what its tensors are called."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import msgspec

from ternkit.plugin import DecoderSpec, TernkitError, parameters_of, require, validated
from ternkit_hf._families import Family, family_of
from ternkit_hf._families.embedding import is_bitnet_embedding
from ternkit_hf._families.llama import Fields

# transformers has no key for float weights that were trained on int8 inputs. It ignores this one.
INT8_INPUTS = "ternkit_int8_inputs"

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


class Quantization(msgspec.Struct):
    """transformers' `quantization_config`."""

    quant_method: str = "bitnet"
    linear_class: Literal["bitlinear", "autobitlinear"] = "bitlinear"
    quantization_mode: Literal["offline", "online"] = "offline"
    use_rms_norm: bool = False
    rms_norm_eps: float = 1e-6
    modules_to_not_convert: list[str] | None = None

    @property
    def is_latent(self) -> bool:
        return self.linear_class == "autobitlinear" and self.quantization_mode == "online"

    @property
    def divides(self) -> bool:
        return self.linear_class == "bitlinear"

    def covers(self, module: str) -> bool:
        skipped = ["lm_head"] if self.modules_to_not_convert is None else self.modules_to_not_convert
        try:  # a pattern has to end where a part of the name does
            return not any(module.endswith(key) or re.match(rf"(?:{key})(\.|$|(?<=\.))", module) for key in skipped)
        except re.error as error:
            raise TernkitError(f"modules_to_not_convert holds an invalid pattern: {error}") from None


class _Storage(msgspec.Struct):
    quantization_config: Fields | None = None
    quantization: Fields | None = None  # MLX, which repeats it as quantization_config
    weight_bits: int | None = None  # the 1bitLLM family
    input_bits: int = 8
    ternkit_int8_inputs: Quantization | None = None


@dataclass(frozen=True)
class Names:
    family: Family
    prefix: str = "model."  # a checkpoint without a head may lack it
    input_norm: str = "rms_norm"

    def __call__(self, name: str) -> str:
        """The checkpoint's name for a parameter or a layer."""
        for pattern, replacement in [*self.family.renames, *_RENAMES]:
            name = re.sub(pattern, replacement, name)
        name = name.replace(".rms_norm.", f".{self.input_norm}.")
        return f"lm_{name}" if name.startswith("head") else self.prefix + name


@dataclass(frozen=True)
class Layout:
    spec: DecoderSpec
    names: Names
    quantization: Quantization | None
    quantized: frozenset[str]  # the layers that it covers


class Config:
    def __init__(self, fields: Fields) -> None:
        fields = {key: value for key, value in fields.items() if value is not None}
        self.family, has_head = family_of(fields)
        self.spec = validated(self.family.read(fields) | ({} if has_head else {"head": "none"}), DecoderSpec)
        storage = validated(fields, _Storage)
        self._quantization, self._int8_inputs = _quantization(storage), storage.ternkit_int8_inputs

    def layout(self, tensors: Collection[str]) -> Layout:
        """Completes the spec with what only the names of the tensors tell."""
        spec, quantization, own_norms = self.spec, self._quantization, is_bitnet_embedding(tensors)
        if own_norms:
            spec = msgspec.structs.replace(spec, head="none")
            quantization = Quantization("bitnet", "autobitlinear", "online", True, spec.epsilon)
        bare = spec.head == "none" and not any(name.startswith("model.") for name in tensors)
        names = Names(self.family.naming(tensors), "" if bare else "model.", "norm" if own_norms else "rms_norm")
        if not (rule := quantization or self._int8_inputs):
            return Layout(spec, names, None, frozenset())
        covered = [layer for layer in projections(spec) if rule.covers(names(layer))]
        require(spec.head != "tied" or "head" not in covered, "modules_to_not_convert must list the tied lm_head")
        inputs = {
            "int8_inputs": True,
            "float_inputs": [layer for layer in dict.fromkeys([*projections(spec), "head"]) if layer not in covered],
            "input_norm_epsilon": rule.rms_norm_eps if rule.use_rms_norm else None,
        }
        spec = validated(msgspec.to_builtins(spec) | inputs, DecoderSpec)
        return Layout(spec, names, quantization, frozenset(covered if quantization else ()))


def projections(spec: DecoderSpec) -> list[str]:
    """The layers that are linear modules in transformers."""
    inner = [p.name.removesuffix(".weight") for p in parameters_of(spec) if p.role == "linear"]
    return inner if spec.head == "none" else [*inner, "head"]


def _quantization(storage: _Storage) -> Quantization | None:
    if storage.quantization and "quant_method" not in (storage.quantization_config or {}):
        mode = storage.quantization.get("mode", "affine")
        require(mode == "affine", f"MLX's mode {mode!r} is not supported, only affine")
    elif storage.quantization_config:
        method = storage.quantization_config.get("quant_method")
        require(method == "bitnet", f"quant_method {method!r} is not supported, only bitnet")
        return validated(storage.quantization_config, Quantization)
    elif storage.weight_bits is not None:
        require(
            (storage.weight_bits, storage.input_bits) == (1, 8), "only weight_bits 1 with input_bits 8 is supported"
        )
        return Quantization("bitnet", "autobitlinear", "online")
    return None
