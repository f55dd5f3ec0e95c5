"""Converting, inspecting, verifying and timing models with delta-net layers, windows, experts and rotated layers."""

import json
import textwrap
from dataclasses import replace

import msgspec
import numpy as np
import pytest
import scipy.linalg

import ternkit
from assembled import NAMES, rewrite, write_model
from support import unpack
from ternkit._files.writer import write_file
from ternkit._networks.positions import DividedScaling
from ternkit._plugins.importing import open_source
from ternkit._tensors import mean_kl
from ternkit.plugin import Precision, Tensor, parameters_of

QUICK = {"calibrate": textwrap.__file__, "calibrate_tokens": 2048, "threads": 1}


@pytest.fixture(scope="module")
def floats(bitnet_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("floats")
    return {name: write_model(folder / f"{name}.nnmodel", name, bitnet_file, Precision.F32) for name in NAMES}


@pytest.fixture
def verify(run):
    def findings(model, source, status=0):
        checks = json.loads(run("verify", model, source, "--json", status=status).out)["checks"]
        return {row["check"]: f"{row['result']} {row['detail']}".strip() for row in checks}

    return findings


def divergence(source, path):
    """On a text that calibration never saw."""
    exact, rounded = (ternkit.load(each, threads=1, activations="f32") for each in (source, path))
    ids = exact.tokenizer.encode(json.__doc__)[:200]
    return mean_kl(exact.logits(ids), rounded.logits(ids))


@pytest.mark.parametrize("name", NAMES)
def test_only_large_matrices_are_packed(name, floats, tmp_path, run, verify):
    path = tmp_path / "m.nnmodel"
    assert 0 < ternkit.convert(floats[name], path, precision="i8").kl_divergence < 0.01
    summary = json.loads(run("inspect", path, "--json").out)
    expected = {p.name: "i8" if p.is_matrix else "f32" for p in parameters_of(open_source(path).spec)}
    assert {tensor["name"]: tensor["precision"] for tensor in summary["tensors"]} == expected
    found = verify(path, floats[name])
    assert [found[check].split()[0] for check in ("architecture", "weights", "logits")] == ["same", "close", "close"]

    ternkit.convert(path, tmp_path / "m.safetensors")
    ternkit.convert(tmp_path / "m.safetensors", tmp_path / "back.nnmodel")
    assert (tmp_path / "back.nnmodel").read_bytes() == path.read_bytes()
    timed = run("bench", path, "-p", 8, "-n", 2, "--depth", 30, "--repeats", 2, "--threads", 1, "--json")
    assert json.loads(timed.out)["depth"] == 30


def test_inspect_shows_the_signs_only_in_json(floats, run):
    signs = open_source(floats["hybrid"]).spec.rotation.signs[0]
    shown = run("inspect", floats["hybrid"], "--details").out
    assert "8 layers, in blocks of 32" in shown and signs not in shown
    assert signs in run("inspect", floats["hybrid"], "--json").out


@pytest.mark.parametrize("name", ["hybrid", "experts"])
def test_calibration_beats_plain_rounding(name, floats, tmp_path):
    ternkit.convert(floats[name], tmp_path / "plain.nnmodel", precision="i4")
    ternkit.convert(floats[name], tmp_path / "careful.nnmodel", precision="i4", **QUICK)
    assert divergence(floats[name], tmp_path / "careful.nnmodel") < divergence(floats[name], tmp_path / "plain.nnmodel")


def test_each_expert_is_fitted_on_its_own_tokens(floats, tmp_path):
    """Only the experts are left to round. No token goes to the first block's last one."""
    ternkit.convert(floats["experts"], path := tmp_path / "a.nnmodel", precision="i4")
    source = open_source(floats["experts"])
    rounded = open_source(path).weights
    weights = {name: (source.weights if ".ffn." in name else rounded)[name] for name in rounded}
    router = weights["blocks.0.ffn.router.weight"].floats()
    router[4:] = router[3]  # of equal logits the lower number wins, and three are chosen
    weights["blocks.0.ffn.router.weight"] = Tensor.from_floats(router)
    write_file(mixed := tmp_path / "b.nnmodel", replace(source, weights=weights))

    ternkit.convert(mixed, tmp_path / "plain.nnmodel", precision="i4")
    report = ternkit.convert(mixed, tmp_path / "careful.nnmodel", precision="i4", **QUICK)
    assert len(report.errors) == 6
    assert divergence(mixed, tmp_path / "careful.nnmodel") < 0.8 * divergence(mixed, tmp_path / "plain.nnmodel")
    unseen = slice(6 * 40, None)
    name = "blocks.0.ffn.up.weight"
    fitted = open_source(tmp_path / "careful.nnmodel").weights[name].floats(unseen)
    assert np.linalg.norm(fitted - weights[name].floats(unseen)) < 0.12 * np.linalg.norm(fitted)


@pytest.mark.parametrize("name", ["hybrid", "experts"])
def test_a_budget_is_kept_and_the_result_distils(name, floats, tmp_path, run, verify):
    ternkit.convert(floats[name], plain := tmp_path / "plain.nnmodel", precision="i4")
    budget = plain.stat().st_size * 3 // 4
    options = QUICK | {"calibrate_tokens": 400, "distil_tokens": 400}
    report = ternkit.convert(floats[name], path := tmp_path / "m.nnmodel", budget=budget, **options)
    assert 0.95 * budget < path.stat().st_size <= budget
    assert set(report.plan) == {p.name for p in parameters_of(open_source(path).spec) if p.is_matrix}
    assert {"t1_58", "i4"} <= set(report.plan.values())
    assert verify(path, floats[name])["weights"].startswith("close")


def test_verify_sees_through_a_folded_rotation(floats, tmp_path, verify):
    source = open_source(floats["hybrid"])
    rotation = source.spec.rotation
    weights = dict(source.weights)
    for layer in rotation.layers:
        name = layer if layer == "embedding" else f"{layer}.weight"
        width = weights[name].shape[1]
        (signs,) = ([1 if sign == "+" else -1 for sign in signs] for signs in rotation.signs if len(signs) == width)
        matrix = np.kron(np.eye(width // 32), scipy.linalg.hadamard(32)) / 32**0.5
        weights[name] = Tensor.from_floats((weights[name].floats() @ matrix * signs).astype(np.float32))
    spec = msgspec.structs.replace(source.spec, rotation=None)
    write_file(folded := tmp_path / "folded.nnmodel", replace(source, spec=spec, weights=weights))
    for found in (verify(folded, floats["hybrid"]), verify(floats["hybrid"], folded)):
        assert found["architecture"] == "same" and "differs" not in str(found)

    found = verify(rewrite(floats["hybrid"], tmp_path / "lost.nnmodel", rotation=None), floats["hybrid"], status=1)
    assert found["weights"].startswith("differs embedding") and "first in embedding" in found["logits"]


def test_verify_names_the_part_that_differs(floats, bitnet_file, tmp_path, verify):
    def architecture(source, spec, status):
        write_file(tmp_path / "m.nnmodel", replace(open_source(source), spec=spec))
        return verify(tmp_path / "m.nnmodel", source, status)["architecture"]

    change = msgspec.structs.replace
    assert architecture(bitnet_file, open_source(bitnet_file).spec.as_parts(), 0) == "same"
    spec = open_source(floats["hybrid"]).spec
    reordered = change(spec.rotation, layers=spec.rotation.layers[::-1], signs=spec.rotation.signs[::-1])
    assert (
        architecture(floats["hybrid"], change(spec, blocks=tuple(spec.each_block()), rotation=reordered), 0) == "same"
    )

    def with_window(window):
        delta, attention = spec.blocks
        return change(spec, blocks=(delta, change(attention, mixer=change(attention.mixer, window=window))))

    assert architecture(floats["hybrid"], with_window(spec.context), 0) == "same"
    assert (
        architecture(floats["hybrid"], with_window(9), 1)
        == "differs blocks.1.mixer.window is 9, but None in the source"
    )


def test_verify_compares_the_long_factors_too(bitnet_file, tmp_path, verify):
    def model(long):
        scaling = DividedScaling((1.0,) * 6, long_divisors=(long,) * 6, original_context=100)
        return rewrite(bitnet_file, tmp_path / f"{long}.nnmodel", rope_scaling=scaling)

    assert "rope_scaling.long_divisors.0 is 2.0, but 3.0" in verify(model(2.0), model(3.0), status=1)["architecture"]


@pytest.mark.parametrize("fields", [{}, {"pooling": "mean"}, {"local_layers": (0,), "local_window": 4}])
def test_the_plain_form_is_only_for_what_neuralnet_cpp_computes(fields, tmp_path):
    path, _ = unpack("plain-gpt.nnmodel", tmp_path)
    written = open_source(rewrite(path, tmp_path / "m.nnmodel", positions="rope", **fields))
    assert written.origin["form"] == ("ternkit" if fields else "plain")
    assert all(getattr(written.spec, name) == value for name, value in fields.items())
