"""An MLP as it grows, link by link."""

from itertools import count

import numpy as np

from ternkit.plugin import MlpSpec, Tensor, about, find_ternary, parameters_of, require, validated
from ternkit_onnx._patterns import Step, activation, norm

_NARROWEST_TERNARY = 4  # a shorter row is trits times a scale by chance
_NO_EPSILON = 1e-30
_PLAIN_EPSILON = 1e-5


class Network:
    def __init__(self) -> None:
        self._widths: list[int] = []
        self._steps: list[list[Step]] = [[]]
        self._arrays: dict[str, np.ndarray] = {}
        self._norms = count()
        self._last: str | None = None  # the layer or norm that the newest link belongs to
        self.results: dict[str, str] = {}  # each linear layer's value in the graph
        self.output = ""  # and the whole network's
        self.left_out: str | None = None  # the op from which on the graph only picks a class

    @property
    def last_step(self) -> Step | None:
        return self._steps[-1][-1] if self._steps[-1] else None

    def reached(self, value: str) -> None:
        """Says which value of the graph the links so far compute."""
        self.output = value
        if self._last and self._last.startswith("layers."):
            self.results[self._last] = value

    def linear(self, weight: np.ndarray) -> None:
        """`weight` is (out, in)."""
        self._widths = [*(self._widths or [weight.shape[1]]), len(weight)]
        self._last = f"layers.{len(self._steps) - 1}"
        self._arrays |= {f"{self._last}.weight": weight, f"{self._last}.bias": np.zeros(len(weight), np.float32)}
        self._steps.append([])

    def add(self, step: Step, width: int, **vectors: np.ndarray) -> None:
        self._steps[-1].append(step)
        self._last = f"norms.{next(self._norms)}" if step["type"] == "norm" else None
        if self._last:
            ones, zeros = np.ones(width, np.float32), np.zeros(width, np.float32)
            parts = {"gain": ones, "shift": zeros, "mean": zeros, "variance": ones} | vectors
            used = {"rms": 1, "layer": 2, "batch": 4}[step["kind"]]
            self._arrays |= {f"{self._last}.{part}": parts[part] for part in list(parts)[:used]}

    def flatten(self, rows: int) -> bool:
        """Joins this many rows of features into one, if nothing so far has mixed a row's."""
        if rows > 1 and (self._widths or any(step.get("kind") in ("layer", "rms") for step in self._steps[0])):
            return False
        self._arrays = {name: values if rows == 1 else np.tile(values, rows) for name, values in self._arrays.items()}
        return True

    def square(self) -> bool:
        if is_relu := self.last_step == activation("relu"):
            self._steps[-1][-1] = activation("relu2")
        return is_relu

    def multiply(self, factors: np.ndarray) -> None:
        """Folds f32 (width,) into the newest layer or norm."""
        if (factors == 1).all():
            return
        if not self._last:
            self.add(norm("batch", _NO_EPSILON), len(factors))
        for part in ("weight", "bias", "gain", "shift"):
            if (name := f"{self._last}.{part}") in self._arrays:
                self._arrays[name] = (self._arrays[name].T * factors).T

    def shift(self, terms: np.ndarray) -> None:
        if not terms.any():
            return
        if not {f"{self._last}.bias", f"{self._last}.shift"} & self._arrays.keys():
            self.add(norm("batch", _NO_EPSILON), len(terms))
        name = f"{self._last}.{'shift' if self.last_step else 'bias'}"
        self._arrays[name] = self._arrays[name] + terms

    def finish(self) -> tuple[MlpSpec, dict[str, Tensor]]:
        require(self._widths, "it has no Gemm or MatMul, so it is no feed-forward network")
        fields = {"widths": self._widths, "steps": self._steps}
        for kind in ("batch", "rms", "layer"):  # neuralnet.cpp's own MLP keeps its plain form
            between = [norm(kind, _PLAIN_EPSILON), activation("gelu")]
            if self._steps == [[], *[between] * (len(self._widths) - 2), []]:
                fields = {"widths": self._widths, "norm": kind}
        spec = validated(fields, MlpSpec)
        return spec, {parameter.name: self._tensor(parameter.name) for parameter in parameters_of(spec)}

    def _tensor(self, name: str) -> Tensor:
        values = np.ascontiguousarray(self._arrays[name])
        with about(f"tensor {name}"):
            tensor = Tensor.from_floats(values)
            tensor.check_finite()
            wide = values.ndim == 2 and values.shape[1] >= _NARROWEST_TERNARY
            return (find_ternary(values) if wide else None) or tensor
