"""Multilayer perceptrons: neuralnet.cpp's, and imported ones with other norms and activations."""

from itertools import count

from ternkit._networks.layers import BatchNorm, Layer, Linear, Norm
from ternkit._networks.specs import Activation, MlpSpec, Normalization
from ternkit._program import ops
from ternkit._program.program import Builder


def _norm(name: str, width: int, step: Normalization) -> Norm | BatchNorm:
    return BatchNorm(name, width, step.epsilon) if step.kind == "batch" else Norm(name, width, step.kind, step.epsilon)


def activate(b: Builder, x: ops.Buffer, step: Activation) -> ops.Buffer:
    match step.function:
        case "gelu" | "silu" | "relu2":
            y = b.emit(ops.Activate, x.width, x, None, step.function)
        case "gelu_tanh":
            y = b.emit(ops.TanhGelu, x.width, x, None)
        case _:
            y = b.emit(ops.Elementwise, x.width, x, step.function, step.alpha)
    return b.rounded(y, b.profile.compute)


class Mlp(Layer):
    def __init__(self, spec: MlpSpec, inputs: int | None = None) -> None:
        """At the end of a CNN, its `inputs` are not the model's."""
        self.name, self.spec = "mlp", spec
        widths, norms = (inputs or spec.widths[0], *spec.widths[1:]), count()
        between = (Normalization(spec.norm), Activation("gelu"))
        self.chain: list[Linear | Norm | BatchNorm | Activation] = []
        for i, steps in enumerate(spec.steps or [(), *[between] * (len(widths) - 2), ()]):
            if i:
                self.chain.append(Linear(f"layers.{i - 1}", widths[i], widths[i - 1], bias=True))
            self.chain += [
                step if isinstance(step, Activation) else _norm(f"norms.{next(norms)}", widths[i], step)
                for step in steps
            ]
        self.parts = [link for link in self.chain if isinstance(link, Layer)]

    def __call__(self, b: Builder) -> ops.Buffer:
        return self.follow(b, b.input(self.spec.widths[0]))  # (batch, features)

    def follow(self, b: Builder, x: ops.Buffer) -> ops.Buffer:
        for link in self.chain:
            x = activate(b, x, link) if isinstance(link, Activation) else link(b, x)
        return x
