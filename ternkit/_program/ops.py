"""The ops that programs are made of. `ternkit._program.reference` defines what each computes.

A buffer holds one row of f32 per token of the step or, once selected, per row that needs a result.
Ops refer to weights by name. Gradients and optimiser state are weights too; the ops that write them
have a result without columns.

A released op never gains a field or a meaning: a backend refuses an op that it lacks, but would miss those.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ternkit._tensors.precision import Precision

Function = Literal["gelu", "silu", "relu2"]
Curve = Literal["relu", "elu", "tanh", "sigmoid", "gelu_erf"]
Optimizer = Literal["sgd", "sgd_momentum", "adam", "adamw", "muon", "adamwquant"]
BlockOptimizer = Literal["adamw8bit", "hc8"]  # see `ternkit._program.reference.blocks`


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
class Scale(Op):
    x: Buffer
    factor: float


@dataclass(frozen=True, eq=False)
class Round(Op):
    """To f16, saturating; or to i8 with one scale per `block` (0: per row). The result is f32 again."""

    x: Buffer
    precision: Precision
    block: int = 0


@dataclass(frozen=True, eq=False)
class Norm(Op):
    """LayerNorm if it has a shift, else RMSNorm."""

    x: Buffer
    gain: str
    shift: str | None
    epsilon: float


@dataclass(frozen=True, eq=False)
class HeadNorm(Op):
    """RMSNorm of each run of `head_dim` columns. All share the gain."""

    x: Buffer
    gain: str
    head_dim: int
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
class TanhGelu(Op):
    """x * sigmoid(sqrt(8 / pi) (x + 0.044715 x^3)), which is GELU's tanh form; times `up` if gated."""

    x: Buffer
    up: Buffer | None


@dataclass(frozen=True, eq=False)
class Elementwise(Op):
    """The activations of imported MLPs. Below zero, `relu` is alpha x and `elu` is alpha (e^x - 1)."""

    x: Buffer
    function: Curve
    alpha: float = 0.0


@dataclass(frozen=True, eq=False)
class Rope(Op):
    """Rotates element j of each head with element j + head_dim / 2."""

    x: Buffer
    waves: Buffer  # head_dim wide: the cosines, then the sines
    backwards: bool = False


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
    """x W: the gradient of a product's input.

    If `coarse`, a backend may round both sides to 12 bits or more, under a scale for each run of a sum.
    """

    x: Buffer
    weight: str
    coarse: bool = False


@dataclass(frozen=True, eq=False)
class Rescore(Op):
    """`scores`, with each row's best `keep` replaced by the product of x and those rows of a float `weight`."""

    x: Buffer
    scores: Buffer
    weight: str
    keep: int


@dataclass(frozen=True)
class Window:
    """A kernel that slides over an image. A row of a buffer is one image, and pairs are (down, across)."""

    image: tuple[int, int, int]  # height, width and channels, in the order of its values
    kernel: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int] = (0, 0)  # zeros on both sides, fewer than the kernel is long

    @property
    def positions(self) -> tuple[int, int]:
        down, across = ((self.image[i] + 2 * self.padding[i] - self.kernel[i]) // self.stride[i] + 1 for i in (0, 1))
        return down, across

    @property
    def patch(self) -> int:
        """The values under the kernel: (kernel height, kernel width, channels)."""
        return self.kernel[0] * self.kernel[1] * self.image[2]


@dataclass(frozen=True, eq=False)
class Conv(Op):
    """patch W^T + bias at each position, on float inputs: an image with a channel for each row of the weight."""

    x: Buffer
    weight: str
    bias: str | None
    window: Window


@dataclass(frozen=True, eq=False)
class Pool(Op):
    """The largest value of each channel at each position, or else their mean. Its window has no padding."""

    x: Buffer
    window: Window
    largest: bool


# Only training uses the ops below. Its steps select every row, and hold whole sequences one after another.


@dataclass(frozen=True, eq=False)
class Unselect(Op):
    """The inverse of Select."""

    x: Buffer


@dataclass(frozen=True, eq=False)
class Pad(Op):
    """The inverse of Slice: zeros, with x from column `start` on."""

    x: Buffer
    start: int


@dataclass(frozen=True, eq=False)
class RoundToWidth(Op):
    """To signed integers of `widths[index]` bits, 2 to 20, under each row's largest magnitude. The result is f32.

    Like an Update's schedule, `widths` is written by the host between steps.
    """

    x: Buffer
    widths: str
    index: int


@dataclass(frozen=True, eq=False)
class CrossEntropy(Op):
    """Two columns: the weighted loss, and the log of the softmax's sum."""

    logits: Buffer
    targets: Buffer  # some class numbers, then as many weights


@dataclass(frozen=True, eq=False)
class CrossEntropyGradient(Op):
    """Of the loss, by the logits."""

    logits: Buffer
    targets: Buffer
    loss: Buffer  # CrossEntropy's result


@dataclass(frozen=True, eq=False)
class NormGradient(Op):
    """By a Norm's input."""

    x: Buffer
    dy: Buffer
    gain: str
    centred: bool
    epsilon: float


@dataclass(frozen=True, eq=False)
class HeadNormGradient(Op):
    """By a HeadNorm's input and then, in `head_dim` more columns, each row's share of that by the gain."""

    x: Buffer
    dy: Buffer
    gain: str
    head_dim: int
    epsilon: float


@dataclass(frozen=True, eq=False)
class ActivateGradient(Op):
    """By an Activate's x."""

    x: Buffer
    dy: Buffer
    up: Buffer | None
    function: Function


@dataclass(frozen=True, eq=False)
class TanhGeluGradient(Op):
    """By a TanhGelu's x."""

    x: Buffer
    dy: Buffer
    up: Buffer | None


@dataclass(frozen=True, eq=False)
class ElementwiseGradient(Op):
    x: Buffer
    dy: Buffer
    function: Curve
    alpha: float = 0.0


@dataclass(frozen=True, eq=False)
class AttentionGradient(Op):
    """By the queries, the keys and the values, side by side. It does not use the cache."""

    queries: Buffer
    keys: Buffer
    values: Buffer
    dy: Buffer
    head_dim: int
    slopes: np.ndarray | None


@dataclass(frozen=True, eq=False)
class MatMulGradient(Op):
    """Adds dy^T x to `gradient`."""

    dy: Buffer
    x: Buffer
    gradient: str
    coarse: bool = False  # as in MatMulTransposed


@dataclass(frozen=True, eq=False)
class ConvTransposed(Op):
    """The gradient of a Conv's input, from that of its result."""

    x: Buffer
    weight: str
    window: Window


@dataclass(frozen=True, eq=False)
class ConvGradient(Op):
    """Adds dy^T patches to `gradient`."""

    dy: Buffer
    x: Buffer
    gradient: str
    window: Window


@dataclass(frozen=True, eq=False)
class PoolGradient(Op):
    """By a Pool's x. Of equal largest values, the first in a window's rows takes all."""

    x: Buffer
    dy: Buffer
    window: Window
    largest: bool


@dataclass(frozen=True, eq=False)
class SumRows(Op):
    """Adds dy's rows, times x's if there is an x, to the vector `gradient`."""

    dy: Buffer
    x: Buffer | None
    gradient: str


@dataclass(frozen=True, eq=False)
class GatherGradient(Op):
    """Adds each row of dy to the row of `gradient` at its token's id or position."""

    dy: Buffer
    gradient: str
    by_position: bool


@dataclass(frozen=True, eq=False)
class ScaleGradient(Op):
    """Multiplies `gradient` by the size of the scales of the latents `weight`."""

    weight: str
    gradient: str


@dataclass(frozen=True, eq=False)
class SumSquares(Op):
    """Of a weight, into the single number `total`."""

    weight: str
    total: str


@dataclass(frozen=True, eq=False)
class Update(Op):
    """One optimiser step, which leaves `gradient` zero."""

    weight: str
    gradient: str
    moments: tuple[str, ...]
    schedule: str  # four factors: on the rate, the gradient, and the first and second moment
    optimizer: Optimizer
    rate: float
    decay: float
    betas: tuple[float, float]
    epsilon: float


@dataclass(frozen=True, eq=False)
class StochasticUpdate(Op):
    """An Update of an f32 or bf16 weight, by any optimiser. Its dice follow from seed, step and element alone."""

    weight: str
    gradient: str
    moments: tuple[str, ...]  # a block optimiser has one, whose words are its blocks
    schedule: str  # an Update's four factors, then hc8's gain in Q15, and the step's number
    optimizer: Optimizer | BlockOptimizer
    rate: float
    decay: float
    betas: tuple[float, float]
    epsilon: float
    seed: int  # below 2^31


@dataclass(frozen=True, eq=False)
class Requantize(Op):
    """Rounds latents to codes again, and counts those that changed in `changes`. Nothing else rounds them.

    Ternary scales first become the mean magnitude of their cells.
    """

    weight: str
    changes: str
