"""The ops that only training uses.

A training step selects every row, and holds whole sequences one after another. A gradient is that of the loss, and `dy`
is the gradient of the forward op's result.
"""

from typing import Literal

import numpy as np

from ternkit._program.ops.base import Buffer, Op, _op
from ternkit._program.ops.inference import DeltaHeads, ElementwiseFunction, Function, Window

Optimizer = Literal["sgd", "sgd_momentum", "adam", "adamw", "muon", "adamwquant"]
BlockOptimizer = Literal["adamw8bit", "hc8"]  # see `ternkit._program.reference.compact`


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
