"""The values of a graph that do not depend on its input, computed by onnx's reference implementation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, helper
from onnx.reference import ReferenceEvaluator

from ternkit.plugin import TernkitError, require
from ternkit_onnx._file import Allowance, ModelFile, library_errors, size_of

MAX_DEPTH = 64  # nodes between a stored tensor and its layer
# Weights may pass through these on their way to a layer.
_BROADCASTING = {"Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Clip"}
_ALONG_AN_AXIS = {"Gather": 0, "QuantizeLinear": 1, "DequantizeLinear": 1}  # with the default axis
_NO_LARGER = {
    *("Constant", "Shape", "Identity", "Cast", "CastLike", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Concat"),
    *("Slice", "Neg", "Abs", "Sign", "Round", "Sqrt", "Reciprocal", "Erf", "Tanh", "Sigmoid"),
    *("ReduceMean", "ReduceMax"),
}


class Constants:
    def __init__(self, file: ModelFile, shapes: Mapping[str, Sequence[int]], allowance: Allowance) -> None:
        """`shapes` are those of the values that depend on the input, as far as they are known yet."""
        self._file = file
        self._shapes = shapes
        self._allowance = allowance
        self._producers = {name: node for node in file.model.graph.node for name in node.output}
        self._computed: dict[str, np.ndarray] = {}
        self.opset = max((e.version for e in file.model.opset_import if e.domain in ("", "ai.onnx")), default=0)

    def value(self, name: str, depth: int = 0) -> np.ndarray:
        if name in self._file.tensors:
            self._allowance.spend(size_of(self._file.tensors[name].dims))
            return _numbers(self._file.array(name), name)
        if name not in self._computed:
            self._computed[name] = _numbers(self._compute(name, depth), name)
        return self._computed[name]

    def _compute(self, name: str, depth: int) -> np.ndarray:
        node = self._producers.get(name)
        if not node or node.domain or node.op_type not in {*_BROADCASTING, *_ALONG_AN_AXIS, *_NO_LARGER}:
            raise TernkitError(f"its input {name} comes from {node.op_type if node else 'the data or a sparse tensor'}")
        require(depth < MAX_DEPTH, f"a constant passes through more than {MAX_DEPTH} nodes")
        if node.op_type == "Shape" and (source := node.input[0]) in self._shapes:
            return evaluate([node], self.opset, {source: shape_only(self._shapes[source])})
        inputs = {source: self.value(source, depth + 1) for source in dict.fromkeys(node.input) if source}
        require(node.op_type != "ReduceMean" or inputs[node.input[0]].size, f"{name} is the mean of nothing")
        with library_errors(f"the {node.op_type} that gives {name} cannot be computed"):
            self._allowance.spend(_largest_result(node, [inputs[source].shape for source in node.input if source]))
        return evaluate([node], self.opset, inputs)


def _numbers(values: np.ndarray, name: str) -> np.ndarray:
    require(np.can_cast(values.dtype, np.float64), f"its input {name} is no dense tensor of real numbers")
    return values


def _largest_result(node: NodeProto, shapes: Sequence[tuple[int, ...]]) -> int:
    """An upper bound on the values in a node's result, known before the memory is spent."""
    if node.op_type in _BROADCASTING:
        return size_of(np.broadcast_shapes(*shapes))
    if node.op_type in _ALONG_AN_AXIS:  # each index or scale stands for a slice or a block of the first input
        attributes = attributes_of(node)
        first, *others = shapes
        axis = attributes.get("axis", _ALONG_AN_AXIS[node.op_type]) % max(len(first), 1)
        each = max(attributes.get("block_size", 0), 0) or size_of(first[:axis] + first[axis + 1 :])
        return max(size_of(first), each * max(map(size_of, others)))
    return sum(map(size_of, shapes))


def attributes_of(node: NodeProto) -> dict[str, Any]:
    with library_errors("its attributes cannot be read"):
        return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def shape_only(shape: Sequence[int]) -> np.ndarray:
    """An array of which only the shape matters. It takes no memory."""
    return np.broadcast_to(False, shape)


def evaluate(nodes: Sequence[NodeProto], opset: int, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
    """The last node's result."""
    output = nodes[-1].output[0]
    with library_errors(f"the {nodes[-1].op_type} that gives {output} cannot be computed"):
        declared = [helper.make_empty_tensor_value_info(name) for name in inputs]
        graph = helper.make_graph(nodes, "part", declared, [helper.make_empty_tensor_value_info(output)])
        (result,) = ReferenceEvaluator(graph, {"": opset}).run(None, dict(inputs))
        return np.asarray(result)
