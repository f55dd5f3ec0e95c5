"""The feed-forward, which takes each token alone: one for all tokens, or a few experts chosen for each."""

import math
from typing import Annotated, Literal, get_args

import msgspec

from ternkit._base import require
from ternkit._networks.architecture import MAX_COUNT, MAX_WIDTH, Positive, Stored, Width
from ternkit._networks.layers import (
    Adaptable,
    GateFunction,
    Layer,
    Linear,
    Parameter,
    activate,
    float_linear,
    input_block,
)
from ternkit._networks.parts import Int8Inputs, NormSpec, projection
from ternkit._program import Buffer, Builder, ops

Gate = Literal["separate", "fused", "none"]  # `fused` keeps the gate's rows and then `up`'s in one matrix


class ExpertsSpec(Stored, frozen=True, kw_only=True, tag="experts"):
    count: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    chosen: Annotated[int, msgspec.Meta(ge=1, le=64)]  # for each token
    renormalize: bool = True  # the chosen experts' probabilities are scaled to add up to 1

    def __post_init__(self) -> None:
        require(self.chosen <= self.count, f"{self.chosen} experts cannot be chosen from {self.count}")


class FeedForwardSpec(Stored, frozen=True, kw_only=True, tag="feed_forward"):
    width: Width  # of each expert, if there are several
    activation: Literal[GateFunction, "gelu_erf"] = "silu"
    gate: Gate = "separate"
    bias: bool = False
    sub_norm: NormSpec | None = None  # before the last projection
    limit: Positive | None = None  # before the activation, the gate is cut to at most this, and `up` to within ± this
    experts: ExpertsSpec | None = None

    def __post_init__(self) -> None:
        require(self.gate == "none" or self.activation in get_args(GateFunction), f"{self.activation} takes no gate")
        require(self.gate != "none" or not self.limit, "a limit needs a gate")
        if self.experts:
            plain = self.gate == "separate" and not self.bias and not self.sub_norm
            require(plain, "experts must have a separate gate, no bias and no sub-norm")

    def describe(self) -> str:
        kind = f"{self.experts.chosen} of {self.experts.count} experts" if self.experts else "dense"
        return f"{kind}, width {self.width:,}, {self.activation}"

    def idle_parameters(self, inputs: int) -> int:
        """Those of the experts that a token is not routed to. Each has a gate, an up and a down matrix."""
        return (self.experts.count - self.experts.chosen) * 3 * self.width * inputs if self.experts else 0


def _gated(b: Builder, spec: FeedForwardSpec, gate: Buffer, up: Buffer) -> Buffer:
    if spec.limit:
        gate = b.emit(ops.Clip, gate.width, gate, -math.inf, spec.limit)
        up = b.emit(ops.Clip, up.width, up, -spec.limit, spec.limit)
    return activate(b, gate, spec.activation, up)


class FeedForward(Layer):
    def __init__(self, name: str, spec: FeedForwardSpec, width: int, inputs: Int8Inputs | None) -> None:
        self.name = name
        self._spec = spec
        self.gate = None
        if spec.gate == "separate":
            self.gate = projection(Linear(f"{name}.gate", spec.width, width, spec.bias), inputs)
        up_rows = 2 * spec.width if spec.gate == "fused" else spec.width
        self.up = projection(Linear(f"{name}.up", up_rows, width, spec.bias), inputs)
        self.down = projection(Linear(f"{name}.down", width, spec.width, spec.bias), inputs)
        self.sub_norm = spec.sub_norm.layer(f"{name}.sub_norm", spec.width) if spec.sub_norm else None
        self.parts = [self.gate, self.up, self.down, self.sub_norm]

    def __call__(self, b: Builder, x: Buffer) -> Buffer:
        spec = self._spec
        if self.gate:
            y = _gated(b, spec, self.gate(b, x), self.up(b, x))
        elif spec.gate == "fused":
            both = self.up(b, x)
            gate = b.emit(ops.Slice, spec.width, both, 0)
            y = _gated(b, spec, gate, b.emit(ops.Slice, spec.width, both, spec.width))
        else:
            y = activate(b, self.up(b, x), spec.activation)
        return self.down(b, self.sub_norm(b, y) if self.sub_norm else y)


class Experts(Adaptable):
    """A router and many feed-forwards. Each of the three weights holds all experts' matrices, one below another."""

    def __init__(self, name: str, spec: FeedForwardSpec, width: int, inputs: Int8Inputs | None) -> None:
        assert spec.experts
        require(not inputs, "experts that were trained on int8 inputs are not supported")
        count = spec.experts.count
        widest = max(width, spec.width)
        require(count * widest <= MAX_COUNT, f"all experts together may have {MAX_COUNT} rows at most")
        require(spec.experts.chosen * widest <= 8 * MAX_WIDTH, f"a token's experts may be {8 * MAX_WIDTH} wide at most")
        self.name = name
        self._spec = spec
        self._experts = spec.experts
        self.router = float_linear(f"{name}.router", count, width, bias=False)
        self.gate = Parameter(f"{name}.gate.weight", (count * spec.width, width), "linear")
        self.up = Parameter(f"{name}.up.weight", (count * spec.width, width), "linear")
        self.down = Parameter(f"{name}.down.weight", (count * width, spec.width), "linear")
        self.parts = [self.router, self.gate, self.up, self.down]
        self.experts = count
        self.adapters = {}

    def adaptable(self) -> list[Parameter]:
        return [self.gate, self.up, self.down]

    def __call__(self, b: Builder, x: Buffer) -> Buffer:
        experts = self._experts
        routes = b.emit(ops.Route, 2 * experts.chosen, self.router(b, x), experts.renormalize)

        def multiply(inputs: Buffer, weight: Parameter) -> Buffer:
            block = input_block(b.weights[weight.name].effective) if b.rounding else 0
            width = experts.chosen * weight.shape[0] // experts.count
            y = b.emit(ops.ExpertMatMul, width, inputs, routes, weight.name, experts.count, block)
            if adapter := self.adapters.get(weight.name):
                y = adapter(b, y, inputs, inputs, routes)
            return b.rounded(y, b.profile.compute)

        y = _gated(b, self._spec, multiply(x, self.gate), multiply(x, self.up))  # (tokens, chosen * an expert's width)
        return b.rounded(b.emit(ops.WeightedSum, x.width, multiply(y, self.down), routes), b.profile.compute)
