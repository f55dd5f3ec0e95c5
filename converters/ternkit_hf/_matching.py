"""Finds the family of transformers that describes a spec."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from ternkit.plugin import DecoderSpec, TernkitError, TransformerSpec, require
from ternkit_hf._config import Config
from ternkit_hf._families import WRITTEN, Family
from ternkit_hf._folder import Fields
from ternkit_hf._layout import as_parts

REMEDY = "use --to safetensors or --to onnx"
_NOT_IN_CONFIG = ("blocks", "int8_inputs", "rotation", "pooling")  # compared apart, or written elsewhere


def config_for(spec: DecoderSpec | TransformerSpec) -> tuple[Family, Fields]:
    """The first family whose config reads back as this spec, and that config."""
    if isinstance(spec, DecoderSpec) and spec.local_layers:  # a config knows its local layers by their window
        spec = msgspec.structs.replace(spec, local_window=spec.local_window or spec.context)
    parts = as_parts(spec)
    is_maple = any(block.ffn.experts and block.ffn.limit for block in parts.blocks)
    require(not is_maple, "transformers has no architecture for Maple, whose experts clip their values; use --to gguf")
    losses = []
    for family in WRITTEN:
        config = family.write(parts)
        with suppress(TernkitError):  # the family has no config for these sizes
            lost = _lost_features(parts, as_parts(Config(config).spec))
            if not lost:
                return family, config
            losses.append(lost)
    fewest = min(losses, key=len, default=["sizes"])
    raise TernkitError(f"transformers has no architecture for this model, with its {', '.join(fewest)}; {REMEDY}")


def _lost_features(ours: TransformerSpec, back: TransformerSpec) -> list[str]:
    """The fields of `ours`, with their values, that `back` has otherwise."""

    def differences(name: str, own: Any, other: Any) -> Iterator[str]:
        if isinstance(own, msgspec.Struct) and type(own) is type(other):
            for field in own.__struct_fields__:
                if field not in _NOT_IN_CONFIG:
                    yield from differences(field, getattr(own, field), getattr(other, field))
        elif name == "window":  # one that holds the whole context is none
            if min(own or math.inf, ours.context) != min(other or math.inf, ours.context):
                yield f"window {own}"
        elif not _same(own, other):
            yield f"{name} {own.__struct_config__.tag if isinstance(own, msgspec.Struct) else own}"

    pairs = dict.fromkeys([(ours, back), *zip(ours.each_block(), back.each_block(), strict=True)])
    return list(dict.fromkeys(feature for own, other in pairs for feature in differences("", own, other)))


def _same(ours: Any, theirs: Any) -> bool:
    both_floats = isinstance(ours, float) and isinstance(theirs, float)
    return math.isclose(ours, theirs, rel_tol=1e-7) if both_floats else ours == theirs  # as f32
