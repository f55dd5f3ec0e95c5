"""The ops that programs are made of. `ternkit._program.reference` defines what each computes.

An op reads buffers and writes one, `out`. A buffer holds a row of f32 for each token of the step or, after a Select,
for each token that needs a result. Ops refer to weights by name. Gradients and the optimiser's state are weights too,
and an op that changes weights has an `out` without columns.

A released op never gains a field or a meaning: a backend refuses an op that it lacks, but would miss those.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeVar, dataclass_transform

import numpy as np

from ternkit._tensors import Precision

Function = Literal["gelu", "silu", "relu2"]
ElementwiseFunction = Literal["relu", "elu", "tanh", "sigmoid", "gelu_erf"]
Optimizer = Literal["sgd", "sgd_momentum", "adam", "adamw", "muon", "adamwquant"]
BlockOptimizer = Literal["adamw8bit", "hc8"]  # see `ternkit._program.reference.compact`


@dataclass(frozen=True, eq=False)
class Buffer:
    """An op's result or a program's input: `width` f32 columns, and a row for each token or `selected` token."""

    name: str
    width: int
    selected: bool = False


@dataclass(frozen=True, eq=False)
class Op:
    """One instruction of a program. Each subclass adds its operands as fields."""

    out: Buffer

    # The names of fields, which `_op` sets.
    _reads: ClassVar[list[str] | None] = None
    _weights: ClassVar[list[str]] = []
    _writes: ClassVar[list[str]] = []

    @property
    def reads(self) -> list[Buffer]:
        """The buffers that it reads, in the order of its fields."""
        if self._reads is None:  # a plugin's own op, which is a plain dataclass
            return [value for name, value in vars(self).items() if isinstance(value, Buffer) and name != "out"]
        return [buffer for name in self._reads if (buffer := getattr(self, name))]

    @property
    def weights_read(self) -> list[str]:
        """The names of the weights that it reads and leaves as they are."""
        return self._names_in(self._weights)

    @property
    def weights_written(self) -> list[str]:
        """The names of the weights that it changes in place."""
        return self._names_in(self._writes)

    def _names_in(self, fields: list[str]) -> list[str]:
        names: list[str | None] = []
        for field in fields:
            value = getattr(self, field)
            names += value if isinstance(value, tuple) else [value]
        return [name for name in names if name]


_Op = TypeVar("_Op", bound=Op)


@dataclass_transform(eq_default=False, frozen_default=True)
def _op(reads: str = "", weights: str = "", writes: str = "") -> Callable[[type[_Op]], type[_Op]]:
    """Declares an op: which of its fields hold buffers that it reads, weights that it reads, and weights it changes."""

    def declare(kind: type[_Op]) -> type[_Op]:
        kind._reads = reads.split()
        kind._weights = weights.split()
        kind._writes = writes.split()
        return dataclass(frozen=True, eq=False)(kind)

    return declare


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


# Only training uses the ops below. Its steps select every row, and hold whole sequences one after another.
# A gradient is that of the loss, and `dy` is the gradient of the forward op's result.


@_op(reads="x")
class Unselect(Op):
    """The inverse of Select: it makes the selected rows a row for each token again."""

    x: Buffer


@_op(reads="x")
class Pad(Op):
    """The inverse of Slice: zeros, with x from column `start` on."""

    x: Buffer
    start: int


@_op(reads="x", weights="widths")
class RoundToWidth(Op):
    """Rounds x to signed integers of `widths[index]` bits, 2 to 20, under each row's largest magnitude.

    The result is f32. Like an Update's schedule, `widths` is written by the host between steps.
    """

    x: Buffer
    widths: str
    index: int


@_op(reads="logits targets")
class CrossEntropy(Op):
    """The loss of each row, in two columns: the weighted cross-entropy, and the log of the softmax's sum."""

    logits: Buffer
    targets: Buffer  # some class numbers, then as many weights


@_op(reads="logits targets loss")
class CrossEntropyGradient(Op):
    """The gradient of a CrossEntropy's logits."""

    logits: Buffer
    targets: Buffer
    loss: Buffer  # CrossEntropy's result


@_op(reads="x dy", weights="gain")
class NormGradient(Op):
    """The gradient of a Norm's x. It is `centred` for LayerNorm."""

    x: Buffer
    dy: Buffer
    gain: str
    centred: bool
    epsilon: float


@_op(reads="x dy", weights="gain")
class HeadNormGradient(Op):
    """The gradient of a HeadNorm's x and then, in `head_dim` more columns, each row's share of the gain's."""

    x: Buffer
    dy: Buffer
    gain: str
    head_dim: int
    epsilon: float


@_op(reads="x dy up")
class ActivateGradient(Op):
    """The gradient of an Activate's x."""

    x: Buffer
    dy: Buffer
    up: Buffer | None
    function: Function


@_op(reads="x dy up")
class TanhGeluGradient(Op):
    """The gradient of a TanhGelu's x."""

    x: Buffer
    dy: Buffer
    up: Buffer | None


@_op(reads="x dy")
class ElementwiseGradient(Op):
    """The gradient of an Elementwise's x."""

    x: Buffer
    dy: Buffer
    function: ElementwiseFunction
    alpha: float = 0.0


@_op(reads="queries keys values dy")
class AttentionGradient(Op):
    """The gradients of an Attention's queries, keys and values, side by side. It does not use the cache."""

    queries: Buffer
    keys: Buffer
    values: Buffer
    dy: Buffer
    head_dim: int
    slopes: np.ndarray | None


@_op(reads="queries keys values dy")
class WindowAttentionGradient(Op):
    """An AttentionGradient for a WindowAttention."""

    queries: Buffer
    keys: Buffer
    values: Buffer
    dy: Buffer
    head_dim: int
    slopes: np.ndarray | None
    window: int


@_op(reads="x dy")
class ClipGradient(Op):
    """The gradient of a Clip's x: dy where x is within the bounds or on one, and else zero."""

    x: Buffer
    dy: Buffer
    low: float
    high: float


@_op(reads="x", weights="weight")
class CausalConvTransposed(Op):
    """The gradient of a CausalConv's input, where x is that of its result."""

    x: Buffer
    weight: str
    taps: int


@_op(reads="dy x", writes="gradient")
class CausalConvGradient(Op):
    """Adds to `gradient`, which is that of a CausalConv's weight."""

    dy: Buffer
    x: Buffer
    gradient: str
    taps: int


@_op(reads="x decay beta dy", weights="log_rate")
class DeltaRuleGradient(Op):
    """The gradients of a DeltaRule's x, decay and beta, and then each row's share of log_rate's, side by side."""

    x: Buffer
    decay: Buffer
    beta: Buffer
    dy: Buffer
    log_rate: str
    heads: DeltaHeads


@_op(reads="logits routes dy")
class RouteGradient(Op):
    """The gradient of a Route's logits. Only dy's second half counts, since a choice has no gradient."""

    logits: Buffer
    routes: Buffer
    dy: Buffer
    renormalize: bool


@_op(reads="x routes", weights="weight")
class ExpertMatMulTransposed(Op):
    """The gradient of an ExpertMatMul's input, where x is that of its result. Its width says which kind of input."""

    x: Buffer
    routes: Buffer
    weight: str
    experts: int
    coarse: bool = False  # as in MatMulTransposed


@_op(reads="dy routes x", writes="gradient")
class ExpertMatMulGradient(Op):
    """Adds to `gradient`, which is that of an ExpertMatMul's weight. It rounds x by `block`, as that op did."""

    dy: Buffer
    routes: Buffer
    x: Buffer
    gradient: str
    experts: int
    block: int = 0
    coarse: bool = False


@_op(reads="x routes dy")
class WeightedSumGradient(Op):
    """The gradients of a WeightedSum's x and routes, side by side. That of an expert's number is zero."""

    x: Buffer
    routes: Buffer
    dy: Buffer


@_op(reads="dy x", writes="gradient")
class MatMulGradient(Op):
    """Adds dy^T x to `gradient`, which is that of a MatMul's weight."""

    dy: Buffer
    x: Buffer
    gradient: str
    coarse: bool = False  # as in MatMulTransposed


@_op(reads="x", weights="weight")
class ConvTransposed(Op):
    """The gradient of a Conv's input, where x is that of its result."""

    x: Buffer
    weight: str
    window: Window


@_op(reads="dy x", writes="gradient")
class ConvGradient(Op):
    """Adds dy^T patches to `gradient`, which is that of a Conv's weight."""

    dy: Buffer
    x: Buffer
    gradient: str
    window: Window


@_op(reads="x dy")
class PoolGradient(Op):
    """The gradient of a Pool's x. Of equal largest values, the first in a window's rows takes all."""

    x: Buffer
    dy: Buffer
    window: Window
    largest: bool


@_op(reads="dy x", writes="gradient")
class SumRows(Op):
    """Adds dy's rows, times x's if there is an x, to the vector `gradient`."""

    dy: Buffer
    x: Buffer | None
    gradient: str


@_op(reads="dy", writes="gradient")
class GatherGradient(Op):
    """Adds each row of dy to the row of `gradient` at its token's id or position."""

    dy: Buffer
    gradient: str
    by_position: bool


@_op(weights="weight", writes="gradient")
class ScaleGradient(Op):
    """Multiplies `gradient` by the magnitude of each cell's scale in the latents `weight`."""

    weight: str
    gradient: str


@_op(weights="weight", writes="total")
class SumSquares(Op):
    """Writes the sum of a weight's squares into the single number `total`."""

    weight: str
    total: str


@_op(weights="schedule", writes="weight gradient moments")
class Update(Op):
    """One optimiser step on `weight` and its `moments`, which leaves `gradient` zero."""

    weight: str
    gradient: str
    moments: tuple[str, ...]
    schedule: str  # four factors: on the rate, the gradient, and the first and second moment
    optimizer: Optimizer
    rate: float
    decay: float
    betas: tuple[float, float]
    epsilon: float


@_op(weights="schedule", writes="weight gradient moments")
class StochasticUpdate(Op):
    """An Update of an f32 or bf16 weight, by any optimiser. Only seed, step and element set its rounding noise."""

    weight: str
    gradient: str
    moments: tuple[str, ...]  # a block optimiser has one, whose 32-bit words hold its blocks
    schedule: str  # an Update's four factors, then hc8's gain in Q15, and the step's number
    optimizer: Optimizer | BlockOptimizer
    rate: float
    decay: float
    betas: tuple[float, float]
    epsilon: float
    seed: int  # below 2^31


@_op(writes="weight changes")
class Requantize(Op):
    """Rounds latents to codes again, and counts those that changed in `changes`. Nothing else rounds them.

    Ternary scales first become the mean magnitude of their cells.
    """

    weight: str
    changes: str


@_op(weights="a b", writes="weight changes")
class Merge(Op):
    """Sets the codes that products use for a packed weight to clip(stored + floor(U + factor * B A / scale)).

    The stored codes and the scales stay. U is noise in [0, 1) that only `seed` and the element set, so a small update
    changes a matching share of codes. For several experts, `a` and `b` hold each one's, one below another.
    `changes` counts the codes that differ from the last ones used.
    """

    weight: str
    a: str  # f32 (experts * rank, inputs)
    b: str  # f32 (rows of the weight, rank)
    factor: float
    seed: int  # below 2^31
    changes: str
