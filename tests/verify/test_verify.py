"""`verify` passes a right conversion, and names the place of each fault that converters are known for."""

import json
import shutil
import sys
import textwrap
from dataclasses import replace

import gguf
import msgspec
import numpy as np
import pytest

import checkpoints
import families
import ggufs
import ternkit
from ternkit._files.writer import write_file
from ternkit._plugins.importing import open_source
from ternkit._weights.conversion import Conversion
from ternkit._weights.synthetic import random_weights
from ternkit.plugin import Precision, Profile, Tensor, parameters_of
from ternkit_gguf._exporter import write_model


def invert_a_scale(folder):
    name = "model.layers.1.mlp.up_proj.weight_scale"
    checkpoints.edit_tensors(folder, lambda tensors: tensors.update({name: 1 / tensors[name]}))


def flip_a_trit(folder):
    def flip(tensors):
        packed = tensors["model.layers.2.mlp.down_proj.weight"]
        packed[3, 5] ^= 2 if packed[3, 5] & 1 == 0 else 1

    checkpoints.edit_tensors(folder, flip)


def permute_q_rows(folder):
    from transformers.integrations import bitnet

    def permute(tensors):
        name = "model.layers.1.self_attn.q_proj.weight"
        trits = bitnet.unpack_weights(tensors[name], checkpoints.torch.float32)
        tensors[name] = bitnet.pack_weights(trits.reshape(6, 2, 6, 72).transpose(1, 2).reshape(72, 72))  # as GGUF does

    checkpoints.edit_tensors(folder, permute)


def change_the_pre_tokenizer(folder):
    whole = json.loads((folder / "tokenizer.json").read_text())["pre_tokenizer"] | {"use_regex": False}
    checkpoints.edit_json(folder / "tokenizer.json", pre_tokenizer=whole)


def change_the_template(folder):
    (folder / "chat_template.jinja").write_text(checkpoints.TEMPLATE.replace("Assistant", "BITNETAssistant"))


FAULTS = {
    "inverted scale": (
        invert_a_scale,
        {"weights": "blocks.1.ffn.up.weight has an inverted scale", "logits": "first in blocks.1.ffn.up;"},
    ),
    "one trit": (
        flip_a_trit,
        {"weights": "blocks.2.ffn.down.weight is off by", "logits": "first in blocks.2.ffn.down;"},
    ),
    "wrong activation": (
        lambda folder: checkpoints.edit_json(folder / "config.json", hidden_act="silu"),
        {"architecture": "activation is silu, but relu2", "logits": "first in blocks.0.ffn."},
    ),
    "permuted q rows": (
        permute_q_rows,
        {"weights": "attention.q.weight has the source's rows in another order", "logits": "blocks.1.attention.q;"},
    ),
    "wrong pre-tokenizer": (change_the_pre_tokenizer, {"token ids": "on they are ["}),
    "wrong template": (change_the_template, {"chat template": "BITNETAssistant"}),
}


@pytest.fixture
def verify(run):
    """The findings by check, for each pair."""

    def invoke(*arguments, status=0):
        outcome = run("verify", *arguments, "--json", status=status)
        pairs = {}
        report = json.loads(outcome.out)
        assert report["passed"] == (not status) and ("Error: " in outcome.err) == bool(status)
        for row in report["checks"]:
            pairs.setdefault(row["pair"], {})[row["check"]] = row["result"], row["detail"]
        return list(pairs.values())

    return invoke


def results(findings):
    return {check: result for check, (result, _) in findings.items()}


def expect_faults(findings, places):
    faults = {check: detail for check, (result, detail) in findings.items() if result == "differs"}
    assert faults.keys() == places.keys() and all(places[check] in faults[check] for check in faults), findings


def spoiled(folder, fault, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "spoiled")
    FAULTS[fault][0](copy)
    return copy


def test_a_right_conversion_passes(verify, run, bitnet_file, bitnet_folder):
    files, runtime = map(results, verify(bitnet_file, bitnet_folder))
    assert runtime == dict.fromkeys(["token ids", "chat template", "logits"], "same")
    assert files == runtime | dict.fromkeys(["architecture", "weights", "stop ids"], "same")
    assert "not checked  --no-runtime" in run("verify", bitnet_file, bitnet_folder, "--no-runtime").out


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_model_is_placed(fault, verify, bitnet_folder, tmp_path):
    ternkit.convert(spoiled(bitnet_folder, fault, tmp_path), tmp_path / "m.nnmodel")
    expect_faults(verify(tmp_path / "m.nnmodel", bitnet_folder, "--no-runtime", status=1)[0], FAULTS[fault][1])


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_importer_is_placed_by_transformers(fault, verify, bitnet_folder, tmp_path, monkeypatch):
    misread = open_source(spoiled(bitnet_folder, fault, tmp_path))
    monkeypatch.setattr("ternkit._verify.open_source", lambda location, threads: misread)
    files, runtime = verify("m.nnmodel", bitnet_folder, status=1)
    expect_faults(files, {})
    places = {check: place for check, place in FAULTS[fault][1].items() if check not in ("weights", "architecture")}
    expect_faults(runtime, places)


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("floats")
    checkpoints.save(folder, "llama", "float")
    return folder


@pytest.mark.parametrize("precision", ["f16", "i8", "i4"])
def test_rounding_passes_as_close(precision, verify, floats, tmp_path):
    ternkit.convert(floats, tmp_path / "m.nnmodel", precision=precision)
    files, runtime = verify(tmp_path / "m.nnmodel", floats)
    assert (files["weights"][0], files["logits"][0], runtime["logits"][0]) == ("close", "close", "same")
    assert runtime["token ids"] == ("not checked", "transformers: it has no tokenizer")


def test_rounding_hides_no_fault(verify, floats, tmp_path):
    source = open_source(floats)
    name = "blocks.2.attention.v.weight"
    weights = dict(source.weights) | {name: Tensor.from_floats(source.weights[name].floats() * np.float32(1.2))}
    write_file(tmp_path / "m.nnmodel", Conversion(replace(source, weights=weights), {}).after())
    places = {"weights": name, "logits": "first in blocks.2.attention.v;"}
    expect_faults(verify(tmp_path / "m.nnmodel", floats, "--no-runtime", status=1)[0], places)


def test_a_table_in_a_type_that_ternkit_lacks_is_close(verify, floats, tmp_path):
    source = Conversion(open_source(floats), {"param": Precision.F32}).in_memory()
    table = source.weights["embedding"].data
    kind = gguf.GGMLQuantizationType.Q4_1
    noisy = gguf.dequantize(gguf.quantize(np.resize(table, (len(table) * 3, 32)), kind), kind).ravel()[: table.size]
    for values, status, result in ((noisy.reshape(table.shape), 0, "close"), (table * np.float32(1.05), 1, "differs")):
        weights = source.weights | {"embedding": Tensor.from_floats(values)}
        write_file(tmp_path / "m.nnmodel", replace(source, weights=weights))
        assert verify(tmp_path / "m.nnmodel", floats, "--no-runtime", status=status)[0]["weights"][0] == result


def test_ruinous_rounding_fails(verify, floats, tmp_path):
    ternkit.convert(floats, tmp_path / "m.nnmodel", precision="t1_58")
    expect_faults(verify(tmp_path / "m.nnmodel", floats, "--no-runtime", status=1)[0], {"logits": "ruined"})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The built-in model, moved off its trits, as f32."""
    source = Conversion(open_source("default")).before()
    random = np.random.default_rng(0)
    spec = msgspec.structs.replace(source.spec, layers=1)
    weights = {}
    for parameter in parameters_of(spec):
        values = source.weights[parameter.name].floats()
        noise = random.normal(0, 0.2 * values.std(), values.shape) if parameter.role == "linear" else 0
        weights[parameter.name] = Tensor.from_floats(np.float32(values + noise))
    path = tmp_path_factory.mktemp("trained") / "f32.nnmodel"
    write_file(path, replace(source, spec=spec, weights=weights, profile=Profile(Precision.F32)))
    return path


@pytest.mark.parametrize("options", [{"precision": "t1_58", "distil_tokens": 1024}, {"budget": "1.4MB"}], ids=str)
def test_a_calibrated_model_is_close(options, verify, trained, tmp_path):
    path = tmp_path / "m.nnmodel"
    ternkit.convert(trained, path, calibrate=textwrap.__file__, calibrate_tokens=1024, threads=1, **options)
    (findings,) = verify(path, trained)
    assert findings["weights"][0] == findings["logits"][0] == "close" and "calibrated" in findings["weights"][1]

    source = open_source(path)
    name = "blocks.0.ffn.down.weight"
    tensor = source.weights[name]
    spoiled = tmp_path / "spoiled.nnmodel"
    reversed_rows = replace(tensor, data=tensor.data[::-1].copy(), file=None)
    write_file(spoiled, replace(source, weights={**source.weights, name: reversed_rows}))
    assert name in verify(spoiled, trained, status=1)[0]["weights"][1]


def test_a_fault_in_all_layers_is_no_calibration(verify, trained, tmp_path):
    source = Conversion(open_source(trained), {"param": Precision.I4}).in_memory()
    weights = {
        name: replace(tensor, scales=replace(tensor.scales, values=tensor.scales.factors() * np.float32(1.25)))
        for name, tensor in source.weights.items()
        if tensor.precision is Precision.I4
    }
    write_file(tmp_path / "m.nnmodel", replace(source, weights=source.weights | weights))
    expect_faults(verify(tmp_path / "m.nnmodel", trained, status=1)[0], {"logits": "plain rounding gives"})


def test_a_network_that_amplifies_llama_cpps_rounding_raises_no_alarm(verify, tmp_path):
    """It is deep and random, with sharp attention. `test_verify_asks_llama_cpp` shows that a fault still does."""
    ggufs.need_llama("results")
    source = open_source("default")
    spec = msgspec.structs.replace(source.spec, layers=8, ffn_width=256)
    weights = random_weights(np.random.default_rng(0), parameters_of(spec), Precision.T1_58)
    weights |= {name: Tensor.from_floats(weights[name].data * 3) for name in weights if "attention_norm" in name}
    write_model(replace(source, spec=spec, weights=weights), path := tmp_path / "m.gguf", None)
    result, detail = verify(path, path)[1]["logits"]
    assert result == "not checked" and "so much noise" in detail


def test_unrelated_models_differ(verify, bitnet_file):
    assert verify("default", bitnet_file, status=1)[0]["architecture"][0] == "differs"


def test_an_architecture_that_transformers_lacks_is_not_checked_there(verify, tmp_path_factory):
    folder = families.pair("embedding-0.6b", tmp_path_factory).published
    files, runtime = verify(folder, folder)
    assert files["outputs"][0] == "same" and runtime["token ids"][0] == "close"
    assert runtime["outputs"][0] == "not checked" and "would leave out" in runtime["outputs"][1]


def test_a_missing_runtime_is_named(verify, bitnet_file, bitnet_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    result, detail = verify(bitnet_file, bitnet_folder)[1]["runtime"]
    assert result == "not checked" and "pip install '.[transformers]'" in detail


def test_a_template_past_a_limit_reaches_no_other_runtime():
    from unittest import mock

    from ternkit._base.isolated import LimitError
    from ternkit._text.template import ChatTemplate
    from ternkit._verify.text import compare_templates

    ours = ChatTemplate("{{ 'x' * 10**7 }}", {})
    theirs = mock.Mock()
    with pytest.raises(LimitError):
        compare_templates(ours, theirs, "transformers")
    assert not theirs.render.called
