"""An ONNX file, and perhaps its side file: another program's feed-forward graph, or an export with its description."""

import json

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

import ternkit
from mutations import EDGES, changed, damaged
from ternkit._weights.synthetic import random_weights
from ternkit.plugin import CnnSpec, DecoderSpec, MlpSpec, Precision, Profile, Source, Text, parameters_of, validated
from ternkit_onnx._exporter import write_model

SIDE_FILE = np.linspace(-1, 1, 64, dtype=np.float32).tobytes()
ML = {"domain": "ai.onnx.ml"}
NBITS = {"domain": "com.microsoft", "K": 4, "N": 4, "bits": 4, "block_size": 16}
CONSTANTS = {
    "w": np.linspace(-1, 1, 16, dtype=np.float32).reshape(4, 4),
    "wide": np.linspace(-1, 1, 320, dtype=np.float32).reshape(4, 80),
    "b": np.float32([0.5, 1, 1.5, 2]),
    "trits": np.int8(np.arange(16).reshape(4, 4) % 3 - 1),
    "codes": np.arange(32, dtype=np.uint8).reshape(4, 1, 8),
    "points": np.uint8([1, 8, 9, 15]),
    "half": np.float32(0.5),
    "two": np.float32(2),
    "first": np.int64([0]),
    "last": np.int64([-1]),
}
# Each node is "op inputs output", or that with its attributes.
GRAPHS = [
    ["Gemm x w b a", "Relu a c", "Pow c two d", "Dropout d e", "MatMul e wide y"],
    ["Sub x b a", "Div a two c", "MatMul c side d", "LayerNormalization d b b e", "Gelu e f", "Softmax f y"],
    ["DequantizeLinear trits b v", "Transpose v u", "MatMul x u a", "BatchNormalization a b b b b c", "Elu c y"],
    [("MatMulNBits x codes b points a", NBITS), "Sigmoid a c", "Mul a c d", "PRelu d half y"],
    ["MatMul x w a", "Mul a a c", "ReduceMean c last d", "Add d half e", "Sqrt e f", "Div a f g", "Mul g b y"],
    ["Shape x s", "Gather s first n", ("Concat n last t", {"axis": 0}), "Reshape x t a", "Gemm a w y"],
    [("Scaler x a", ML | {"scale": [2.0]}), "Flatten a c", ("Constant k", {"value_floats": [1.0]}), "Gemm c w k y"],
]
DECODER = {"vocabulary": 5, "context": 8, "width": 4, "ffn_width": 8, "layers": 1, "heads": 1, "kv_heads": 1}
CNN = {"widths": [9, 2], "steps": [[], []], "image": [3, 3, 1], "stages": [{"type": "convolution", "channels": 2}]}
EXPORTS = [
    (validated(DECODER | {"head_dim": 4, "head": "tied"}, DecoderSpec), Precision.T1_58),
    (MlpSpec((40, 3, 2)), Precision.I4),
    (validated(CNN, CnnSpec), Precision.I8),
]
OPS = "Add Sub Mul Div Pow Max Cast Clip Concat Flatten Gather Gemm Identity LeakyRelu MatMul ReduceMax ReduceMean"
OPS = [*OPS.split(), "QuantizeLinear", "Reshape", "Shape", "Slice", "Softmax", "Squeeze", "Tanh", "Unsqueeze"]
ATTRIBUTES = ["axis", "alpha", "epsilon", "to", "transA", "transB", "block_size", "bits", "K", "N", "training_mode"]
NUMBERS = [-2, -1, *(edge for edge in EDGES if edge < 1 << 63), 4, 10, 16]


def node_of(text, attributes=None):
    op, *inputs, output = text.split()
    return helper.make_node(op, inputs, [output], **attributes or {})


def model_of(nodes, shape=("batch", 4), opset=21, **more):
    nodes = [node_of(node) if isinstance(node, str) else node_of(*node) for node in nodes]
    used = {name for node in nodes for name in node.input}
    tensors = [numpy_helper.from_array(np.asarray(v), name) for name, v in (CONSTANTS | more).items() if name in used]
    if "side" in used:
        tensors.append(side := numpy_helper.from_array(CONSTANTS["w"], "side"))
        onnx.external_data_helper.set_external_data(side, "m.data", 64, 64)
        side.ClearField("raw_data")
    x, y = (helper.make_tensor_value_info(*end) for end in (("x", 1, shape), ("y", 1, None)))
    opsets = [helper.make_opsetid(*pair) for pair in (("", opset), ("ai.onnx.ml", 1), ("com.microsoft", 1))]
    return helper.make_model(helper.make_graph(nodes, "test", [x], [y], tensors), opset_imports=opsets, ir_version=10)


def seeds(folder):
    files = [model_of(nodes).SerializeToString() for nodes in GRAPHS]
    files.append(model_of(["Mul x half a", "Flatten a c", "MatMul c w y"], (-1, 1, 2, 2)).SerializeToString())
    for spec, precision in EXPORTS:
        weights = random_weights(np.random.default_rng(0), parameters_of(spec), precision, 16)
        write_model(Source(spec, weights, Profile(precision), Text(stop_ids=(1,))), folder / "seed.onnx", None)
        files.append((folder / "seed.onnx").read_bytes())
    (folder / "m.data").write_bytes(SIDE_FILE)
    return files


def check(data, folder):
    (folder / "m.onnx").write_bytes(data)
    model = ternkit.load(folder / "m.onnx", "cpu", threads=1)
    spec = model._runtime.source.spec
    model.logits([0]) if isinstance(spec, DecoderSpec) else model.predict(np.ones((2, spec.widths[0])))


def mutate(data, rng):
    try:
        model = onnx.ModelProto.FromString(data)
        for _ in range(rng.choice([1, 1, 3])):
            rng.choice([change_a_node, change_a_node, add_a_node, change_a_tensor, change_the_frame])(model, rng)
    except (DecodeError, LookupError, NotImplementedError, TypeError, ValueError):  # earlier damage is in the way
        return data
    return model.SerializeToString()


def any_value(graph, rng):
    return rng.choice(["x", "", *(tensor.name for tensor in graph.initializer), *(n.output[0] for n in graph.node)])


def change_a_node(model, rng):
    node = rng.choice(model.graph.node)
    match rng.randrange(5):
        case 0:
            node.op_type = rng.choice(OPS)
        case 1:
            node.input[rng.randrange(len(node.input))] = any_value(model.graph, rng)
        case 2:
            node.input[:] = rng.choice([[*node.input, any_value(model.graph, rng)], node.input[:-1]])
        case 3:
            name = rng.choice([*ATTRIBUTES, *(attribute.name for attribute in node.attribute)])
            kept = [attribute for attribute in node.attribute if attribute.name != name]
            value = rng.choice([*NUMBERS, *map(float, NUMBERS), 1e38, float("nan"), "tanh", [1.0, 2.0], [1, 0]])
            node.ClearField("attribute")
            node.attribute.extend([*kept, helper.make_attribute(name, value)])
        case _:
            node.domain = rng.choice(["", "ai.onnx", "com.microsoft"])


def add_a_node(model, rng):
    """On the way of another node's input."""
    at = rng.randrange(len(model.graph.node))
    name = f"v{rng.randrange(1000)}"
    inputs = model.graph.node[at].input
    place = rng.randrange(len(inputs))
    others = rng.sample(list(CONSTANTS), rng.randrange(2))
    known = {tensor.name for tensor in model.graph.initializer}
    model.graph.initializer.extend(numpy_helper.from_array(CONSTANTS[n], n) for n in others if n not in known)
    node = helper.make_node(rng.choice(OPS), [inputs[place], *others], [name])
    inputs[place] = name
    model.graph.node.insert(at, node)


def change_a_tensor(model, rng):
    tensor = rng.choice(model.graph.initializer)
    match rng.randrange(5):
        case 0:
            tensor.dims.insert(rng.randrange(len(tensor.dims) + 1), rng.choice([1, 1, 1, *NUMBERS]))
        case 1:
            tensor.data_type = rng.choice(TensorProto.DataType.values())
        case 2:
            tensor.raw_data = damaged(tensor.raw_data, rng).ljust(len(tensor.raw_data), b"\x7e")
        case 3:
            kind = helper.tensor_dtype_to_np_dtype(rng.choice([tensor.data_type] * 3 + [1, 2, 3, 7, 9, 10, 11, 16]))
            shape = [rng.choice([0, 1, 1, 2, 4, 4, 16]) for _ in range(rng.randrange(4))]
            values = np.resize([rng.choice([-1, 0, 1, 2, 4, 100]) for _ in range(3)], shape)
            tensor.CopyFrom(numpy_helper.from_array(values.astype(kind, casting="unsafe"), tensor.name))
        case _:
            tensor.data_location = TensorProto.EXTERNAL
            key = rng.choice(["location", "offset", "length"])
            tensor.external_data.add(key=key, value=str(rng.choice(["m.data", "m.onnx", "../m", ".", *NUMBERS])))


def change_the_frame(model, rng):
    dimensions = model.graph.input[0].type.tensor_type.shape.dim
    if model.metadata_props:
        model.metadata_props[0].value = json.dumps(changed(json.loads(model.metadata_props[0].value), rng))
    elif rng.random() < 0.3:
        model.opset_import[0].version = rng.randrange(30)
    elif rng.random() < 0.5:
        rng.choice(dimensions).dim_value = rng.choice(NUMBERS)
    else:
        dimensions.insert(1, onnx.TensorShapeProto.Dimension(dim_value=rng.choice([0, 1, 2])))
