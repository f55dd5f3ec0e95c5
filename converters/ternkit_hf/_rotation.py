"""Weights in a rotated basis: how a checkpoint declares them, and how they are turned back."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import msgspec
import numpy as np

from ternkit.plugin import DecoderSpec, Shards, TernkitError, TransformerSpec, about, parameters_of, require, validated
from ternkit_hf._families.qwen35 import HadamardPack
from ternkit_hf._folder import CONFIG, PACK_ROTATION, ROTATION, Fields, Folder
from ternkit_hf._layout import Layout, as_parts

# What MLX's pack may say in hadamard.json, after `prism.hadamard.`. None is for what the pack's modules say as well.
_PACK_KEYS = {
    "version": (1, 2),
    "transform": ("normalized-sylvester-walsh-hadamard",),
    "axis": ("input-last-dimension",),
    "sign_mode": ("explicit", "identity"),
    "gdn_v_grouped": (True,),
    **dict.fromkeys(
        ["block_size", "sign_widths", "sign_values", "weight_names", "inverse_weight_names", "tied_output"]
    ),
}


class _Transform(msgspec.Struct, forbid_unknown_fields=True):
    name: Literal["normalized-signed-sylvester-walsh-hadamard"]
    block_size: int
    sign_mode: Literal["identity", "explicit"]


class _Record(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    axis: Literal[-1]
    role: Literal["fold-before-matmul", "inverse-after-lookup"] = "fold-before-matmul"


class _Manifest(msgspec.Struct, forbid_unknown_fields=True):
    """hadamard_packing.json, as llama.cpp's converter reads it."""

    schema_version: Literal[1, 2, 3]
    kind: Literal["hadamard-weight-fold"]
    status: Literal["requires-matching-runtime"]
    transform: _Transform
    tensors: list[_Record]
    signs: dict[str, list[float]] | None = None  # by width
    tied_output: bool = False


class _Module(msgspec.Struct, forbid_unknown_fields=True):
    path: str
    block: int  # 0 if it is not rotated
    embedding: bool = False
    dtype: str = "float16"  # of MLX's activations


class _Pack(msgspec.Struct):
    """What MLX's `prism_hadamard_qwen35` adds to config.json."""

    modules: list[_Module]
    schema_version: Literal[1, 2] = 2
    gdn_activation_layout: Literal["grouped"] = "grouped"


@dataclass(frozen=True)
class Rotation:
    """A rotation in a checkpoint's own terms."""

    block: int
    tensors: Mapping[str, bool]  # whether each is an embedding, by its name without a prefix
    signs: Mapping[int, np.ndarray]  # by width; empty if every sign is +
    ties_head: bool | None = None  # whether the head is the rotated embedding; None if only the config says


def without_prefix(name: str) -> str:
    """A tensor's name without the modules around the language model, in which checkpoints differ."""
    return re.sub(r"^(model\.|language_model\.|transformer\.)+", "", name)


def read_manifest(folder: Folder) -> Rotation | None:
    """The rotation that hadamard_packing.json declares; None if there is no such file."""
    if ROTATION not in folder:
        return None
    manifest = folder.json(ROTATION, _Manifest)
    with about(ROTATION):
        require(manifest.tensors, "it lists no tensor")
        require(manifest.tied_output == (manifest.schema_version == 3), "tied_output goes with schema_version 3")
        listed = (manifest.signs or {}) if manifest.transform.sign_mode == "explicit" else None
        require(listed != {}, "its sign_mode is explicit, but it has no signs")
        signs = {}
        for width, values in (listed or {}).items():
            require(width == str(len(values)), f"it has {len(values)} signs for the width {width}")
            signs[len(values)] = _checked_signs(np.array(values))
    tensors = {without_prefix(record.name): record.role == "inverse-after-lookup" for record in manifest.tensors}
    return Rotation(manifest.transform.block_size, tensors, signs, manifest.tied_output)


def _checked_signs(signs: np.ndarray) -> np.ndarray:
    require(signs.ndim == 1 and (np.abs(signs) == 1).all(), "its signs must be a vector of 1 and -1")
    return signs.astype(np.float32)


def _read_pack(folder: Folder, config: Fields, shards: Shards) -> Rotation | None:
    """The rotation of MLX's pack, which stores the signs beside each weight."""
    require(ROTATION not in folder, f"both its config and {ROTATION} declare a rotation")
    with about(PACK_ROTATION):
        for key, value in folder.settings(PACK_ROTATION).items():
            choices = _PACK_KEYS.get(key.removeprefix("prism.hadamard."), ())
            require(choices is None or value in choices, f"the rotation key {key} is not supported with that value")
    with about(CONFIG):
        modules = [module for module in validated(config, _Pack).modules if module.block]
        require(len({module.block for module in modules}) <= 1, "modules with different blocks are not supported")
    stored = {without_prefix(name): name for name in shards.names}
    signs: dict[int, np.ndarray] = {}
    for module in modules:
        name = f"{without_prefix(module.path)}.signs"
        require(name in stored, f"tensor {module.path}.signs is missing")
        with about(f"tensor {stored[name]}"):
            own = _checked_signs(shards.read(stored[name]))
            shared = signs.setdefault(len(own), own)
            require(np.array_equal(own, shared), "layers of one width with different signs are not supported")
    tensors = {f"{without_prefix(module.path)}.weight": module.embedding for module in modules}
    return Rotation(modules[0].block, tensors, signs) if modules else None


def with_rotation(layout: Layout, folder: Folder, config: Fields, shards: Shards) -> tuple[Layout, set[str]]:
    """`layout` with the checkpoint's rotation in its spec, and the tensors that hold that rotation's signs."""
    is_pack = config.get("model_type") == HadamardPack.model_type
    foreign = f"{PACK_ROTATION} declares a rotated basis, which is supported only for {HadamardPack.model_type}"
    require(is_pack or PACK_ROTATION not in folder, foreign)
    rotation = _read_pack(folder, config, shards) if is_pack else read_manifest(folder)
    if not rotation:
        return layout, set()
    with about(CONFIG if is_pack else ROTATION):
        spec = _rotated_spec(layout, rotation)
    beside = {name.removesuffix("weight") + "signs" for name in rotation.tensors if is_pack}
    return replace(layout, spec=spec), {name for name in shards.names if without_prefix(name) in beside}


def _rotated_spec(layout: Layout, rotation: Rotation) -> TransformerSpec:
    if not isinstance(layout.spec, DecoderSpec | TransformerSpec):
        raise TernkitError(f"a model of architecture {layout.spec.architecture} cannot be rotated")
    spec = as_parts(layout.spec)
    require(not spec.int8_inputs, "a rotation of BitNet's layers is not supported")
    layers = []
    found = set()
    for parameter in parameters_of(spec):
        place = layout.place(parameter.name)
        stored = without_prefix(place.tensors[0])
        if parameter.is_matrix and len(place.tensors) == 1 and not place.is_transposed and stored in rotation.tensors:
            is_embedding = parameter.name == "embedding"
            require(rotation.tensors[stored] == is_embedding, f"{stored} has the wrong role")
            layers.append(parameter.name.removesuffix(".weight"))
            found.add(stored)
    unknown = min(rotation.tensors.keys() - found, default=None)
    require(unknown is None, f"a rotation of {unknown} is not supported, only of projections, embedding and head")
    ties_head = spec.head == "tied" and "embedding" in layers
    agrees = rotation.ties_head in (None, ties_head) or spec.head == "none"
    require(agrees, "tied_output must be true exactly if the config ties the head to a rotated embedding")
    signs = ["".join(np.where(rotation.signs[width] > 0, "+", "-")) for width in sorted(rotation.signs)]
    fields = {"block": rotation.block, "layers": layers, "signs": signs}
    rotated = validated(msgspec.to_builtins(spec) | {"rotation": fields}, type(spec))
    rotated.network()  # which checks that the block and the signs fit each layer
    return rotated


def folded(rows: np.ndarray, signs: np.ndarray, block: int) -> np.ndarray:
    """Rows of a rotated weight Z as those of the plain one, Z H diag(signs), in f32. It suits an embedding too."""
    values = rows.astype(np.float32)
    for step in range(block.bit_length() - 1):
        pairs = values.reshape(-1, 2, 1 << step)
        values = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], axis=1)
    return values.reshape(rows.shape) * (signs * np.float32(block**-0.5))
