"""The ops of a forward pass."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ternkit._program.ops.base import Buffer, Op, _op
from ternkit._tensors import Precision

Function = Literal["gelu", "silu", "relu2"]
ElementwiseFunction = Literal["relu", "elu", "tanh", "sigmoid", "gelu_erf"]


@_op(weights="table")
class Gather(Op):
    """Looks up the row of `table` at each token's id, or at its position."""

    table: str
    by_position: bool = False


@_op()
class Waves(Op):
    """A RoPE table or sinusoids: column i is amplitude * cos or sin of the f32 product position * frequencies[i]."""

    frequencies: np.ndarray
    cosines: np.ndarray  # bool per column
    amplitude: float = 1.0


@_op(reads="x")
class Select(Op):
    """Keeps the rows that the step asks for."""

    x: Buffer


@_op(reads="x")
class Slice(Op):
    """The `out.width` columns of x from column `start` on."""

    x: Buffer
    start: int


@_op(reads="x y")
class Add(Op):
    """x + y, element by element."""

    x: Buffer
    y: Buffer


@_op(reads="x y")
class Multiply(Op):
    """x * y, element by element."""

    x: Buffer
    y: Buffer


@_op(reads="x")
class Clip(Op):
    """x, held between `low` and `high`. Either may be infinite."""

    x: Buffer
    low: float
    high: float


@_op(reads="x")
class Hadamard(Op):
    """Rotates x: H (signs * x), or signs * (H x) if `inverse`.

    H works on each run of `block` columns, a power of 2. Its entries are (-1)^popcount(i & j) / sqrt(block).
    """

    x: Buffer
    signs: np.ndarray  # 1 or -1 for each column
    block: int
    inverse: bool = False


@_op(reads="x")
class Scale(Op):
    """x * factor."""

    x: Buffer
    factor: float


@_op(reads="x")
class Round(Op):
    """Rounds x to f16, saturating, or to i8 with one scale per `block` (0: per row). The result is f32 again."""

    x: Buffer
    precision: Precision
    block: int = 0


@_op(reads="x", weights="gain shift")
class Norm(Op):
    """Normalises each row: LayerNorm if it has a shift, else RMSNorm."""

    x: Buffer
    gain: str
    shift: str | None
    epsilon: float


@_op(reads="x", weights="gain")
class HeadNorm(Op):
    """RMSNorm of each run of `head_dim` columns. All share the gain."""

    x: Buffer
    gain: str
    head_dim: int
    epsilon: float


@_op(reads="x", weights="gain shift mean variance")
class RunningNorm(Op):
    """BatchNorm on stored statistics."""

    x: Buffer
    gain: str
    shift: str
    mean: str
    variance: str
    epsilon: float


@_op(reads="x up")
class Activate(Op):
    """An activation function: function(x), times `up` if gated. `gelu` is x * sigmoid(1.702 x)."""

    x: Buffer
    up: Buffer | None
    function: Function


@_op(reads="x up")
class TanhGelu(Op):
    """GELU's tanh form, x * sigmoid(sqrt(8 / pi) (x + 0.044715 x^3)), times `up` if gated."""

    x: Buffer
    up: Buffer | None


@_op(reads="x")
class Elementwise(Op):
    """An activation function of imported MLPs. Below zero, `relu` is alpha x and `elu` is alpha (e^x - 1)."""

    x: Buffer
    function: ElementwiseFunction
    alpha: float = 0.0


@_op(reads="x waves")
class Rope(Op):
    """RoPE: rotates element j of each head with element j + head_dim / 2. `backwards` turns the other way."""

    x: Buffer
    waves: Buffer  # the RoPE table, head_dim wide: the cosines, then the sines
    backwards: bool = False


@_op(reads="x table")
class PartialRope(Op):
    """A Rope on the first `table.width` columns of each head. The other columns stay as they are."""

    x: Buffer
    table: Buffer  # the cosines, then the sines
    head_dim: int
    backwards: bool = False


@_op(reads="queries keys values")
class Attention(Op):
    """Appends keys and values to the cache, then attends to each token's own sequence up to its position."""

    queries: Buffer
    keys: Buffer
    values: Buffer
    layer: int
    head_dim: int
    slopes: np.ndarray | None = None  # ALiBi, per query head


@_op(reads="queries keys values")
class WindowAttention(Op):
    """An Attention in which a token sees only the last `window` keys, its own among them.

    `layer` is one of the cache's `window_layers`, which keep position p at p modulo `CacheShape.ring`.
    """

    queries: Buffer
    keys: Buffer
    values: Buffer
    layer: int
    head_dim: int
    slopes: np.ndarray | None
    window: int


# The next two ops are recurrent. Each owns as many floats of a sequence's state as it needs, from float `state` on,
# in a layout of the backend's choice. A token at position 0 starts from zeros, whatever they hold.


@_op(reads="x", weights="weight")
class CausalConv(Op):
    """A convolution along the sequence, of each column alone: the sum of weight[i] * x[t - taps + 1 + i].

    `weight` is floats (taps, width). The state is the last taps - 1 rows of x.
    """

    x: Buffer
    weight: str
    taps: int
    state: int


@dataclass(frozen=True)
class DeltaHeads:
    """The heads of a DeltaRule. Each key head serves a run of value_heads / key_heads value heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of all queries, all keys and all values."""
        return self.key_heads * self.key_dim, self.key_heads * self.key_dim, self.value_heads * self.value_dim

    @property
    def state_size(self) -> int:
        return self.value_heads * self.key_dim * self.value_dim


@_op(reads="x decay beta", weights="log_rate")
class DeltaRule(Op):
    """The gated delta rule. Each value head keeps a matrix S (key_dim, value_dim), and does this for each token:

        S = exp(-exp(log_rate) * softplus(decay)) * S
        S = S + outer(k, sigmoid(beta) * (v - S^T k))
        out = S^T q / sqrt(key_dim)

    q and k are first divided by sqrt(their sum of squares + 1e-6).
    """

    x: Buffer  # the queries, the keys and the values, side by side
    decay: Buffer  # this, `beta` and `log_rate` have a number for each value head
    beta: Buffer
    log_rate: str
    heads: DeltaHeads
    state: int


@_op(reads="logits")
class Route(Op):
    """Chooses each row's out.width / 2 likeliest experts: their numbers, best first, and then their probabilities.

    Of equal logits, the lower number is the better. With `renormalize`, the softmax is over the chosen ones alone.
    """

    logits: Buffer
    renormalize: bool


@_op(reads="x routes", weights="weight")
class ExpertMatMul(Op):
    """For each expert that a row has chosen, a MatMul by that expert's rows of `weight`. Results are side by side.

    `weight` holds the matrices of all `experts`, one below another. x is one input for all of a row's choices, or
    an input for each, side by side. `block` is a MatMul's, and applies to each input alone.
    """

    x: Buffer
    routes: Buffer  # a Route's result
    weight: str
    experts: int
    block: int = 0


@_op(reads="x routes")
class WeightedSum(Op):
    """Adds up the results that x holds side by side, each times its expert's probability in `routes`."""

    x: Buffer
    routes: Buffer


@_op(reads="x", weights="weight bias")
class MatMul(Op):
    """A linear layer: x W^T + bias.

    With a `block`, integer weights meet inputs rounded to int8, one scale per `block` inputs
    (a whole row, or a multiple of 16), and the sums under each pair of scales are exact.
    """

    x: Buffer
    weight: str
    bias: str | None = None
    block: int = 0


@_op(reads="x", weights="weight")
class MatMulTransposed(Op):
    """x W: the gradient of a MatMul's input, where x is that of its result.

    If `coarse`, a backend may round both sides to 12 bits or more, under a scale for each run of a sum.
    """

    x: Buffer
    weight: str
    coarse: bool = False


@_op(reads="x prior", weights="weight")
class ScreenedMatMul(Op):
    """`prior` plus the product of x and an i4 `weight`, which is rough outside each row's best results.

    A rough result takes the lower two bits of every code to be 1.5, and so needs half of the weight's bytes. Results
    are exact where the rough one reaches the `keep`-th best of a sample, which is every `stride`-th from the first.
    x is rounded to int8 per `block`, as in MatMul.
    """

    x: Buffer
    prior: Buffer
    weight: str
    block: int
    keep: int
    stride: int


@_op(reads="x scores", weights="weight")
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
        """How many places the kernel takes, down and across: the result's height and width."""
        down, across = ((self.image[i] + 2 * self.padding[i] - self.kernel[i]) // self.stride[i] + 1 for i in (0, 1))
        return down, across

    @property
    def patch(self) -> int:
        """The number of values under the kernel, which are ordered (kernel height, kernel width, channels)."""
        return self.kernel[0] * self.kernel[1] * self.image[2]


@_op(reads="x", weights="weight bias")
class Conv(Op):
    """A 2D convolution on float inputs: patch W^T + bias at each position. Each row of W makes one channel."""

    x: Buffer
    weight: str
    bias: str | None
    window: Window


@_op(reads="x")
class Pool(Op):
    """Max pooling if `largest`, else mean pooling, of each channel at each position. Its window has no padding."""

    x: Buffer
    window: Window
    largest: bool
