"""Recognises an activation or a norm that an exporter spelled out in several nodes.

Exporters spell each in many ways, so the nodes are known by what they compute, over a wide range of inputs.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

from ternkit_onnx._file import asking

# None of these has a corner but at zero, so nothing hides between or beyond the probe's values.
SMOOTH = {"Add", "Sub", "Mul", "Div", "Neg", "Pow", "Sqrt", "Reciprocal", "Erf", "Tanh", "Sigmoid", "ReduceMean"}
_SIZES = (1e-6, 1e-3, 0.1, 1, 3, 10, 1e3)  # the small ones tell epsilons apart
_TOLERANCE = 5e-5  # GELU's two forms differ by ten times this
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
    return {"type": "norm", "kind": kind, "epsilon": float(f"{epsilon:.7g}")}  # as it was before f32 held it


def evaluate(nodes: Sequence[onnx.NodeProto], opset: int, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
    """The last node's result, by onnx's reference implementation."""
    output = nodes[-1].output[0]
    ends = ([helper.make_empty_tensor_value_info(name) for name in names] for names in (inputs, [output]))
    with asking(f"the {nodes[-1].op_type} that gives {output} cannot be computed"), np.errstate(all="ignore"):
        evaluator = ReferenceEvaluator(helper.make_graph(nodes, "part", next(ends), next(ends)), {"": opset})
        return np.asarray(next(iter(evaluator.run(None, dict(inputs)))))


def recognise(
    nodes: Sequence[onnx.NodeProto], opset: int, name: str, shape: Sequence[int], constants: Mapping[str, np.ndarray]
) -> Step | None:
    """`nodes` read the value `name`, of this shape, and some `constants`."""
    floats = {key: value for key, value in constants.items() if value.dtype.kind not in "iu"}
    if any(value.size != 1 for value in floats.values()):
        return None
    random, width = np.random.default_rng(0), max(shape[-1], 16)
    x = random.normal(0.3, 1, (len(_SIZES), *[2] * (len(shape) - 2), width))
    x *= np.reshape(_SIZES, (-1, *[1] * (x.ndim - 1)))
    y = evaluate(nodes, opset, {**constants, **{key: v.astype(np.float64) for key, v in floats.items()}, name: x})

    candidates = [(activation(function), compute(x)) for function, compute in _ACTIVATIONS.items()]
    for epsilon in (float(value.item()) for value in floats.values() if value.item() > 0):
        for kind, centred in (("rms", x), ("layer", x - x.mean(-1, keepdims=True))):
            candidates.append((norm(kind, epsilon), centred / np.sqrt((centred**2).mean(-1, keepdims=True) + epsilon)))
    fits = (step for step, z in candidates if y.shape == z.shape and np.allclose(y, z, _TOLERANCE, _TOLERANCE))
    return next(fits, None)
