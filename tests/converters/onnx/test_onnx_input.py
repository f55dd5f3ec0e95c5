"""ONNX files as the operators' specifications allow them, as people keep them, and past the limits."""

import os
import tracemalloc

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import ternkit
from fuzz_targets.onnx_file import CONSTANTS, NBITS, SIDE_FILE, model_of
from support import error
from ternkit._plugins.importing import open_source
from ternkit_onnx import _constants, _feed_forward, _file, _wire

X = np.random.default_rng(0).standard_normal((3, 4), np.float32)
PRODUCT = "MatMul x w a"


@pytest.fixture
def saved(tmp_path):
    def save(model, name="m.onnx"):
        (path := tmp_path / name).write_bytes(model.SerializeToString())
        return path

    return save


def predict(path):
    return ternkit.load(path, activations="f32").predict(X)


def with_other_domain_name():
    model = model_of([PRODUCT, "Sigmoid a c", "Mul a c y"])
    model.opset_import[0].domain = "ai.onnx"
    for node in model.graph.node:
        node.domain = "ai.onnx"
    return model


def with_initialiser_as_input():
    model = model_of([PRODUCT, "Tanh a y"])
    model.graph.input.append(helper.make_tensor_value_info("w", 1, (4, 4)))
    return model


@pytest.mark.parametrize(
    "make",
    [
        with_other_domain_name,
        with_initialiser_as_input,
        lambda: model_of([PRODUCT, "Flatten a y"], (-1, 4)),
        lambda: model_of([PRODUCT, ("LayerNormalization a b y", {"epsilon": 0.0})]),
        lambda: model_of(["Gemm x w b a", "LeakyRelu a c", "Elu c d", "BatchNormalization d b b b b y"], opset=9),
        lambda: model_of([("Constant k", {"value": numpy_helper.from_array(CONSTANTS["wide"])}), "MatMul x k y"]),
        lambda: model_of(
            ["Shape x s", "Gather s last n", ("Cast n f", {"to": 1}), "Div x f a", "MatMul a wide y"], opset=13
        ),
    ],
)
def test_graphs_compute_as_in_onnxruntime(make, saved, run):
    path = saved(make())
    assert error(predict(path), onnxruntime.InferenceSession(path).run(None, {"x": X})[0]) < 1e-5
    assert run("verify", path, path).out.count("outputs        same") == 2


def test_a_row_without_a_batch(saved):
    model = model_of(["Squeeze x first a", "MatMul a w c", "Shape c s", "Reshape c s y"], (1, 4))
    assert error(predict(saved(model)), X @ CONSTANTS["w"]) < 1e-5


COLUMN = {"column": np.ones((4, 1), np.float32), "one": np.ones(1, np.float32)}


@pytest.mark.parametrize(
    ("nodes", "opset", "words"),
    [
        ([PRODUCT, "Relu a c", "Pow c c y"], 21, "branches"),
        (["Gemm x w x y"], 21, "branches"),
        ([PRODUCT, "Shape a s", "Gather s first n", ("Cast n f", {"to": 1}), "Div a f y"], 21, "the batch's size"),
        (["MatMul x column a", "Squeeze a last c", "LayerNormalization c one y"], 21, "last axis"),
        ([PRODUCT, ("Add a b y", {"broadcast": 1, "axis": 0})], 6, "last axis"),
        ([PRODUCT, "Dropout a y"], 6, "not supported"),  # which trains unless it has `is_test`
        ([PRODUCT, ("Gelu a y", {"approximate": "sigmoid"})], 21, "not supported"),
        ([("MatMulNBits x codes b y", NBITS | {"block_size": 32})], 21, "do not fit its attributes"),
        ([("Constant k", {"value_string": "1"}), PRODUCT, "Add a k y"], 21, "no dense tensor of real numbers"),
        (["Add x y a", "MatMul a w y"], 21, "not valid ONNX"),  # a cycle
    ],
)
def test_other_meanings_are_refused(nodes, opset, words, saved, refused):
    assert words in refused("inspect", saved(model_of(nodes, opset=opset, **COLUMN)))


def test_a_sparse_weight_is_refused(saved, refused):
    model = model_of(["MatMul x sparse y"])
    values = numpy_helper.from_array(np.float32([1]), "sparse")
    places = numpy_helper.from_array(np.int64([5]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, (4, 4)))
    assert "a sparse tensor" in refused("inspect", saved(model))


def chain(op, count, operand=""):
    return [f"{op} v{number} {operand.replace('*', f'v{number}')} v{number + 1}" for number in range(count)]


def claiming(dims, kind):
    model = model_of(["MatMul x w y"])
    model.graph.initializer[0].dims[:] = dims
    model.graph.initializer[0].data_type = kind
    return model


GROWTH = "64 values for each stored byte"
LONG = {"row": np.ones(20000, np.int8), "column": np.zeros((20000, 1), np.int8)}
LONG |= {"table": np.ones((1, 20000), np.int8), "places": np.zeros(20000, np.int32)}
BLOCKED = ("DequantizeLinear trits w v", {"block_size": 1 << 40})


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: model_of(["Add row column v", "MatMul x v y"], **LONG), GROWTH),
        (lambda: model_of(["Gather table places v", "MatMul x v y"], **LONG), GROWTH),
        (lambda: model_of([BLOCKED, "MatMul x v y"]), GROWTH),
        (lambda: model_of(["Add x half a", "MatMul a w y"], (1, 1 << 24)), "more than 131,072 features"),
        (lambda: claiming([1 << 20, 1 << 20], onnx.TensorProto.INT4), GROWTH),
        (lambda: claiming([1] * (_file.MAX_RANK + 1), 1), "more than 8 dimensions"),
        (lambda: model_of(["MatMul x w y"], (2,) * 30 + (4,)), "2 to 8 axes"),
        (lambda: model_of(["MatMul x w y"], (_feed_forward.MAX_INPUT_VALUES, 4)), "input has more than"),
        (lambda: model_of(["Neg w v0", *chain("Neg", _constants.MAX_DEPTH), "MatMul x v64 y"]), "more than 64 nodes"),
    ],
)
def test_limits_come_before_the_memory(make, words, saved, refused):
    path = saved(make())
    refused("inspect", path)  # imports what is lazy
    tracemalloc.start()
    message = refused("inspect", path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert words in message and peak < 4 << 20


def test_limits_of_the_file(saved, refused, monkeypatch):
    doubling = [(node, {"axis": 0}) for node in chain("Concat", 50, "*")]
    assert GROWTH in refused("inspect", saved(model_of(["Neg trits v0", *doubling, "MatMul x v50 y"])))
    path = saved(model_of(["MatMul x w v0", *chain("Relu", 20)]))
    monkeypatch.setattr(_feed_forward, "MAX_NODES", 20)
    assert "more than 20 nodes" in refused("inspect", path)
    monkeypatch.setattr(_wire, "MAX_FIELDS", 20)
    assert "more than 20 nodes, tensors and other fields" in refused("inspect", path)
    os.truncate(path, _wire.MAX_FILE + 1)
    assert "protobuf's 2 GB" in refused("inspect", path)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "Git LFS pointer" in refused("inspect", path)


def test_weights_stay_on_disk_until_they_are_read(saved):
    large = np.ones((4, 1 << 16), np.float32)
    file = _file.ModelFile(path := saved(model_of(["MatMul x large y"], large=large)))
    assert file.model.ByteSize() < 1000 and np.array_equal(file.array("large"), large)
    saved(model_of(["MatMul x large y"], large=-large), "other").replace(path)
    with pytest.raises(ternkit.TernkitError, match="changed while it was read"):
        file.array("large")


def test_a_model_in_the_hubs_cache(tmp_path, run):
    """A snapshot links to the repository's blobs, which may link to those that all repositories share."""
    blobs = tmp_path / "我的 cache" / "blobs"
    snapshot = tmp_path / "我的 cache" / "snapshots" / "12fd"
    for folder in (blobs, snapshot):
        folder.mkdir(parents=True)
    (blobs / "a").write_bytes(model_of(["MatMul x side y"]).SerializeToString())
    (tmp_path / "shared").write_bytes(SIDE_FILE)
    (blobs / "b").symlink_to(tmp_path / "shared")
    (path := snapshot / "模型 1.ONNX").symlink_to("../../blobs/a")
    (snapshot / "m.data").symlink_to("../../blobs/b")
    assert error(predict(path), X @ np.frombuffer(SIDE_FILE, np.float32)[16:32].reshape(4, 4)) < 1e-5
    assert run("verify", path, path).out.count("outputs        same") == 2


def test_a_side_file_stays_in_the_folder(tmp_path, saved, refused):
    (inner := tmp_path / "inner").mkdir()
    (outside := tmp_path / "outside").write_bytes(SIDE_FILE)
    (inner / "link").symlink_to(outside)
    (inner / "up").symlink_to(tmp_path)
    (inner / "short").write_bytes(SIDE_FILE[:100])
    (inner / "m.data").write_bytes(SIDE_FILE)
    model = model_of(["MatMul x side y"])
    assert open_source(saved(model, "inner/m.onnx")).spec.widths == (4, 4)
    cases = dict.fromkeys([str(outside), "../outside", "link", "up/outside"], "outside the model's folder")
    for location, words in (cases | {"short": "ends before", "absent": "missing", "": "missing"}).items():
        model.graph.initializer[0].external_data[0].value = location
        assert words in refused("inspect", saved(model, "inner/m.onnx"))
