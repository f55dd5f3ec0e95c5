"""Recognises an activation or a norm that an exporter spelled out in several nodes.

Exporters spell each in many ways, so the nodes are known by what they compute, over a wide range of inputs.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto

from ternkit_onnx._constants import evaluate

# None of these has a corner but at zero, so nothing hides between or beyond the probe's values.
SMOOTH = {"Add", "Sub", "Mul", "Div", "Neg", "Pow", "Sqrt", "Reciprocal", "Erf", "Tanh", "Sigmoid", "ReduceMean"}
_MAGNITUDES = (1e-6, 1e-3, 0.1, 1, 3, 10, 1e3)  # the small ones tell epsilons apart
_TOLERANCE = 5e-5  # GELU's two forms differ by ten times this
_WIDTH = 32  # of the probe; these ops treat all widths alike
_NO_EPSILON = 1e-30  # a spec's must be above 0
Step = dict[str, Any]  # the fields of an MLP's activation or norm


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * _sigmoid(1.702 * x),
    "gelu_erf": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
}


def activation(function: str, alpha: float = 0.0) -> Step:
    return {"type": "activation", "function": function, "alpha": alpha}


def norm(kind: str, epsilon: float) -> Step:
    rounded = float(f"{epsilon:.7g}")  # as it was before f32 held it
    return {"type": "norm", "kind": kind, "epsilon": rounded or _NO_EPSILON}


def recognise(
    nodes: Sequence[NodeProto], opset: int, name: str, rank: int, constants: Mapping[str, np.ndarray]
) -> Step | None:
    """The activation or norm that `nodes` compute from `constants` and the value `name` of `rank` axes, or None."""
    operands = {source for node in nodes for source in node.input[: 1 if node.op_type == "ReduceMean" else None]}
    numbers = {key: value for key, value in constants.items() if key in operands}  # the others are axes
    if rank < 2 or any(value.size != 1 for value in numbers.values()):
        return None
    x = np.random.default_rng(0).normal(0.3, 1, (len(_MAGNITUDES), *[2] * (rank - 2), _WIDTH))
    x *= np.reshape(_MAGNITUDES, (-1, *[1] * (rank - 1)))
    as_f64 = {key: value.astype(np.float64) for key, value in numbers.items()}
    y = evaluate(nodes, opset, {**constants, **as_f64, name: x})

    candidates = [(activation(function), compute(x)) for function, compute in _ACTIVATIONS.items()]
    for epsilon in (float(value.item()) for value in numbers.values() if value.item() > 0):
        for kind, centred in (("rms", x), ("layer", x - x.mean(-1, keepdims=True))):
            candidates.append((norm(kind, epsilon), centred / np.sqrt((centred**2).mean(-1, keepdims=True) + epsilon)))
    fits = (step for step, z in candidates if y.shape == z.shape and np.allclose(y, z, _TOLERANCE, _TOLERANCE))
    return next(fits, None)
