"""The architecture `mlp`: neuralnet.cpp's multilayer perceptrons, and imported ones with other steps."""

from itertools import count
from typing import Annotated, Literal

import msgspec

from ternkit._base import require
from ternkit._networks.architecture import MAX_LAYERS, Classifier, Positive, Spec, Stored, Width
from ternkit._networks.layers import ActivationName, BatchNorm, Layer, Linear, Norm, activate
from ternkit._networks.layout import Layout
from ternkit._program import Builder, ops


class Activation(Stored, frozen=True, tag="activation"):
    function: ActivationName
    alpha: Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)] = 0.0  # of `relu` and `elu`


class Normalization(Stored, frozen=True, tag="norm"):
    kind: Literal["layer", "rms", "batch"]
    epsilon: Positive = 1e-5


class _WithLayout(Spec, frozen=True, kw_only=True):
    """A class of its own, since msgspec makes all of a class's fields keywords, or none."""

    layout: Layout | None = None


class MlpSpec(_WithLayout, frozen=True, tag="mlp"):
    """A classifier of linear layers, with norms and activation functions between them."""

    widths: Annotated[tuple[Width, ...], msgspec.Meta(min_length=2, max_length=MAX_LAYERS)]  # input first
    norm: Literal["layer", "rms", "batch"] = "layer"
    # What comes before the first linear layer, and after each. Without them, a `norm` and `gelu` lie between layers.
    steps: tuple[Annotated[tuple[Activation | Normalization, ...], msgspec.Meta(max_length=8)], ...] = ()

    def __post_init__(self) -> None:
        require(len(self.steps) in (0, len(self.widths)), "an MLP needs a list of steps for each of its widths")
        self._check_layout()

    def _check_layout(self) -> None:
        if layout := self.layout:
            require(self.steps, "a classifier with a layout lists its steps")  # so it never takes the plain form
            features = sum(column.width for column in layout.columns)
            require(not layout.columns or features == self.widths[0], "the layout's columns do not give the features")
            require(
                all(column.used for column in layout.columns if column.categories), "unused columns have categories"
            )
            require(len(layout.classes) in (0, self.widths[-1]), "the layout does not name each class")

    def network(self) -> Classifier:
        return Mlp(self)


class Activate(Layer):
    def __init__(self, step: Activation) -> None:
        self.name = step.function
        self._step = step

    def __call__(self, b: Builder, x: ops.Buffer) -> ops.Buffer:
        return activate(b, x, self._step.function, alpha=self._step.alpha)


class Mlp(Classifier):
    def __init__(self, spec: MlpSpec, inputs: int | None = None) -> None:
        """`inputs` replaces the first width, for the MLP at the end of a CNN."""
        self.name = "mlp"
        self.features = inputs or spec.widths[0]
        self.classes = spec.widths[-1]
        self.layout = spec.layout
        widths = (self.features, *spec.widths[1:])
        norms = count()
        between = (Normalization(spec.norm), Activation("gelu"))
        self.parts: list[Linear | Norm | BatchNorm | Activate] = []
        default_steps = [(), *[between] * (len(widths) - 2), ()]  # none before the first layer or after the last
        for i, steps in enumerate(spec.steps or default_steps):
            if i:
                self.parts.append(Linear(f"layers.{i - 1}", widths[i], widths[i - 1], bias=True))
            for step in steps:
                if isinstance(step, Activation):
                    self.parts.append(Activate(step))
                elif step.kind == "batch":
                    self.parts.append(BatchNorm(f"norms.{next(norms)}", widths[i], step.epsilon))
                else:
                    self.parts.append(Norm(f"norms.{next(norms)}", widths[i], step.kind, step.epsilon))

    def __call__(self, b: Builder) -> ops.Buffer:
        return self.scores(b, b.input(self.features))

    def scores(self, b: Builder, x: ops.Buffer) -> ops.Buffer:
        """From (batch, features) to (batch, classes)."""
        for layer in self.parts:
            x = layer(b, x)
        return x

    def outline(self) -> dict[str, list[str]]:
        outputs = [layer.weight.shape[0] for layer in self.parts if isinstance(layer, Linear)]
        return {"layers": [f"{len(outputs)} linear, at most {max(outputs):,} wide"]}
