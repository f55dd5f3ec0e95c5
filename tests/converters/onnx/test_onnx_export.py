"""Exported graphs in onnxruntime, held to transformers and to ternkit."""

import lzma
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tokenizers

import checkpoints
import families
import ternkit
from neuralnet import NETWORKS
from onnx_decoder import Decoder, decode
from support import ROOT, error
from ternkit._conformance.models import MODELS, random_source
from ternkit._files.writer import write_file
from ternkit._plugins.importing import open_source
from ternkit._weights.synthetic import random_matrix, random_weights
from ternkit.plugin import MlpSpec, Precision, Profile, Source, Tensor, TransformerSpec, parameters_of, validated
from ternkit_onnx import _exporter, _graph


def export(source, folder, to="onnx"):
    write_file(folder / "m.nnmodel", source)
    assert ternkit.convert(folder / "m.nnmodel", folder / "m.onnx", to=to).lossless
    onnx.checker.check_model(folder / "m.onnx", full_check=True)
    return folder / "m.onnx"


REFUSED = {"hybrid": "delta-net layers", "experts": "mixtures of experts", "experts-f32": "mixtures of experts"}
WIDENED = {Precision.I5: Precision.I8, Precision.I6: Precision.I8}  # which MatMulNBits lacks


@pytest.mark.parametrize("name", REFUSED)
def test_layers_without_a_form_are_refused_by_name(name, refused, tmp_path):
    write_file(tmp_path / "m.nnmodel", random_source(name))
    assert f"{REFUSED[name]} cannot be written as ONNX" in refused(
        "convert", tmp_path / "m.nnmodel", tmp_path / "m.onnx"
    )


@pytest.mark.parametrize("block", [1, 8, 16])
def test_gates_windows_limits_and_rotation(block, run, tmp_path):
    """With and without the cache. The layers have LongRoPE, a window, and no positions at all."""
    random = np.random.default_rng(0)
    attention = {"type": "attention", "heads": 4, "kv_heads": 2, "head_dim": 12}
    scaling = {"type": "divided", "divisors": [1, 3], "long_divisors": [7, 9], "original_context": 30}
    mixers = [
        attention | {"gated": True, "bias": "qkv", "rope": {"columns": 4, "scaling": scaling | {"amplitude": 1.2}}},
        attention | {"window": 5, "rope": {"columns": 12}},
        attention,
    ]
    rotated = ["embedding", "blocks.0.attention.gate", "blocks.1.attention.o", "blocks.2.ffn.down"]
    signs = ["".join(random.choice(["+", "-"], width)) for width in (48, 64)]
    fields = {
        "blocks": [{"mixer": mixer, "ffn": {"width": 64, "limit": 0.5}} for mixer in mixers],
        "rotation": {"block": block, "layers": rotated, "signs": signs},
    }
    spec = validated(
        {"vocabulary": 101, "context": 80, "width": 48, "layers": 3, "head": "tied"} | fields, TransformerSpec
    )
    weights = random_weights(random, parameters_of(spec), Precision.T1_58)
    weights["embedding"] = random_matrix(random, (101, 48), Precision.T1_58)
    write_file(source := tmp_path / "m.nnmodel", Source(spec, weights, Profile(Precision.T1_58), converted=True))

    path = tmp_path / "m.onnx"
    assert "for up to 30 tokens" in run("convert", source, path, "--to", "onnx:f32").err
    onnx.checker.check_model(path, full_check=True)
    ids = random.integers(101, size=30)
    expected = ternkit.load(source, activations="f32").logits(ids)
    assert error(Decoder(path)(ids)[0], expected) < 1e-4 and error(decode(path, ids), expected) < 1e-4
    assert run("verify", path, source).out.count("logits         same") == 2


@pytest.mark.parametrize("name", [name for name in MODELS if name not in REFUSED])
@pytest.mark.parametrize(("to", "activations", "tolerance"), [("onnx:f32", "f32", 1e-4), ("onnx", None, 0.05)])
def test_every_model_matches_ternkit(name, to, activations, tolerance, tmp_path):
    source = random_source(name)
    random = np.random.default_rng(0)
    path = export(source, tmp_path, to)
    model = ternkit.load(tmp_path / "m.nnmodel", activations=activations)
    if isinstance(source.spec, MlpSpec):
        x = random.standard_normal((9, source.spec.widths[0]), np.float32)
        actual = onnxruntime.InferenceSession(path).run(["scores"], {"features": x})[0]
        expected = model.predict(x)
    else:
        ids = random.integers(source.spec.vocabulary, size=24)
        actual = decode(path, ids)
        expected = model.logits(ids)
    assert error(actual, expected) < tolerance
    back = open_source(path)
    param = WIDENED.get(source.profile.param, source.profile.param)
    assert (back.spec, back.profile) == (source.spec, replace(source.profile, param=param))
    for name, tensor in source.weights.items():
        found = back.weights[name]
        assert found.precision is WIDENED.get(tensor.precision, tensor.precision)
        assert np.array_equal(found.floats(), tensor.floats())
        assert not tensor.scales or found.scales.values.shape == tensor.scales.values.shape


@pytest.mark.parametrize("name", ["gpt-sinusoidal", "gpt-rope"])
def test_neuralnet_models(name, tmp_path):
    network = NETWORKS[name]()
    ids = np.arange(24)
    expected = network(checkpoints.torch.tensor(ids)).detach().numpy()
    (tmp_path / "m.nnckpt").write_bytes(network.file())
    ternkit.convert(tmp_path / "m.nnckpt", tmp_path / "m.onnx", to="onnx:f32")
    assert error(decode(tmp_path / "m.onnx", ids), expected) < 1e-4


def test_bitnet_matches_transformers(bitnet_folder, tmp_path):
    for to, rounding, tolerance in (("onnx:f32", False, 1e-4), ("onnx", True, 0.05)):
        assert ternkit.convert(bitnet_folder, tmp_path / "m.onnx", to=to).lossless
        assert (
            error(decode(tmp_path / "m.onnx", checkpoints.IDS), checkpoints.logits(bitnet_folder, rounding)) < tolerance
        )
    model = onnx.load(tmp_path / "m.onnx")
    bits = [
        a.i for node in model.graph.node if node.op_type == "MatMulNBits" for a in node.attribute if a.name == "bits"
    ]
    assert bits == [2] * 21
    saved = tokenizers.Tokenizer.from_str({entry.key: entry.value for entry in model.metadata_props}["tokenizer.json"])
    assert saved.encode("a value").ids == ternkit.load(bitnet_folder).tokenizer.encode("a value")
    assert open_source(tmp_path / "m.onnx").text == open_source(bitnet_folder).text


@pytest.mark.parametrize("name", ["trilm", "bonsai-ternary", "bitcpm-8b", "embedding-270m"])
def test_families_match_transformers(name, tmp_path_factory, tmp_path):
    pair = families.pair(name, tmp_path_factory)
    assert ternkit.convert(pair.published, tmp_path / "m.onnx", to="onnx:f32").lossless
    assert error(decode(tmp_path / "m.onnx", checkpoints.IDS), pair.expected()) < 1e-4


def test_inputs_are_rounded_as_bitnet_rounds_them(bitnet_folder, tmp_path):
    """With float weights nothing else rounds, and one token is too few for a tie to fall the other way."""
    ternkit.convert(bitnet_folder, tmp_path / "m.onnx", precision="f32")
    rounded, plain = (checkpoints.logits(bitnet_folder, rounding, [7]) for rounding in (True, False))
    assert error(Decoder(tmp_path / "m.onnx")([7])[0], rounded) < 1e-4 < error(plain, rounded) / 10


@pytest.mark.parametrize("name", ["gpt-alibi", "llama-groups", "windowed"])
def test_a_padded_batch_equals_its_sequences(name, tmp_path):
    path = export(random_source(name), tmp_path, "onnx:f32")
    ids = np.arange(20).reshape(2, 10)
    decoder = Decoder(path, batch=2)
    mask = np.array([[1] * 9, [0] * 4 + [1] * 5])
    logits = np.concatenate([decoder(ids[:, :9], mask), decoder(ids[:, 9:])], axis=1)
    assert error(logits[0], decode(path, ids[0])) < 1e-5 and error(logits[1, 4:], decode(path, ids[1, 4:])) < 1e-5


@pytest.mark.parametrize("precision", list(Precision))
def test_any_shape_and_group(precision, tmp_path):
    random = np.random.default_rng(0)
    for shape, group in [((1, 1), None), ((3, 17), None), ((33, 300), 48), ((16, 256), 64), ((5, 700), 512)]:
        weight = random_matrix(random, shape, precision, group)
        x = random.standard_normal((5, shape[1]), np.float32)
        weights = {"layers.0.weight": weight, "layers.0.bias": Tensor.from_floats(np.ones(shape[0], np.float32))}
        for to, tolerance in (("onnx:f32", 1e-5), ("onnx", 0.02)):
            path = export(Source(MlpSpec(shape[::-1]), weights, converted=True), tmp_path, to)
            (y,) = onnxruntime.InferenceSession(path).run(None, {"features": x})
            assert error(y, x @ weight.floats().T + 1) < tolerance, (shape, to)
        assert np.array_equal(open_source(path).weights["layers.0.weight"].floats(), weight.floats())


@pytest.mark.parametrize("precision", ["bf16", "i8", "i4"])
def test_a_tied_table_is_stored_once(precision, tmp_path, monkeypatch):
    monkeypatch.setattr(_exporter, "_WIDENED_VALUES", 40 * 72)  # a float head is multiplied by in three parts
    write_file(tmp_path / "a.nnmodel", random_source("llama-i8"))
    for name, to in (("m.onnx", "onnx:f32"), ("m.nnmodel", None)):
        assert not ternkit.convert(tmp_path / "a.nnmodel", tmp_path / name, embedding=precision, to=to).lossless
    expected = ternkit.load(tmp_path / "m.nnmodel", activations="f32").logits(np.arange(8))
    assert error(decode(tmp_path / "m.onnx", np.arange(8)), expected) < 1e-4
    names = [tensor.name for tensor in onnx.load(tmp_path / "m.onnx").graph.initializer if 101 in tensor.dims]
    assert names == ["embedding", "embedding.scales"][: 1 if precision == "bf16" else 2]


def test_weights_past_the_limit_go_beside_the_file(run, refused, bitnet_file, tmp_path, monkeypatch):
    monkeypatch.setattr(_graph, "MAX_FILE", 100_000)
    monkeypatch.setattr(_graph, "_ALIGNED_FROM", 50_000)
    note = run("convert", bitnet_file, tmp_path / "m.onnx", "--to", "onnx:f32").err
    main, side = sorted(tmp_path.iterdir())
    assert main.name == "m.onnx" and side.name == f"m.onnx.{zlib.crc32(side.read_bytes()):08x}.data" in note
    onnx.checker.check_model(tmp_path / "m.onnx")
    expected = ternkit.load(bitnet_file, activations="f32").logits(checkpoints.IDS)
    assert error(decode(tmp_path / "m.onnx", checkpoints.IDS), expected) < 1e-4
    assert run("verify", tmp_path / "m.onnx", bitnet_file).out.count("logits         same") == 2
    side.unlink()
    assert side.name in refused("convert", tmp_path / "m.onnx", tmp_path / "back.nnmodel")


def test_exporting_again_leaves_a_whole_model_at_every_moment(tmp_path, monkeypatch):
    (folder := tmp_path / "out").mkdir()
    path = folder / "m.onnx"
    x = np.ones((1, 13))
    replace = Path.replace
    states = []

    def watched(old, new):
        replace(old, new)
        if new.parent == folder:
            states.append(ternkit.load(path).predict(x) if path.exists() else None)

    expected = []
    for name, limit in (("mlp", 100), ("mlp-batch-norm", 100), ("mlp", 1 << 30)):
        write_file(source := tmp_path / "m.nnmodel", random_source(name))
        monkeypatch.setattr(_graph, "MAX_FILE", limit)
        ternkit.convert(source, path)
        monkeypatch.setattr(Path, "replace", watched)
        expected.append(ternkit.load(source).predict(x))
        assert len(list(folder.iterdir())) == (2 if limit == 100 else 1)
    # After the second side file's move, after its model's, and after the third model's.
    assert len(states) == 3 and all(error(*pair) < 1e-5 for pair in zip(states, expected, strict=True))


def test_verify_runs_the_graph(run, refused, bitnet_file, tmp_path):
    run("convert", bitnet_file, path := tmp_path / "m.onnx")
    assert run("verify", path, bitnet_file).out.count("logits         same") == 2
    model = onnx.load(path)
    softmax = [node for node in model.graph.node if node.op_type == "Softmax"][1]
    softmax.attribute[0].i = 2
    onnx.save(model, path)
    assert (
        "against onnxruntime: logits: first in blocks.1.attention.o" in run("verify", path, bitnet_file, status=1).err
    )
    softmax.op_type = "Hardmax"
    onnx.save(model, path)
    assert "has been changed" in refused("inspect", path)


def test_refusals(refused, bitnet_file, tmp_path, monkeypatch):
    write_file(tmp_path / "m.nnmodel", random_source("mlp-batch-norm"))
    assert "no int8" in refused("convert", tmp_path / "m.nnmodel", tmp_path / "m.onnx", "--to", "onnx:int8")
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "pip install '.[onnx]'" in refused("convert", bitnet_file, tmp_path / "m.onnx")


def test_an_export_of_the_first_release_opens(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(lzma.decompress((ROOT / "tests/golden/v1-export.onnx.xz").read_bytes()))
    assert error(ternkit.load(path, activations="f32").logits(np.arange(8)), decode(path, np.arange(8))) < 1e-4
