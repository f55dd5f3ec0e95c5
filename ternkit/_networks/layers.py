"""Layers declare their parameters and the precisions they support, and emit ops when called."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal
from zlib import crc32

import numpy as np

from ternkit._base import require
from ternkit._program import Buffer, Builder, ops
from ternkit._tensors import PACKED, Precision, Profile, ProfileField, Tensor

# A `dense` matrix is small and sensitive, such as a router, and is never packed.
Role = Literal["linear", "table", "dense", "gain", "bias", "mean", "variance"]
GateFunction = Literal["gelu", "silu", "relu2", "gelu_tanh"]  # `gelu` is x * sigmoid(1.702 x)
ActivationName = Literal[GateFunction, ops.ElementwiseFunction]


def input_block(precision: Precision) -> int:
    """How many inputs share an int8 scale before such a weight, unless it was trained otherwise. 0 keeps floats."""
    return 0 if precision.is_float else PACKED[precision].group


@dataclass(frozen=True)
class Parameter:
    """A tensor that a layer needs: its name, its shape, and the role that decides its precision."""

    name: str
    shape: tuple[int, int]
    role: Role

    @property
    def is_matrix(self) -> bool:
        """Whether it is a linear layer's weight or a table, and so may be packed."""
        return self.role in ("linear", "table")

    def check(self, tensor: Tensor) -> None:
        """Raises TernkitError unless `tensor` has the right shape, and holds floats unless it may be packed."""
        require(tensor.shape == self.shape, f"its shape is {tensor.shape}, but the model needs {self.shape}")
        require(self.is_matrix or tensor.effective.is_float, f"it must hold floats, not {tensor.effective}")


class Layer:
    """A part of a network. Calling it with a Builder and its inputs emits its ops, and returns their result."""

    name: str
    parts: Sequence["Layer | Parameter | None"] = ()  # in the order in which neuralnet.cpp stores them
    supports: Mapping[ProfileField, Sequence[Precision]] = {}  # fields left out take any value

    def parameters(self) -> Iterator[Parameter]:
        """Its own parameters and those of the layers inside it, in the order of `parts`."""
        for part in self.parts:
            if isinstance(part, Layer):
                yield from part.parameters()
            elif part:
                yield part

    def layers(self) -> Iterator["Layer"]:
        """Itself, and all the layers inside it."""
        yield self
        for part in self.parts:
            if isinstance(part, Layer):
                yield from part.layers()

    def check(self, profile: Profile) -> None:
        """Raises TernkitError if it, or a layer inside it, does not support a precision of `profile`."""
        for layer in self.layers():
            for name, allowed in layer.supports.items():
                value = getattr(profile, name)
                who = f"layer {layer.name} ({type(layer).__name__})"
                refusal = f"{who} does not support {value} as its {name} precision"
                require(value in allowed, f"{refusal}; allowed: {', '.join(allowed)}")


class Norm(Layer):
    def __init__(self, name: str, width: int, kind: Literal["rms", "layer"], epsilon: float) -> None:
        self.name = name
        self.epsilon = epsilon
        self.gain = Parameter(f"{name}.gain", (width, 1), "gain")
        self.shift = Parameter(f"{name}.shift", (width, 1), "bias") if kind == "layer" else None
        self.parts = [self.gain, self.shift]

    def __call__(self, b: Builder, x: Buffer) -> Buffer:
        y = b.emit(ops.Norm, x.width, x, self.gain.name, self.shift.name if self.shift else None, self.epsilon)
        return b.rounded(y, b.profile.stable)


class HeadNorm(Layer):
    def __init__(self, name: str, head_dim: int, epsilon: float) -> None:
        self.name = name
        self.epsilon = epsilon
        self.gain = Parameter(f"{name}.gain", (head_dim, 1), "gain")
        self.parts = [self.gain]

    def __call__(self, b: Builder, x: Buffer) -> Buffer:
        y = b.emit(ops.HeadNorm, x.width, x, self.gain.name, self.gain.shape[0], self.epsilon)
        return b.rounded(y, b.profile.stable)


class BatchNorm(Layer):
    def __init__(self, name: str, width: int, epsilon: float) -> None:
        self.name = name
        self.epsilon = epsilon
        roles: dict[str, Role] = {"gain": "gain", "shift": "bias", "mean": "mean", "variance": "variance"}
        self.parts = [Parameter(f"{name}.{part}", (width, 1), role) for part, role in roles.items()]

    def __call__(self, b: Builder, x: Buffer) -> Buffer:
        gain, shift, mean, variance = (parameter.name for parameter in self.parameters())
        y = b.emit(ops.RunningNorm, x.width, x, gain, shift, mean, variance, self.epsilon)
        return b.rounded(y, b.profile.stable)


class LowRank(Layer):
    """The factors A and B that add alpha / rank * B A to a weight, or to each expert's rows of it."""

    def __init__(self, weight: Parameter, rank: int, alpha: float, experts: int, merge_seed: int | None) -> None:
        self.name = weight.name.removesuffix(".weight")
        self.weight = weight
        self.alpha = alpha
        self.factor = alpha / rank
        self.a = Parameter(f"{self.name}.lora_a", (experts * rank, weight.shape[1]), "dense")
        self.b = Parameter(f"{self.name}.lora_b", (weight.shape[0], rank), "dense")
        self.parts = [self.a, self.b]
        self.seed = crc32(f"{merge_seed} {self.name}".encode()) >> 1
        self._merges = merge_seed is not None
        self._experts = experts

    def __call__(self, b: Builder, y: Buffer, given: Buffer, x: Buffer, routes: Buffer | None = None) -> Buffer:
        """Adds the update to y, the weight's product with x. `given` is the layer's input, before it became x.

        A reads that, as it does in PEFT and llama.cpp, unless it is to become part of the weight.
        """
        weight = self.weight.name
        if self._merges and b.weights[weight].scales:
            factors = (self.a.name, self.b.name, self.factor)
            b.merges[weight] = ops.Merge(Buffer(weight, 0), weight, *factors, self.seed, f"{weight}:changes")
            return y

        def multiply(inputs: Buffer, factor: Parameter) -> Buffer:
            rows = factor.shape[0] // self._experts
            if routes:
                return b.emit(ops.ExpertMatMul, routes.width // 2 * rows, inputs, routes, factor.name, self._experts)
            return b.emit(ops.MatMul, rows, inputs, factor.name)

        low = b.scaled(multiply(x if self._merges else given, self.a), self.factor)  # (tokens, rank)
        return b.emit(ops.Add, y.width, y, multiply(low, self.b))


class Adaptable(Layer):
    """A layer whose weights can take low-rank updates."""

    experts = 1  # matrices in each of those weights
    rotation: tuple[np.ndarray, int] | None = None  # the signs and block of a Hadamard rotation of its input
    adapters: dict[str, LowRank]  # by the weight's name

    def adaptable(self) -> list[Parameter]:
        raise NotImplementedError


class Linear(Adaptable):
    """y = W x + b, for a weight in any precision. With a ternary one it is neuralnet.cpp's BitLinear."""

    def __init__(self, name: str, outputs: int, inputs: int, bias: bool, weight: Parameter | None = None) -> None:
        self.name = name
        self.weight = weight or Parameter(f"{name}.weight", (outputs, inputs), "linear")
        self.bias = Parameter(f"{name}.bias", (outputs, 1), "bias") if bias else None
        self.parts = [self.weight, self.bias]
        self.adapters = {}

    def adaptable(self) -> list[Parameter]:
        return [self.weight]

    def __call__(self, b: Builder, x: Buffer) -> Buffer:
        block = input_block(b.weights[self.weight.name].effective) if b.rounding else 0
        return self._multiply(b, x, self.rotated(b, x), block)

    def rotated(self, b: Builder, x: Buffer) -> Buffer:
        """x in the basis of the weight."""
        return b.rotated(x, *self.rotation) if self.rotation else x

    def _multiply(self, b: Builder, given: Buffer, x: Buffer, block: int) -> Buffer:
        y = b.emit(ops.MatMul, self.weight.shape[0], x, self.weight.name, self.bias.name if self.bias else None, block)
        if adapter := self.adapters.get(self.weight.name):
            y = adapter(b, y, given, x)
        return b.rounded(y, b.profile.compute)


def is_factor(parameter: Parameter) -> bool:
    """Whether a parameter is the A or the B of a `LowRank`."""
    return parameter.name.endswith((".lora_a", ".lora_b"))


def float_linear(name: str, outputs: int, inputs: int, bias: bool) -> Linear:
    """A linear layer whose weight stays in floats, whatever the precision of the others."""
    return Linear(name, outputs, inputs, bias, Parameter(f"{name}.weight", (outputs, inputs), "dense"))


class BitLinear(Linear):
    """BitNet's linear layer: it was trained on inputs rounded to int8 per token, and runs exactly so."""

    supports: Mapping[ProfileField, Sequence[Precision]] = {"compute": [Precision.F32]}  # its activations overflow f16

    def __init__(self, linear: Linear, norm_epsilon: float | None) -> None:
        outputs, inputs = linear.weight.shape
        super().__init__(linear.name, outputs, inputs, bool(linear.bias), linear.weight)
        self.norm = Norm(f"{self.name}.norm", inputs, "rms", norm_epsilon) if norm_epsilon else None
        self.parts = [*self.parts, self.norm]

    def __call__(self, b: Builder, x: Buffer) -> Buffer:
        inner = self.rotated(b, self.norm(b, x) if self.norm else x)
        if b.rounding and not b.weights[self.weight.name].effective.is_float:
            return self._multiply(b, x, inner, block=x.width)
        return self._multiply(b, x, b.rounded(inner, Precision.I8), block=0)


def activate(b: Builder, x: Buffer, function: ActivationName, up: Buffer | None = None, alpha: float = 0.0) -> Buffer:
    """Emits function(x), times `up` if there is one. Only a `GateFunction` takes that."""
    match function:
        case "gelu" | "silu" | "relu2":
            y = b.emit(ops.Activate, x.width, x, up, function)
        case "gelu_tanh":
            y = b.emit(ops.TanhGelu, x.width, x, up)
        case _:
            y = b.emit(ops.Elementwise, x.width, x, function, alpha)
    return b.rounded(y, b.profile.compute)
