"""Builds an MLP from its linear layers, norms and activations, one at a time."""

from itertools import count

import numpy as np

from ternkit.plugin import MlpSpec, Tensor, about, find_ternary, parameters_of, require, validated
from ternkit_onnx._file import Allowance
from ternkit_onnx._patterns import Step, activation, norm

_NARROWEST_TERNARY = 4  # a shorter row is trits times a scale by chance
_PLAIN_EPSILON = 1e-5
_NORM_PARTS = {"rms": ["gain"], "layer": ["gain", "shift"], "batch": ["gain", "shift", "mean", "variance"]}


class Network:
    def __init__(self, allowance: Allowance) -> None:
        self._allowance = allowance
        self._widths: list[int] = []
        self._steps: list[list[Step]] = [[]]
        self._arrays: dict[str, np.ndarray] = {}
        self._norms = count()
        self._last: str | None = None  # the layer or norm that was added last; None after an activation
        self.results: dict[str, str] = {}  # each linear layer's value in the graph
        self.output = ""  # and the whole network's
        self.left_out: str | None = None  # the op from which on the graph only picks a class

    def equals(self, other: "Network") -> bool:
        same_values = (values.tobytes() == other._arrays[name].tobytes() for name, values in self._arrays.items())
        return (self._widths, self._steps) == (other._widths, other._steps) and all(same_values)

    @property
    def last_step(self) -> Step | None:
        return self._steps[-1][-1] if self._steps[-1] else None

    def reached(self, value: str) -> None:
        """Records which value of the graph the network so far computes."""
        self.output = value
        if self._last and self._last.startswith("layers."):
            self.results[self._last] = value

    def linear(self, weight: np.ndarray) -> None:
        """Adds a linear layer. `weight` is (out, in)."""
        self._widths += [len(weight)] if self._widths else weight.shape[::-1]
        self._last = f"layers.{len(self._steps) - 1}"
        self._steps.append([])
        self._store(f"{self._last}.weight", weight)
        self._store(f"{self._last}.bias", np.zeros(len(weight), np.float32))

    def add(self, step: Step, width: int = 0, **vectors: np.ndarray) -> None:
        """Adds an activation, or a norm of this width."""
        self._steps[-1].append(step)
        self._last = f"norms.{next(self._norms)}" if step["type"] == "norm" else None
        if self._last:
            for part in _NORM_PARTS[step["kind"]]:
                neutral = np.broadcast_to(np.float32(1 if part in ("gain", "variance") else 0), width)
                self._store(f"{self._last}.{part}", vectors.get(part, neutral))

    def _store(self, name: str, values: np.ndarray) -> None:
        self._allowance.spend(values.size)
        self._arrays[name] = values

    def flatten(self, rows: int) -> bool:
        """Joins this many rows of features into one, if nothing so far has mixed a row's."""
        if rows == 1:
            return True
        if self._widths or any(step.get("kind") in ("layer", "rms") for step in self._steps[0]):
            return False
        self._allowance.spend(rows * sum(values.size for values in self._arrays.values()))
        self._arrays = {name: np.tile(values, rows) for name, values in self._arrays.items()}
        return True

    def square(self) -> bool:
        """Turns a final ReLU into relu2, and returns whether there was one."""
        is_relu = self.last_step == activation("relu")
        if is_relu:
            self._steps[-1][-1] = activation("relu2")
        return is_relu

    def multiply(self, factors: np.ndarray) -> None:
        """Folds f32 (width,) into the newest layer or norm."""
        if (factors == 1).all():
            return
        if not self._last:
            self.add(norm("batch", 0), len(factors))
        for part in ("weight", "bias", "gain", "shift"):
            if (name := f"{self._last}.{part}") in self._arrays:
                self._store(name, (self._arrays[name].T * factors).T)

    def shift(self, terms: np.ndarray) -> None:
        if not terms.any():
            return
        if not {f"{self._last}.bias", f"{self._last}.shift"} & self._arrays.keys():
            self.add(norm("batch", 0), len(terms))
        name = f"{self._last}.{'shift' if self.last_step else 'bias'}"
        self._store(name, self._arrays[name] + terms)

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
