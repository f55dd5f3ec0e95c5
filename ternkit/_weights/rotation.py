"""The same model in another basis: with a Hadamard rotation of some layers' inputs, or without any."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache

import msgspec
import numpy as np

from ternkit._networks.decoder import in_parts
from ternkit._networks.layers import Linear
from ternkit._networks.rotation import RotationSpec
from ternkit._networks.transformer import TransformerSpec, rotation_of
from ternkit._program.reference.forward import hadamard
from ternkit._tensors import LazyWeights, Tensor, row_blocks
from ternkit._weights.source import Source

_SMALLEST_BLOCK = 16  # a smaller one spreads too little to pay
_LARGEST_BLOCK = 1024


def rotation_for(source: Source, weights: Collection[str]) -> RotationSpec | None:
    """A rotation with seeded signs, for the linear layers of `weights` that can take one. None if none can."""
    spec = in_parts(source.spec)
    if not isinstance(spec, TransformerSpec) or spec.rotation or spec.int8_inputs:
        return None
    linear = [layer for layer in spec.network().layers() if isinstance(layer, Linear) and layer.weight.role == "linear"]
    widths = {layer.name: layer.weight.shape[1] for layer in linear if layer.weight.name in weights}
    widths = {name: width for name, width in widths.items() if width % _SMALLEST_BLOCK == 0}
    if not widths:
        return None
    signs = ("".join(np.random.default_rng(width).choice(["+", "-"], width)) for width in sorted(set(widths.values())))
    return RotationSpec(block=math.gcd(_LARGEST_BLOCK, *widths.values()), layers=tuple(widths), signs=tuple(signs))


def turned(rows: np.ndarray, rotation: RotationSpec) -> np.ndarray:
    """A layer's inputs, or the rows of its weight, in the rotated basis."""
    runs = (rows * rotation.signs_for(rows.shape[1])).reshape(-1, rotation.block)
    return (runs @ _matrix(rotation.block)).reshape(rows.shape)


@cache
def _matrix(block: int) -> np.ndarray:
    """H itself. In numpy, a product with it is quicker than the fast transform."""
    return hadamard(np.eye(block), block).astype(np.float32)


def rotated(source: Source, rotation: RotationSpec) -> Source:
    """The same function with a rotation: each of its weights W becomes W diag(signs) H, in f32."""
    spec = msgspec.structs.replace(in_parts(source.spec), rotation=rotation)
    return replace(source, spec=spec, weights=_changed(source, rotation, lambda rows: turned(rows, rotation)))


def folded(source: Source) -> Source:
    """The same function without a rotation: each rotated weight Z becomes Z H diag(signs), in f32."""
    rotation = rotation_of(source.spec)
    if not rotation:
        return source
    weights = _changed(
        source, rotation, lambda rows: hadamard(rows, rotation.block) * rotation.signs_for(rows.shape[1])
    )
    return replace(source, spec=msgspec.structs.replace(source.spec, rotation=None), weights=weights)


def _changed(source: Source, rotation: RotationSpec, change: Callable[[np.ndarray], np.ndarray]) -> LazyWeights:
    """The weights of `source`, with `change` applied to the rows of those that `rotation` names."""
    layers = set(rotation.layers)

    def tensor(name: str) -> Tensor:
        stored = source.weights[name]
        if name.removesuffix(".weight") not in layers:
            return stored
        values = np.empty(stored.shape, np.float32)
        for rows in row_blocks(*stored.shape):
            values[rows] = change(stored.floats(rows))
        stored.release()
        return Tensor.from_floats(values)

    return LazyWeights(source.weights, tensor)
