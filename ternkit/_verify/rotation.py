"""Comparing a rotated model with one into whose weights the rotation has been folded, as `--to hf` does."""

from dataclasses import replace

import msgspec
import numpy as np

from ternkit._networks.transformer import rotation_of
from ternkit._program.reference.forward import hadamard
from ternkit._tensors import LazyWeights, Tensor, row_blocks
from ternkit._weights import Source


def in_one_basis(a: Source, b: Source) -> tuple[Source, Source]:
    """Both models as they are, unless only one of them is rotated."""
    return (a, b) if rotation_of(a.spec) and rotation_of(b.spec) else (_folded(a), _folded(b))


def _folded(source: Source) -> Source:
    """The same function without a rotation: each rotated weight Z becomes Z H diag(signs), in f32."""
    rotation = rotation_of(source.spec)
    if not rotation:
        return source
    rotated = set(rotation.layers)

    def tensor(name: str) -> Tensor:
        stored = source.weights[name]
        if name.removesuffix(".weight") not in rotated:
            return stored
        signs = rotation.signs_for(stored.shape[1])
        values = np.empty(stored.shape, np.float32)
        for rows in row_blocks(*stored.shape):
            values[rows] = hadamard(stored.floats(rows), rotation.block) * signs
        stored.release()
        return Tensor.from_floats(values)

    spec = msgspec.structs.replace(source.spec, rotation=None)
    return replace(source, spec=spec, weights=LazyWeights(source.weights, tensor))
