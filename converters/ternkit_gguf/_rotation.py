"""A Hadamard rotation, from the keys prism.hadamard.* and back."""

import re
from collections.abc import Collection, Mapping
from itertools import accumulate, pairwise
from typing import Any

import msgspec

from ternkit.plugin import DeltaNetSpec, TransformerSpec, require
from ternkit_gguf._architectures import Architecture
from ternkit_gguf._keys import keys_under
from ternkit_gguf._layout import EMBEDDING, HEAD, Layout

_PREFIX = "prism.hadamard."
_TRANSFORM = "normalized-sylvester-walsh-hadamard"
_AXIS = "input-last-dimension"
# The tensors that both llama.cpp and ternkit can rotate.
_ROTATABLE = re.compile(r"output\.weight|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down)|ssm_out)\.weight")


class _Keys(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    version: int
    tied_output: bool = False
    block_size: int
    transform: str
    axis: str
    sign_mode: str
    sign_widths: list[int] = []
    sign_values: list[int] = []  # the widths' vectors, end to end
    weight_names: list[str]
    inverse_weight_names: list[str] = []
    gdn_v_grouped: bool = False  # a rotated ssm_out has its value heads in the order of transformers


def is_rotated(metadata: Mapping[str, Any]) -> bool:
    return any("hadamard" in key.lower() for key in metadata)


def read_rotation(
    metadata: Mapping[str, Any], spec: TransformerSpec, architecture: Architecture, tensors: Collection[str]
) -> dict[str, Any]:
    """The rotation, as plain data, of the model whose other parts are `spec`."""
    for key in metadata:
        known = key.startswith(_PREFIX) and key.removeprefix(_PREFIX) in _Keys.__struct_fields__
        require(known or "hadamard" not in key.lower(), f"its rotation key {key} is not supported")
    require(architecture.rotation, f"a rotation ({_PREFIX}*) is not supported in architecture {architecture.name}")
    keys = keys_under(metadata, _PREFIX, _Keys)
    choices = {"version": (1, 2), "transform": (_TRANSFORM,), "axis": (_AXIS,), "sign_mode": ("explicit", "identity")}
    for name, allowed in choices.items():
        value = getattr(keys, name)
        listed = " or ".join(map(str, allowed))
        require(value in allowed, f"its key {_PREFIX}{name} is {value!r:.40}, and only {listed} is supported")

    for name in keys.inverse_weight_names:
        require(name == EMBEDDING, f"{_PREFIX}inverse_weight_names has {name!r:.80}, and only {EMBEDDING} is supported")
    tied = bool(keys.inverse_weight_names) and HEAD not in tensors
    contradiction = f"damaged: {_PREFIX}tied_output and version 2 go with a rotated embedding and no {HEAD}"
    require(keys.tied_output == (keys.version == 2) == tied, contradiction)

    layout = Layout(spec, architecture, tensors)
    for name in keys.weight_names:
        drafts = name in tensors and name not in layout.members  # any other such tensor is refused as unused
        rotatable = name in layout.members and _ROTATABLE.fullmatch(name)
        require(drafts or rotatable, f"{_PREFIX}weight_names has {name!r:.80}, and rotating that is not supported")
    rotated = {*keys.weight_names, *keys.inverse_weight_names}
    layers = [name.removesuffix(".weight") for name, stored in layout.stored_names.items() if stored in rotated]
    mixers = (block.mixer for block in spec.blocks)
    tiled = any(isinstance(mixer, DeltaNetSpec) and mixer.value_heads > mixer.key_heads for mixer in mixers)
    if tiled and any(layer.endswith(".delta.o") for layer in layers):
        require(keys.gdn_v_grouped, f"a rotated ssm_out is supported only with {_PREFIX}gdn_v_grouped")
    signs = _signs(keys) if keys.sign_mode == "explicit" else []
    return {"type": "rotation", "block": keys.block_size, "layers": layers, "signs": signs}


def _signs(keys: _Keys) -> list[str]:
    widths = keys.sign_widths
    fits = widths and min(widths) > 0 and sum(widths) == len(keys.sign_values)
    require(fits, f"damaged: {_PREFIX}sign_widths do not add up to its sign_values")
    require(set(keys.sign_values) <= {-1, 1}, f"damaged: {_PREFIX}sign_values must all be 1 or -1")
    signs = "".join("+" if value > 0 else "-" for value in keys.sign_values)
    return sorted((signs[start:end] for start, end in pairwise(accumulate(widths, initial=0))), key=len)


def rotation_keys(spec: TransformerSpec, layout: Layout) -> dict[str, Any]:
    rotation = spec.rotation
    if not rotation:
        return {}
    layers = set(rotation.layers)
    rotated = [stored for name, stored in layout.stored_names.items() if name.removesuffix(".weight") in layers]
    tied = EMBEDDING in rotated and HEAD not in layout.members
    keys = _Keys(
        version=2 if tied else 1,
        tied_output=tied,
        block_size=rotation.block,
        transform=_TRANSFORM,
        axis=_AXIS,
        sign_mode="explicit" if rotation.signs else "identity",
        sign_widths=[len(signs) for signs in rotation.signs],
        sign_values=[1 if sign == "+" else -1 for sign in "".join(rotation.signs)],
        weight_names=[name for name in dict.fromkeys(rotated) if name != EMBEDDING],
        inverse_weight_names=[EMBEDDING] if EMBEDDING in rotated else [],
        gdn_v_grouped=any(".ssm_out." in name for name in rotated),
    )
    require(keys.weight_names, "llama.cpp takes no rotation of the embedding alone")
    return {_PREFIX + name: value for name, value in msgspec.structs.asdict(keys).items()}
