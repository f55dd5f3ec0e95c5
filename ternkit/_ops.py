"""The ops that programs are made of. `ternkit._reference` defines what each computes.

A buffer holds one row of f32 per token of the step or, once selected, per row that needs a result.
Ops refer to weights by name.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ternkit._precision import Precision

Function = Literal["gelu", "silu", "relu2"]


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    width: int
    selected: bool = False


@dataclass(frozen=True, eq=False)
class Op:
    out: Buffer

    @property
    def reads(self) -> list[Buffer]:
        return [value for field, value in vars(self).items() if isinstance(value, Buffer) and field != "out"]


@dataclass(frozen=True, eq=False)
class Gather(Op):
    """The row of a table at each token's id, or at its position."""

    table: str
    by_position: bool = False


@dataclass(frozen=True, eq=False)
class Waves(Op):
    """Column i is amplitude * cos or sin of the f32 product position * frequencies[i]."""

    frequencies: np.ndarray
    cosines: np.ndarray  # bool per column
    amplitude: float = 1.0


@dataclass(frozen=True, eq=False)
class Select(Op):
    """Keeps the rows that the step asks for."""

    x: Buffer


@dataclass(frozen=True, eq=False)
class Slice(Op):
    x: Buffer
    start: int  # first column


@dataclass(frozen=True, eq=False)
class Add(Op):
    x: Buffer
    y: Buffer


@dataclass(frozen=True, eq=False)
class Round(Op):
    """To f16, saturating; or to i8 with one scale per row. The result is f32 again."""

    x: Buffer
    precision: Precision


@dataclass(frozen=True, eq=False)
class Norm(Op):
    """LayerNorm if it has a shift, else RMSNorm."""

    x: Buffer
    gain: str
    shift: str | None
    epsilon: float


@dataclass(frozen=True, eq=False)
class RunningNorm(Op):
    """BatchNorm on stored statistics."""

    x: Buffer
    gain: str
    shift: str
    mean: str
    variance: str
    epsilon: float


@dataclass(frozen=True, eq=False)
class Activate(Op):
    """function(x), times `up` if gated. `gelu` is x * sigmoid(1.702 x)."""

    x: Buffer
    up: Buffer | None
    function: Function


@dataclass(frozen=True, eq=False)
class Rope(Op):
    """Rotates element j of each head with element j + head_dim / 2."""

    x: Buffer
    waves: Buffer  # head_dim wide: the cosines, then the sines


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """Stores keys and values in the cache, then attends to each token's own sequence up to its position."""

    queries: Buffer
    keys: Buffer
    values: Buffer
    layer: int
    head_dim: int
    slopes: np.ndarray | None = None  # ALiBi, per query head


@dataclass(frozen=True, eq=False)
class MatMul(Op):
    """x W^T + bias.

    With a `block`, integer weights meet inputs rounded to int8, one scale per `block` inputs
    (a whole row, or a multiple of 16), and the sums under each pair of scales are exact.
    """

    x: Buffer
    weight: str
    bias: str | None = None
    block: int = 0


@dataclass(frozen=True, eq=False)
class MatMulTransposed(Op):
    """x W for a ternary W: the gradient of a product's input."""

    x: Buffer
    weight: str


@dataclass(frozen=True, eq=False)
class Rescore(Op):
    """`scores`, with each row's best `keep` replaced by the product of x and those rows of a float `weight`."""

    x: Buffer
    scores: Buffer
    weight: str
    keep: int
