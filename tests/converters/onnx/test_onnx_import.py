"""Feed-forward networks that PyTorch exported, or that are written out here, held to what they compute."""

import json
import lzma

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import ternkit
from gradients import our_gradients
from support import BACKENDS, ROOT, error
from ternkit._conformance.models import random_source
from ternkit._files.writer import write_file
from ternkit._plugins.importing import open_source
from ternkit._training.data.examples import Batch
from ternkit.plugin import Step

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # PyTorch's newer exporter needs onnxscript
X = np.random.default_rng(0).standard_normal((9, 12), np.float32) * 2


class Map(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def between(*layers):
    return nn.Sequential(nn.Linear(12, 20), *layers, nn.Linear(20, 5, bias=False))


NETWORKS = {
    "relu": lambda: between(nn.ReLU(), nn.Dropout(), nn.Linear(20, 20), nn.LeakyReLU(0.2)),
    "curves": lambda: between(nn.Tanh(), nn.Linear(20, 20), nn.ELU(0.7), nn.PReLU(), nn.Sigmoid()),
    "gelu": lambda: between(nn.LayerNorm(20, 1e-3), nn.GELU(), nn.Linear(20, 20), nn.GELU("tanh")),
    "silu": lambda: between(nn.SiLU(), nn.BatchNorm1d(20), Map(lambda x: x * torch.sigmoid(1.702 * x))),
    "rms": lambda: between(
        Map(lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-2) * torch.linspace(0.5, 2, 20)),
        Map(lambda x: torch.relu(x) ** 2),
    ),
    "images": lambda: nn.Sequential(
        Map(lambda x: ((x / 3 - 0.1) * torch.arange(1.0, 5)).view(x.size(0), -1)), between(nn.ReLU()), nn.Sigmoid()
    ),
}


def exported(network, path, shape=(12,), opset=20, open_batch=True):
    torch.manual_seed(0)
    for name, values in network.state_dict().items():
        if values.is_floating_point():
            values.uniform_(0.5, 1.5) if "var" in name else values.normal_(0, 0.4)
    axes = {"x": [0]} if open_batch else None
    options = {"dynamo": False, "opset_version": opset, "input_names": ["x"], "dynamic_axes": axes}
    torch.onnx.export(network.eval(), (torch.zeros(2, *shape),), path, **options)
    return path


def written(path, nodes, outputs=("y",), shape=("batch", 12), **constants):
    """`nodes` are (op, inputs, output, attributes)."""
    graph = helper.make_graph(
        [helper.make_node(op, inputs.split(), [out], **more) for op, inputs, out, more in nodes],
        "test",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [
            helper.make_tensor_value_info(name, TensorProto.INT64 if name == "label" else 1, ["a", "b"])
            for name in outputs
        ],
        [numpy_helper.from_array(values, name) for name, values in constants.items()],
    )
    opsets = [helper.make_opsetid(*pair) for pair in (("", 21), ("ai.onnx.ml", 1), ("com.microsoft", 1))]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return path


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("opset", [13, 20])  # 13 spells out GELU and LayerNorm
@pytest.mark.parametrize("name", NETWORKS)
def test_pytorch_networks(name, opset, run, tmp_path):
    network = NETWORKS[name]()
    shape = (1, 3, 4) if name == "images" else (12,)
    path = exported(network, tmp_path / "m.onnx", shape, opset, open_batch=opset == 20)
    expected = network(torch.tensor(X).view(-1, *shape)).detach().numpy()
    assert ternkit.convert(path, tmp_path / "m.nnmodel").lossless
    for backend in BACKENDS:
        assert error(ternkit.load(tmp_path / "m.nnmodel", backend).predict(X), expected) < 1e-5
    checks = json.loads(run("verify", tmp_path / "m.nnmodel", path, "--json").out)["checks"]
    assert [check["result"] for check in checks] == ["same"] * 4 and "onnxruntime" in checks[-1]["pair"]
    ternkit.convert(tmp_path / "m.nnmodel", tmp_path / "again.onnx")
    assert error(onnxruntime.InferenceSession(tmp_path / "again.onnx").run(None, {"features": X})[0], expected) < 1e-5


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["relu", "curves", "gelu", "silu"])
def test_an_imported_network_has_pytorchs_gradients(name, tmp_path):
    network = NETWORKS[name]()
    labels = np.arange(len(X)) % 5
    path = exported(network, tmp_path / "m.onnx")
    nn.functional.cross_entropy(network(torch.tensor(X)), torch.tensor(labels)).backward()
    for backend in BACKENDS:
        model = ternkit.load(path, backend, intent="trainable", activations="f32")
        _, gradients = our_gradients(model, Batch(Step.of_rows(X), labels[:, None], np.ones((len(X), 1))))
        assert error(gradients["layers.0.weight"], network[0].weight.grad.numpy()) < 1e-4


def test_a_classifier_with_a_scaler_and_labels(run, tmp_path):
    nodes = [
        ("Scaler", "x", "a", {"domain": "ai.onnx.ml", "offset": floats(12).tolist(), "scale": [0.5] * 12}),
        ("Gemm", "a w b", "c", {"alpha": 0.5, "beta": 2.0}),
        ("Sub", "b c", "scores", {}),
        ("Softmax", "scores", "y", {}),
        ("ArgMax", "y", "label", {"axis": 1}),
    ]
    path = written(tmp_path / "m.onnx", nodes, ("label", "y"), w=floats(12, 4), b=floats(1, 4))
    assert "Softmax and what follows are left out" in run("convert", path, tmp_path / "m.nnmodel").err
    scores = torch.tensor(ternkit.load(tmp_path / "m.nnmodel").predict(X))
    assert error(scores.softmax(1).numpy(), onnxruntime.InferenceSession(path).run(["y"], {"x": X})[0]) < 1e-5
    assert "not checked" not in run("verify", tmp_path / "m.nnmodel", path).out


TRITS = np.random.default_rng(0).integers(-1, 2, (12, 6), np.int8)
BYTES = np.random.default_rng(0).integers(256, size=(6, 1, 8), dtype=np.uint8)
BLOCKS = {"domain": "com.microsoft", "K": 12, "N": 6, "bits": 4, "block_size": 16}


@pytest.mark.parametrize(
    ("nodes", "constants", "precision"),
    [
        ([("MatMul", "x w", "y", {})], {"w": TRITS * floats(6)}, "t1_58"),
        ([("DequantizeLinear", "t s", "w", {}), ("MatMul", "x w", "y", {})], {"t": TRITS, "s": floats(6)}, "t1_58"),
        ([("MatMulNBits", "x w s z", "y", BLOCKS)], {"w": BYTES, "s": floats(6), "z": BYTES[:, 0, 0] & 15}, "f32"),
    ],
)
def test_quantised_weights(nodes, constants, precision, tmp_path):
    path = written(tmp_path / "m.onnx", nodes, **constants)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (expected,) = onnxruntime.InferenceSession(path, options).run(None, {"x": X})
    assert open_source(path).weights["layers.0.weight"].precision == precision
    assert error(ternkit.load(path, activations="f32").predict(X), expected) < 1e-5


def test_a_plain_mlp_is_known_without_its_description(tmp_path):
    write_file(tmp_path / "m.nnmodel", source := random_source("mlp"))
    ternkit.convert(tmp_path / "m.nnmodel", tmp_path / "m.onnx")
    model = onnx.load(tmp_path / "m.onnx")
    del model.metadata_props[:]
    onnx.save(model, tmp_path / "m.onnx")
    ternkit.convert(tmp_path / "m.onnx", tmp_path / "back.nnmodel")
    assert open_source(tmp_path / "back.nnmodel").spec == source.spec
    assert (tmp_path / "back.nnmodel").read_bytes() == (tmp_path / "m.nnmodel").read_bytes()


PRODUCT = ("MatMul", "x w", "a", {})


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([PRODUCT, ("Add", "a x", "y", {})], "skip connection"),
        ([PRODUCT, ("Tanh", "a", "b", {}), ("Mul", "a b", "y", {})], "an activation that ternkit does not know"),
        ([PRODUCT, ("Softplus", "a", "y", {})], "Softplus y: it is not supported"),
        ([PRODUCT, ("Softmax", "a", "b", {}), ("MatMul", "b w", "y", {})], "Softmax b: it is not supported"),
        ([PRODUCT, ("Softmax", "a", "y", {"axis": 0})], "Softmax y"),
        ([PRODUCT, ("Div", "w a", "y", {})], "first input"),
        ([PRODUCT, ("Add", "a w", "y", {})], "no row of features"),
        ([PRODUCT, ("Reshape", "a shape", "y", {})], "mixes the features"),
        ([PRODUCT, ("Relu", "a", "y", {}), ("Relu", "y", "more", {})], "branches"),
        ([("MatMul", "x narrow", "y", {})], "takes 5 inputs, but gets 12"),
        ([("MatMul", "x broken", "y", {})], "NaN"),
        ([("Relu", "x", "y", {})], "no Gemm or MatMul"),
        ([("MatMul", "x absent", "y", {})], "not valid ONNX"),
    ],
)
def test_other_graphs_are_refused_by_name(nodes, cause, refused, tmp_path):
    constants = {"w": floats(12, 12), "narrow": floats(5, 3), "broken": floats(12, 2) * np.nan}
    path = written(tmp_path / "m.onnx", nodes, shape=("batch", 12), **constants)
    model = onnx.load(path)
    model.graph.initializer.append(numpy_helper.from_array(np.array([-1, 6]), "shape"))
    onnx.save(model, path)
    assert cause in refused("convert", path, tmp_path / "m.nnmodel")


def test_damaged_files_are_refused(refused, tmp_path):
    path = written(tmp_path / "m.onnx", [("MatMul", "x w", "y", {})], w=floats(12, 12))
    whole = path.read_bytes()
    model = onnx.load(path)
    for data in (b"", b"hello", whole[:300]):
        path.write_bytes(data)
        assert "truncated, damaged or not ONNX" in refused("inspect", path)

    (inner := tmp_path / "inner").mkdir()
    (tmp_path / "outside").write_bytes(model.graph.initializer[0].raw_data)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "../outside")
    model.graph.initializer[0].ClearField("raw_data")
    (inner / "m.onnx").write_bytes(model.SerializeToString())
    assert "outside" in refused("inspect", inner / "m.onnx")


def test_an_imported_network_of_the_first_release_opens(tmp_path):
    golden = ROOT / "tests" / "golden"
    (path := tmp_path / "m.nnmodel").write_bytes(lzma.decompress((golden / "v1-mlp-steps.nnmodel.xz").read_bytes()))
    expected = json.loads((golden / "v1-mlp-steps.json").read_text())
    assert error(ternkit.load(path).predict(expected["features"]), np.array(expected["scores"])) < 1e-5
