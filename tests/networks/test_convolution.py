"""Convolution and pooling against PyTorch, and CNNs through the commands."""

import json
import math

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits

import ternkit
from support import BACKENDS, error, unpack
from ternkit._conformance.models import random_source
from ternkit._files.writer import write_file
from ternkit._networks.cnn import Conv2d, Pool2d
from ternkit._plugins.backends import open_backend
from ternkit._plugins.importing import open_source
from ternkit._program import ops
from ternkit._program.builder import Builder
from ternkit._program.program import Step
from ternkit._tensors.precision import Precision
from ternkit._tensors.tensor import Tensor
from ternkit._training.gradients import Backward, gradient_of
from ternkit._weights.synthetic import random_weights

IMAGE = (9, 8, 3)
WINDOWS = [
    *(ops.Window(IMAGE, (3, 3), (stride,) * 2, (padding,) * 2) for stride in (1, 2, 3) for padding in (0, 1, 2)),
    ops.Window(IMAGE, (1, 1), (2, 2)),
    ops.Window(IMAGE, (2, 5), (3, 1), (1, 4)),
    ops.Window(IMAGE, (11, 8), (1, 1), (1, 0)),
]


@pytest.fixture(params=[*BACKENDS, "vulkan"])
def backend(request):
    if request.param == "vulkan":
        request.getfixturevalue("vulkan")
    return open_backend(request.param)


def channels_first(rows, image):
    return rows.reshape(-1, *image).permute(0, 3, 1, 2)


def agrees(backend, layer, precision, x, theirs):
    """In its result and every gradient. `theirs` takes images and the layer's parameters, as PyTorch lays them out."""
    random = np.random.default_rng(0)
    weights = random_weights(random, layer.parameters(), precision)
    leaves = [torch.tensor(a, requires_grad=True) for a in (x, *(tensor.floats() for tensor in weights.values()))]
    y = theirs(channels_first(leaves[0], layer.window.image), *leaves[1:]).permute(0, 2, 3, 1).flatten(1)
    y.backward(dy := torch.tensor(random.standard_normal(y.shape, np.float32)))

    # The images are rows of a table, so that their gradient is a parameter's.
    weights = {"images": Tensor.from_floats(x), **weights}
    sums = {gradient_of(name): Tensor.from_floats(np.zeros(t.shape, np.float32)) for name, t in weights.items()}
    b = Builder(weights | sums)
    result = layer(b, b.emit(ops.Gather, x.shape[1], "images", by_position=True))
    Backward(b, weights, Precision.F32).emit(result, b.input(result.width))
    ours = backend.compile(b.finish(result)).run(Step.of_rows(dy.numpy()), None)
    backend.fetch(sums.values())
    assert error(ours, y.detach().numpy()) < 2e-6, layer.window
    for (name, gradient), leaf in zip(sums.items(), leaves, strict=True):
        assert error(gradient.data, leaf.grad.numpy()) < 2e-6, (name, layer.window)


@pytest.mark.parametrize("precision", [Precision.F32, Precision.T1_58])
def test_convolution_matches_pytorch(backend, precision):
    x = np.random.default_rng(1).standard_normal((4, math.prod(IMAGE)), np.float32)
    for w in WINDOWS:

        def theirs(images, weight, bias, w=w):
            return F.conv2d(images, channels_first(weight, (*w.kernel, 3)), bias.ravel(), w.stride, w.padding)

        agrees(backend, Conv2d("conv", 5, w), precision, x, theirs)


@pytest.mark.parametrize("pool", [F.max_pool2d, F.avg_pool2d])
def test_pooling_matches_pytorch_on_ties(backend, pool):
    x = np.random.default_rng(1).integers(-3, 1, (4, math.prod(IMAGE))).astype(np.float32)
    for w in (w for w in [*WINDOWS, ops.Window(IMAGE, (2, 2), (2, 2))] if w.padding == (0, 0)):
        layer = Pool2d(w, pool is F.max_pool2d)
        agrees(backend, layer, Precision.F32, x, lambda images, w=w: pool(images, w.kernel, w.stride))


def test_col2im_counts_the_windows_on_a_pixel(backend):
    b = Builder({"ones": Tensor.from_floats(np.ones((1, 4), np.float32))})
    program = b.finish(b.emit(ops.ConvTransposed, 9, b.input(4), "ones", ops.Window((3, 3, 1), (2, 2), (1, 1))))
    image = backend.compile(program).run(Step.of_rows(np.ones((1, 4))), None)
    assert image.reshape(3, 3).tolist() == [[1, 2, 1], [2, 4, 2], [1, 2, 1]]


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    data = load_digits()
    held, kept = np.split(np.random.default_rng(0).permutation(len(data.target)), [360])
    np.savetxt(folder / "train.csv", np.column_stack([data.data, data.target])[kept], "%d", ",")
    np.savez(folder / "test.npz", x=data.images[held], y=data.target[held])
    return folder


def test_a_ternary_cnn_reads_digits(digits, tmp_path, run):
    path = tmp_path / "a.nnmodel"
    run("train", "--data", digits / "train.csv", "--image", "8x8", "--steps", 300, "--save", path)
    matrices = [t for t in json.loads(run("inspect", path, "--json").out)["tensors"] if t["name"].endswith("weight")]
    assert [t["shape"] for t in matrices] == [[32, 9], [64, 288], [128, 256], [10, 128]]
    assert all(t["precision"] == "t1_58" for t in matrices)
    result = json.loads(run("predict", path, digits / "test.npz", "--json").out)
    held = np.load(digits / "test.npz")
    assert np.mean(result["classes"] == held["y"]) >= 0.97
    assert ternkit.load(path).predict(held["x"]).argmax(axis=1).tolist() == result["classes"]


def test_a_run_continues_from_its_checkpoint(digits, tmp_path):
    shape = {"image": (8, 8), "channels": (4, 6), "kernel": 2, "stride": 2, "padding": 1, "pool": "none", "hidden": [9]}
    data = digits / "train.csv"
    fixed = {"schedule": "fixed", "warmup": 0}
    ternkit.train(data, 6, save=tmp_path / "whole.nnmodel", **shape, **fixed)
    ternkit.train(data, 3, save=tmp_path / "half.nnckpt", **shape, **fixed)
    ternkit.train(data, 6, resume=tmp_path / "half.nnckpt", save=tmp_path / "rest.nnmodel")
    assert (tmp_path / "rest.nnmodel").read_bytes() == (tmp_path / "whole.nnmodel").read_bytes()
    assert open_source(tmp_path / "rest.nnmodel").spec.images()[-1] == (3, 3, 6)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--image", "8"], "HEIGHTxWIDTH"),
        (["--image", "0x8"], "--image 0x8"),
        (["--image", "7x8"], "64 features a row, but the model takes 56"),
        (["--channels", 4], "without --image"),
        (["--image", "8x8", "--layers", 2], "does not apply to a CNN"),
        (["--image", "8x8", "--padding", 3], "less than the kernel"),
        (["--image", "8x8", "--padding", -1], "padding"),
        (["--image", "8x8", "--stride", 0], "stride"),
        (["--image", "8X8", *["--channels", 2] * 4], "pooling of a 1x1x2 image leaves no pixels"),
        (["--image", "8x8", "--channels", 130000], "too large"),
    ],
)
def test_bad_shapes_are_refused(options, cause, digits, tmp_path, refused):
    assert cause in refused(
        "train", "--data", digits / "train.csv", "--steps", 1, "--save", tmp_path / "a.nnmodel", *options
    )


@pytest.fixture
def stored(tmp_path):
    write_file(tmp_path / "cnn.nnmodel", random_source("cnn"))
    return tmp_path / "cnn.nnmodel"


def test_images_with_their_channels_first_are_refused(stored, tmp_path, refused):
    np.savez(data := tmp_path / "a.npz", x=np.ones((4, 3, 6, 8)), y=np.arange(4))
    train = ["train", "--data", data, "--steps", 1, "--save", tmp_path / "a.nnmodel"]
    for command in (["predict", stored, data], [*train, "--resume", stored], [*train, "--image", "6x8x3"]):
        assert "the images are 3x6x8, but the model takes 6x8x3" in refused(*command)
    with pytest.raises(ternkit.TernkitError, match="the images are 3x6x8"):
        ternkit.load(stored).predict(np.ones((4, 3, 6, 8)))


@pytest.mark.parametrize("name", ["a.safetensors", "a.onnx"])
def test_exports_come_back_whole(name, stored, tmp_path, run):
    run("convert", stored, tmp_path / name)
    assert "differs" not in run("verify", tmp_path / name, stored).out
    run("convert", tmp_path / name, tmp_path / "back.nnmodel")
    assert (tmp_path / "back.nnmodel").read_bytes() == stored.read_bytes()


def test_an_edited_export_is_refused(stored, tmp_path, refused):
    ternkit.convert(stored, path := tmp_path / "a.onnx")
    model = onnx.load(path)
    next(node for node in model.graph.node if node.op_type == "MaxPool").op_type = "AveragePool"
    onnx.save(model, path)
    assert "has been changed" in refused("inspect", path)


def test_the_golden_file_opens_whole(tmp_path):
    """The scores are PyTorch's."""
    path, expected = unpack("v1-cnn.nnmodel", tmp_path)
    scores = ternkit.load(path, activations="f32").predict(expected["images"])
    assert error(scores, np.array(expected["scores"])) < 1e-5


def test_vulkan_sums_a_gradient_whole_or_refuses(vulkan):
    """Lavapipe silently ends a shader's loops after 65,535 turns."""
    vulkan({"cuts_loops": True})
    w = ops.Window((128, 128, 1), (1, 1), (1, 1))
    gradient = Tensor.from_floats(np.zeros((1, 1), np.float32))
    b = Builder({"gradient": gradient})
    backend = open_backend("vulkan")
    x = b.input(128 * 128)
    program = backend.compile(b.finish(b.emit(ops.ConvGradient, 0, x, x, "gradient", w)))
    program.run(Step.of_rows(np.ones((8, x.width))), None)
    backend.fetch([gradient])
    assert gradient.data.item() == 8 * x.width
    with pytest.raises(ternkit.TernkitError, match="smaller --batch"):
        program.run(Step.of_rows(np.ones((9, x.width))), None)
