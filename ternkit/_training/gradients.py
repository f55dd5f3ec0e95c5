"""The backward program, from one rule per op. Gradients pass straight through all rounding."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from ternkit._program import Buffer, Builder, Op, ops, with_buffers
from ternkit._tensors import Precision, Tensor

_NORMS = ops.Norm | ops.HeadNorm | ops.RunningNorm
_ACTIVATIONS = ops.Activate | ops.TanhGelu | ops.Clip | ops.Multiply
# These are always recomputed: that takes little time, and halves what a step keeps.
_CHEAP = _NORMS | _ACTIVATIONS | ops.Round | ops.Slice | ops.Rope | ops.PartialRope | ops.Hadamard


def gradient_of(parameter: str) -> str:
    return f"{parameter}:gradient"


class Backward:
    """Appends to `b` the ops that add each trained parameter's gradient to the weight `gradient_of` it."""

    def __init__(
        self,
        b: Builder,
        trained: Collection[str],
        cache: Precision,
        recompute: bool = False,
        inputs: Collection[Buffer] = (),
    ) -> None:
        """The `inputs` get a gradient too."""
        self.b = b
        self._trained = trained
        self.cache = cache
        self._recompute = recompute
        self._forward = list(b.ops)
        self._producers = {op.out: op for op in b.ops}
        self._gradients: dict[Buffer, Buffer] = {}
        self._saved: dict[tuple[Buffer, Precision, int], Buffer] = {}
        self._needs_gradient = set(inputs)  # and what depends on them, or on a trained parameter
        for op in b.ops:
            if self._parameters(op) or self._needs_gradient.intersection(op.reads):
                self._needs_gradient.add(op.out)

    def _parameters(self, op: Op) -> list[str]:
        merges = [self.b.merges[name] for name in op.weights_read if name in self.b.merges]
        return [name for reader in (op, *merges) for name in reader.weights_read if name in self._trained]

    def emit(self, output: Buffer, gradient: Buffer, finished: Callable[[str], None] = lambda name: None) -> None:
        """Backpropagates `gradient`. Calls `finished` once a parameter's gradient is whole and no op still reads it."""
        self._gradients[output] = gradient
        uses = Counter(name for op in self._forward for name in self._parameters(op))
        ready = []
        for op in reversed(self._forward):
            if op.out in self._gradients and op.out in self._needs_gradient:
                _RULES[type(op)](op, self._gradients.pop(op.out), self)
            uses.subtract(self._parameters(op))
            ready += [name for name in self._parameters(op) if not uses[name]]
            while ready and (isinstance(op, ops.Select) or not op.out.selected):  # selected rows come a chunk at a time
                finished(ready.pop())

    def of_input(self, x: Buffer) -> Buffer:
        """The gradient of one of the `inputs`, after `emit`."""
        return self._gradients[x]

    def add_to(self, to: Buffer | None, make: Callable[[], Buffer]) -> None:
        """Adds `make()` to the gradient of `to`. If `to` needs none, `make` is not called."""
        if to and to in self._needs_gradient:
            new = make()
            old = self._gradients.get(to)
            self._gradients[to] = self.b.emit(ops.Add, to.width, old, new) if old else new

    def add_parts(self, joined: Buffer, *inputs: Buffer) -> None:
        """Adds to the gradient of each of `inputs` its own columns of `joined`, where they stand side by side."""
        for x, start in zip(inputs, accumulate((x.width for x in inputs), initial=0), strict=False):
            self.add_to(x, partial(self.b.emit, ops.Slice, x.width, joined, start))

    @property
    def coarse(self) -> bool:
        """Whether products may round to 12 bits, which is far finer than the forward pass's int8."""
        return self.b.rounding and self.b.profile.param is not Precision.F32

    def gradient(self, parameter: str | None) -> str | None:
        """The name of a parameter's gradient, or None if it is frozen or absent."""
        return gradient_of(parameter) if parameter and parameter in self._trained else None

    def _keeps_output(self, op: Op) -> bool:
        if op.out.selected or op.out in self.b.boundaries or isinstance(op, ops.Waves):
            return True
        return not self._recompute and not isinstance(op, _CHEAP)

    def saved(self, x: Buffer, precision: Precision = Precision.F32, block: int = 0) -> Buffer:
        """A forward value, kept or computed again, and rounded to `precision`."""
        key = (x, precision, block)
        if key in self._saved:
            return self._saved[key]
        op = self._producers.get(x)
        if precision is not Precision.F32:
            x = self.b.emit(ops.Round, x.width, self.saved(x), precision, block)
        elif op and not self._keeps_output(op):
            x = replace(x, name=f"{x.name}'")
            again = with_buffers(op, self.saved)  # this recomputes any inputs that were not kept
            self.b.ops.append(replace(again, out=x))
        self._saved[key] = x
        return x

    def constant(self, value: float, width: int) -> str:
        name = f"constant:{value}:{width}"
        if name not in self.b.weights:
            self.b.weights = {**self.b.weights, name: Tensor.from_floats(np.full(width, value, np.float32))}
        return name


def _pass_on(op: ops.Add | ops.Round, dy: Buffer, g: Backward) -> None:
    for x in op.reads:
        g.add_to(x, lambda: dy)


def _gather(op: ops.Gather, dy: Buffer, g: Backward) -> None:
    g.b.emit(ops.GatherGradient, 0, dy, gradient_of(op.table), op.by_position)


def _norm(op: ops.Norm | ops.RunningNorm, dy: Buffer, g: Backward) -> None:
    """The rule for all three norms. BatchNorm keeps its stored statistics, so it is an affine map."""
    b = g.b
    width = dy.width
    x = g.saved(op.x)
    ones = g.constant(1, width)
    zeros = g.constant(0, width)
    if gradient := g.gradient(op.shift):
        b.emit(ops.SumRows, 0, dy, None, gradient)
    if gradient := g.gradient(op.gain):
        fields: dict[str, Any] = {"x": x, "gain": ones, "shift": zeros if op.shift else None}
        normalized = replace(op, out=replace(x, name=f"{op.out.name} plain"), **fields)
        b.ops.append(normalized)
        b.emit(ops.SumRows, 0, dy, normalized.out, gradient)
    if isinstance(op, ops.Norm):
        g.add_to(op.x, lambda: b.emit(ops.NormGradient, width, x, dy, op.gain, bool(op.shift), op.epsilon))
    else:
        g.add_to(op.x, lambda: b.emit(ops.RunningNorm, width, dy, op.gain, zeros, zeros, op.variance, op.epsilon))


def _head_norm(op: ops.HeadNorm, dy: Buffer, g: Backward) -> None:
    b = g.b
    size = op.head_dim
    joined = b.emit(ops.HeadNormGradient, dy.width + size, g.saved(op.x), dy, op.gain, size, op.epsilon)
    if gradient := g.gradient(op.gain):
        b.emit(ops.SumRows, 0, b.emit(ops.Slice, size, joined, dy.width), None, gradient)
    g.add_parts(joined, op.x)


def _activate(op: ops.Activate, dy: Buffer, g: Backward) -> None:
    x = g.saved(op.x)
    up = g.saved(op.up) if op.up else None
    g.add_to(op.x, lambda: g.b.emit(ops.ActivateGradient, x.width, x, dy, up, op.function))
    g.add_to(op.up, lambda: g.b.emit(ops.Activate, x.width, x, dy, op.function))


def _tanh_gelu(op: ops.TanhGelu, dy: Buffer, g: Backward) -> None:
    x = g.saved(op.x)
    up = g.saved(op.up) if op.up else None
    g.add_to(op.x, lambda: g.b.emit(ops.TanhGeluGradient, x.width, x, dy, up))
    g.add_to(op.up, lambda: g.b.emit(ops.TanhGelu, x.width, x, dy))


def _elementwise(op: ops.Elementwise, dy: Buffer, g: Backward) -> None:
    g.add_to(op.x, lambda: g.b.emit(ops.ElementwiseGradient, dy.width, g.saved(op.x), dy, op.function, op.alpha))


def _partial_rope(op: ops.PartialRope, dy: Buffer, g: Backward) -> None:
    g.add_to(op.x, lambda: g.b.emit(ops.PartialRope, dy.width, dy, op.table, op.head_dim, backwards=True))


def _multiply(op: ops.Multiply, dy: Buffer, g: Backward) -> None:
    g.add_to(op.x, lambda: g.b.emit(ops.Multiply, dy.width, dy, g.saved(op.y)))
    g.add_to(op.y, lambda: g.b.emit(ops.Multiply, dy.width, dy, g.saved(op.x)))


def _clip(op: ops.Clip, dy: Buffer, g: Backward) -> None:
    g.add_to(op.x, lambda: g.b.emit(ops.ClipGradient, dy.width, g.saved(op.x), dy, op.low, op.high))


def _hadamard(op: ops.Hadamard, dy: Buffer, g: Backward) -> None:
    g.add_to(op.x, lambda: g.b.emit(ops.Hadamard, dy.width, dy, op.signs, op.block, not op.inverse))


def _attention(op: ops.Attention | ops.WindowAttention, dy: Buffer, g: Backward) -> None:
    q = g.saved(op.queries)
    k = g.saved(op.keys, g.cache)
    v = g.saved(op.values, g.cache)
    width = q.width + 2 * k.width
    if isinstance(op, ops.WindowAttention):
        joined = g.b.emit(ops.WindowAttentionGradient, width, q, k, v, dy, op.head_dim, op.slopes, op.window)
    else:
        joined = g.b.emit(ops.AttentionGradient, width, q, k, v, dy, op.head_dim, op.slopes)
    g.add_parts(joined, op.queries, op.keys, op.values)


def _causal_conv(op: ops.CausalConv, dy: Buffer, g: Backward) -> None:
    if gradient := g.gradient(op.weight):
        g.b.emit(ops.CausalConvGradient, 0, dy, g.saved(op.x), gradient, op.taps)
    g.add_to(op.x, lambda: g.b.emit(ops.CausalConvTransposed, dy.width, dy, op.weight, op.taps))


def _delta_rule(op: ops.DeltaRule, dy: Buffer, g: Backward) -> None:
    b = g.b
    heads = op.heads.value_heads
    x, decay, beta = map(g.saved, op.reads)
    joined = b.emit(ops.DeltaRuleGradient, x.width + 3 * heads, x, decay, beta, dy, op.log_rate, op.heads)
    if gradient := g.gradient(op.log_rate):
        b.emit(ops.SumRows, 0, b.emit(ops.Slice, heads, joined, joined.width - heads), None, gradient)
    g.add_parts(joined, *op.reads)


def _route(op: ops.Route, dy: Buffer, g: Backward) -> None:
    logits = g.saved(op.logits)
    g.add_to(op.logits, lambda: g.b.emit(ops.RouteGradient, logits.width, logits, g.saved(op.out), dy, op.renormalize))


def _expert_matmul(op: ops.ExpertMatMul, dy: Buffer, g: Backward) -> None:
    b = g.b
    routes = g.saved(op.routes)
    if gradient := g.gradient(op.weight):
        b.emit(ops.ExpertMatMulGradient, 0, dy, routes, g.saved(op.x), gradient, op.experts, op.block, g.coarse)
    if merge := b.merges.get(op.weight):
        _merged_experts_factors(merge, op, dy, g)
    g.add_to(op.x, lambda: b.emit(ops.ExpertMatMulTransposed, op.x.width, dy, routes, op.weight, op.experts, g.coarse))


def _weighted_sum(op: ops.WeightedSum, dy: Buffer, g: Backward) -> None:
    joined = g.b.emit(ops.WeightedSumGradient, op.x.width + op.routes.width, g.saved(op.x), g.saved(op.routes), dy)
    g.add_parts(joined, op.x, op.routes)


def _merged_factors(merge: ops.Merge, x: Buffer, dy: Buffer, g: Backward) -> None:
    """The gradients of an adapter inside the rounding, which are those that it would have outside."""
    b = g.b
    rank = b.weights[merge.b].shape[1]
    if gradient := g.gradient(merge.b):
        low = b.scaled(b.emit(ops.MatMul, rank, x, merge.a), merge.factor)
        b.emit(ops.MatMulGradient, 0, dy, low, gradient, g.coarse)
    if gradient := g.gradient(merge.a):
        d_low = b.scaled(b.emit(ops.MatMulTransposed, rank, dy, merge.b, g.coarse), merge.factor)
        b.emit(ops.MatMulGradient, 0, d_low, x, gradient, g.coarse)


def _merged_experts_factors(merge: ops.Merge, op: ops.ExpertMatMul, dy: Buffer, g: Backward) -> None:
    b = g.b
    x = g.saved(op.x)
    routes = g.saved(op.routes)
    width = routes.width // 2 * b.weights[merge.b].shape[1]  # the rank, for each choice
    if gradient := g.gradient(merge.b):
        low = b.scaled(b.emit(ops.ExpertMatMul, width, x, routes, merge.a, op.experts), merge.factor)
        b.emit(ops.ExpertMatMulGradient, 0, dy, routes, low, gradient, op.experts, 0, g.coarse)
    if gradient := g.gradient(merge.a):
        d_low = b.emit(ops.ExpertMatMulTransposed, width, dy, routes, merge.b, op.experts, g.coarse)
        b.emit(ops.ExpertMatMulGradient, 0, b.scaled(d_low, merge.factor), routes, x, gradient, op.experts, 0, g.coarse)


def _matmul(op: ops.MatMul, dy: Buffer, g: Backward) -> None:
    if gradient := g.gradient(op.bias):
        g.b.emit(ops.SumRows, 0, dy, None, gradient)
    if gradient := g.gradient(op.weight):
        x = g.saved(op.x, Precision.I8 if op.block else Precision.F32, op.block)
        g.b.emit(ops.MatMulGradient, 0, dy, x, gradient, g.coarse)
    if merge := g.b.merges.get(op.weight):
        _merged_factors(merge, g.saved(op.x), dy, g)
    g.add_to(op.x, lambda: g.b.emit(ops.MatMulTransposed, op.x.width, dy, op.weight, g.coarse))


def _conv(op: ops.Conv, dy: Buffer, g: Backward) -> None:
    b = g.b
    down, across = op.window.positions
    if gradient := g.gradient(op.bias):  # each channel's sum: the mean of its columns' means, times its pixels
        channels = dy.width // (down * across)
        column = ops.Window((down, across, channels), (down, 1), (1, 1))
        columns = b.emit(ops.Pool, across * channels, dy, column, False)
        means = b.emit(ops.Pool, channels, columns, ops.Window((1, across, channels), (1, across), (1, 1)), False)
        b.emit(ops.SumRows, 0, b.scaled(means, down * across), None, gradient)
    if gradient := g.gradient(op.weight):
        b.emit(ops.ConvGradient, 0, dy, g.saved(op.x), gradient, op.window)
    g.add_to(op.x, lambda: b.emit(ops.ConvTransposed, op.x.width, dy, op.weight, op.window))


def _pool(op: ops.Pool, dy: Buffer, g: Backward) -> None:
    g.add_to(op.x, lambda: g.b.emit(ops.PoolGradient, op.x.width, g.saved(op.x), dy, op.window, op.largest))


_RULES: dict[type[Op], Callable[[Any, Buffer, Backward], None]] = {
    ops.Gather: _gather,
    ops.Select: lambda op, dy, g: g.add_to(op.x, lambda: g.b.emit(ops.Unselect, dy.width, dy)),
    ops.Slice: lambda op, dy, g: g.add_to(op.x, lambda: g.b.emit(ops.Pad, op.x.width, dy, op.start)),
    ops.Add: _pass_on,
    ops.Scale: lambda op, dy, g: g.add_to(op.x, lambda: g.b.emit(ops.Scale, dy.width, dy, op.factor)),
    ops.Round: _pass_on,
    ops.Norm: _norm,
    ops.HeadNorm: _head_norm,
    ops.RunningNorm: _norm,
    ops.Activate: _activate,
    ops.TanhGelu: _tanh_gelu,
    ops.Elementwise: _elementwise,
    ops.Rope: lambda op, dy, g: g.add_to(op.x, lambda: g.b.emit(ops.Rope, dy.width, dy, op.waves, True)),
    ops.PartialRope: _partial_rope,
    ops.Multiply: _multiply,
    ops.Clip: _clip,
    ops.Hadamard: _hadamard,
    ops.Attention: _attention,
    ops.WindowAttention: _attention,
    ops.CausalConv: _causal_conv,
    ops.DeltaRule: _delta_rule,
    ops.Route: _route,
    ops.ExpertMatMul: _expert_matmul,
    ops.WeightedSum: _weighted_sum,
    ops.MatMul: _matmul,
    ops.Conv: _conv,
    ops.Pool: _pool,
}
