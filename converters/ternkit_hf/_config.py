"""config.json: which network it is, and how its projections are stored."""

from dataclasses import replace
from functools import partial

import msgspec

from ternkit.plugin import DecoderSpec, HfFamily, TransformerSpec, parameters_of, require, validated
from ternkit_hf._families import family_of, plugin_family, text_settings
from ternkit_hf._families.embedding import is_bitnet_embedding
from ternkit_hf._families.llama import Shapes
from ternkit_hf._folder import Fields
from ternkit_hf._layout import Layout, Names, Place, as_parts, renamed
from ternkit_hf._quantization import LATENT, Storage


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
        self.settings = fields
        self._family = family
        self._spec = family.read(fields)

    def layout(self, tensors: Shapes) -> Layout:
        return Layout(self._spec, self._place, self._family.unused)

    def _place(self, name: str) -> Place:
        return Place((renamed(self._family.renames, name),), self._family.rows(self._spec, name))


class Config:
    """The config of a built-in family."""

    def __init__(self, fields: Fields) -> None:
        self.family, has_head = family_of(fields)
        self.eos_id = self.family.eos_id
        self.text_end = self.family.text_end
        self.settings = text_settings(self.family, fields)
        self._decoder = self.family.read(self.settings) | ({} if has_head else {"head": "none"})
        self._decoder |= self.family.windows(self.settings, validated(self._decoder, DecoderSpec))
        self.spec = self._spec({})
        storage = validated(self.settings, Storage)
        self._quantization = storage.as_bitnet()
        self._int8_inputs = storage.ternkit_int8_inputs
        plain = not self._quantization and not self._int8_inputs
        require(plain or self.family.bitnet_layers, f"{self.family.name} is not supported with BitNet's layers")

    def _spec(self, changes: Fields) -> DecoderSpec | TransformerSpec:
        """The spec, with `changes` to a DecoderSpec's fields. It is a DecoderSpec if one describes the model."""
        decoder = validated(self._decoder | changes, DecoderSpec)
        parts = decoder.as_parts()
        blocks = msgspec.to_builtins(parts.each_block())
        self.family.adjust(self.settings, blocks)
        spec = validated(msgspec.to_builtins(parts) | {"blocks": _shortest_period(blocks)}, TransformerSpec)
        return decoder if spec.each_block() == parts.each_block() else spec

    def layout(self, tensors: Shapes) -> Layout:
        """The checkpoint's layout, with the spec completed by what only the tensors' names and shapes tell."""
        spec = self.spec
        quantization = self._quantization
        changes: Fields = {}
        own_norms = self.family.bitnet_layers and is_bitnet_embedding(tensors)
        if own_norms:
            changes = {"head": "none"}
            spec = self._spec(changes)
            epsilon = as_parts(spec).norm.epsilon
            quantization = msgspec.structs.replace(LATENT, use_rms_norm=True, rms_norm_eps=epsilon)
        names = Names.of(tensors, self.family, spec.head != "none")
        if own_norms:
            names = replace(names, input_norm="norm")
        covered: set[str] = set()
        if rule := quantization or self._int8_inputs:
            skipped = rule.skips()
            covered = {layer for layer in projections(spec) if not skipped(names(layer))}
            require(spec.head != "tied" or "head" not in covered, "modules_to_not_convert must list the tied lm_head")
            changes["int8_inputs"] = True
            layers = dict.fromkeys([*projections(spec), "head"])
            changes["float_inputs"] = [layer for layer in layers if layer not in covered]
            changes["input_norm_epsilon"] = rule.rms_norm_eps if rule.use_rms_norm else None
            spec = self._spec(changes)
        place = partial(names.place, as_parts(spec))
        quantized = frozenset(covered if quantization else ())
        return Layout(spec, place, self.family.unused, self.family.left_out, quantization, quantized)


def _shortest_period(blocks: list[Fields]) -> list[Fields]:
    """The fewest first blocks that give all of them when they are repeated."""
    return next(blocks[:count] for count in range(1, len(blocks) + 1) if blocks[count:] == blocks[:-count])


def projections(spec: DecoderSpec | TransformerSpec) -> list[str]:
    """The layers that are linear modules in transformers."""
    inner = [p.name.removesuffix(".weight") for p in parameters_of(spec) if p.role == "linear"]
    return inner if spec.head == "none" else [*inner, "head"]
