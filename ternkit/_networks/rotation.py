"""Hadamard rotation, which spreads a layer's outliers over its inputs so that its weights round better."""

from typing import Annotated

import msgspec
import numpy as np

from ternkit._base import TernkitError, require
from ternkit._networks.architecture import MAX_WIDTH, Stored, Width
from ternkit._networks.parts import LayerNames

_Signs = Annotated[str, msgspec.Meta(max_length=MAX_WIDTH, pattern=r"^[+-]+\Z")]


class RotationSpec(Stored, frozen=True, kw_only=True, tag="rotation"):
    """The weight Z of a rotated linear layer computes Z H(signs * x). A rotated embedding gives signs * H(Z[token])."""

    block: Width  # H takes this many columns at a time
    layers: LayerNames  # such as "blocks.0.ffn.up", "embedding" or "head"; a tied head goes with its embedding
    # For each width of input, a string of as many + and -. With no string at all, every sign is +.
    signs: Annotated[tuple[_Signs, ...], msgspec.Meta(max_length=64)] = ()

    def __post_init__(self) -> None:
        require(self.block.bit_count() == 1, f"a rotation's block must be a power of 2, not {self.block}")
        require(len(set(map(len, self.signs))) == len(self.signs), "a rotation has two sets of signs for one width")

    def signs_for(self, width: int) -> np.ndarray:
        """1 or -1, as f32, for each of a rotated layer's `width` inputs."""
        require(width % self.block == 0, f"the rotation's block of {self.block} does not divide {width} inputs")
        for signs in self.signs or ["+" * width]:
            if len(signs) == width:
                return np.where(np.frombuffer(signs.encode(), np.uint8) == ord("+"), np.float32(1), np.float32(-1))
        raise TernkitError(f"the rotation has no signs for {width} inputs")
