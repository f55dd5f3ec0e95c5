"""The builder, into which layers emit their ops."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Concatenate, ParamSpec

import numpy as np

from ternkit._program.ops import Add, Buffer, Hadamard, Merge, Op, Round, Scale, Select, Unselect
from ternkit._program.program import Program
from ternkit._tensors import Precision, Profile, Tensor

_P = ParamSpec("_P")


@dataclass
class Builder:
    """Collects a program's ops, and tells the layers what kind of program is wanted."""

    weights: Mapping[str, Tensor]
    _: KW_ONLY
    profile: Profile = field(default_factory=Profile)
    rounding: bool = True  # False keeps every activation in f32
    shortlist: bool = False  # the output head is approximate outside its best rows
    screened: bool = False  # and it may use ScreenedMatMul, which a backend need not have
    training: bool = False
    boundaries: set[Buffer] = field(default_factory=set)  # the buffers that are kept when activations are recomputed
    ops: list[Op] = field(default_factory=list)
    inputs: list[Buffer] = field(default_factory=list)
    # By weight, for those with an adapter inside their rounding: the op that training runs after each update.
    merges: dict[str, Merge] = field(default_factory=dict, init=False)
    _rotated: dict[Buffer, Buffer] = field(default_factory=dict, init=False)

    def input(self, width: int) -> Buffer:
        """Declares a float input of `width` columns, which each step supplies."""
        self.inputs.append(Buffer(f"input{len(self.inputs)}", width))
        return self.inputs[-1]

    def emit(
        self, kind: Callable[Concatenate[Buffer, _P], Op], width: int, *args: _P.args, **kwargs: _P.kwargs
    ) -> Buffer:
        """Appends the op `kind(out, *args, **kwargs)`, and returns `out`, a new buffer of `width` columns."""
        inherited = kind is not Unselect and any(isinstance(arg, Buffer) and arg.selected for arg in args)
        out = Buffer(f"t{len(self.ops)}", width, kind is Select or inherited)
        self.ops.append(kind(out, *args, **kwargs))
        return out

    def rounded(self, x: Buffer, precision: Precision) -> Buffer:
        """x rounded to `precision`, or x itself if `rounding` is off."""
        return self.emit(Round, x.width, x, precision) if self.rounding and precision is not Precision.F32 else x

    def scaled(self, x: Buffer, factor: float) -> Buffer:
        """x * factor. A factor of 1 emits no op."""
        return x if factor == 1 else self.emit(Scale, x.width, x, factor)

    def added(self, x: Buffer, y: Buffer) -> Buffer:
        """x + y, in the profile's `compute` precision."""
        return self.rounded(self.emit(Add, x.width, x, y), self.profile.compute)

    def rotated(self, x: Buffer, signs: np.ndarray, block: int) -> Buffer:
        """The Hadamard rotation of x. Layers that read the same x share it, so they must agree on its arguments."""
        if x not in self._rotated:
            self._rotated[x] = self.emit(Hadamard, x.width, x, signs, block)
        return self._rotated[x]

    def selected(self, x: Buffer) -> Buffer:
        """The rows of x that need a result."""
        return x if x.selected else self.emit(Select, x.width, x)

    def finish(self, output: Buffer, chunk: int = 0) -> Program:
        """The program of the ops so far, whose result is `output`."""
        return Program(tuple(self.ops), self.weights, tuple(self.inputs), output, chunk)
