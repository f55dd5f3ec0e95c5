import codecs
import json
import re
import textwrap
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

import ternkit
from calibrating import both_logits, divergence, write_llama
from support import ROOT, error
from ternkit._convert.calibration import rounding
from ternkit._convert.calibration.sample import Sample
from ternkit._convert.calibration.saved import Saved
from ternkit._convert.calibration.sensitivity import sensitivity
from ternkit._files.writer import write_file
from ternkit._networks import parameters_of
from ternkit._plugins.backends import open_backend
from ternkit._plugins.importing import open_source
from ternkit._tensors.precision import CALIBRATED, PACKED, Precision, Profile
from ternkit._tensors.quantizers import quantize
from ternkit._tensors.tensor import Tensor
from ternkit._text.tokenizer import Tokenizer
from ternkit._weights import Conversion, random_weights
from ternkit_cpu._backend import CpuBackend

TEXT = Path(textwrap.__file__)  # any text will do
QUICK = {"calibrate": TEXT, "calibrate_tokens": 1024, "threads": 1}
FLAGS = ["--calibrate", TEXT, "--calibrate-tokens", 1024, "--threads", 1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


def correlated(rows, cols):
    random = np.random.default_rng(0)
    inputs = random.standard_normal((600, cols)) @ (
        random.standard_normal((cols, cols)) * 0.97 ** np.arange(cols)[:, None]
    )
    return random.standard_normal((rows, cols), np.float32), (inputs.T @ inputs + 10 * np.eye(cols)).astype(np.float32)


def test_rounding_in_turn_is_optimal_brain_quantisation():
    """The textbook form: after each column, move the rest along the inverse of what remains of the moments."""
    weight, moments = correlated(6, 150)
    rest = weight.astype(np.float64)
    expected = np.empty_like(weight)
    for j in range(150):
        expected[:, j] = np.clip(np.rint(rest[:, j] / 0.3), -8, 7)
        inverse = np.linalg.inv(moments[j:, j:].astype(np.float64))
        rest[:, j:] -= np.outer(rest[:, j] - 0.3 * expected[:, j], inverse[0] / inverse[0, 0])
    assert np.array_equal(rounding._in_turn(weight.T, moments, np.full_like(weight.T, 0.3), (-8, 7)).T, expected)


@pytest.mark.parametrize("precision", CALIBRATED)
def test_compensation_halves_the_error_of_the_outputs(precision):
    weight, moments = correlated(20, 150)
    weight[3] = 0
    results = (
        quantize(Tensor.from_floats(weight), precision, PACKED[precision].group),
        rounding.compensated(weight, moments, precision),
    )
    plain, careful = (np.trace((t.floats() - weight) @ moments @ (t.floats() - weight).T) for t in results)
    assert careful < plain / 2 and not results[1].floats()[3].any()


@pytest.mark.parametrize("precision", ["i4", "t1_58"])
def test_calibration_beats_plain_rounding(folder, tmp_path, precision):
    ternkit.convert(folder, tmp_path / "plain.nnmodel", precision=precision)
    ternkit.convert(folder, tmp_path / "careful.nnmodel", precision=precision, **QUICK | {"calibrate_tokens": 4096})
    assert divergence(folder, tmp_path / "careful.nnmodel") < 0.8 * divergence(folder, tmp_path / "plain.nnmodel")
    weights = open_source(tmp_path / "careful.nnmodel").weights
    assert {weights[name].precision for name in weights if name.endswith(("q.weight", "down.weight"))} == {precision}


def test_the_reported_divergence_is_that_of_the_held_out_text(folder, tmp_path):
    (text := tmp_path / "short.txt").write_text(TEXT.read_text()[:2000])
    report = ternkit.convert(folder, path := tmp_path / "m.nnmodel", precision="i4", calibrate=text, threads=1)
    windows = Sample(text, open_source(folder)).held_out
    expected = np.mean([divergence(folder, path, ids) for ids in windows])
    assert report.kl_divergence == pytest.approx(expected, 0.01)
    tops = [[logits.argmax(1).numpy() for logits in both_logits(folder, path, ids)] for ids in windows]
    same = np.mean([theirs == ours for theirs, ours in tops])
    assert report.held_out[f"{text}, last tenth"] == pytest.approx((expected, same), 0.01) and 0.3 < same < 1
    assert {"its own prose", "its own code", "its own chats", "Python's manual"} < set(report.held_out)


def test_a_calibrated_table_beats_a_plain_one(folder, tmp_path):
    options = {"precision": "f32", "embedding": "i4"}
    ternkit.convert(folder, tmp_path / "plain.nnmodel", **options)
    ternkit.convert(folder, tmp_path / "careful.nnmodel", **options, **QUICK)
    assert divergence(folder, tmp_path / "careful.nnmodel") < 0.9 * divergence(folder, tmp_path / "plain.nnmodel")


def test_sensitivity_is_that_of_transformers_gradients(folder, tmp_path):
    import torch
    import transformers

    source = Conversion(open_source(folder)).before()
    windows = Sample(TEXT, source).windows(128)
    found = sensitivity(source, windows, open_backend("cpu", 1), Saved(tmp_path))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    outputs = []
    for layer in (model.model.embed_tokens, model.model.layers[0].mlp.up_proj):
        layer.register_forward_hook(lambda layer, x, y: outputs.append(y))
    ids = torch.tensor(windows).long()
    loss = model(ids, labels=ids).loss * ids[:, 1:].numel()
    looked_up, up = (gradient.flatten(0, 1).numpy() for gradient in torch.autograd.grad(loss, outputs))
    assert error(found.moments["embedding"], looked_up.T @ looked_up / windows.size) < 1e-3
    assert error(found.tokens["blocks.0.ffn.up.weight"], np.square(up).sum(1)) < 1e-3
    assert error(found.rows["blocks.0.ffn.up.weight"], np.square(up).sum(0) / np.square(up).sum()) < 1e-3


def test_measuring_runs_ops_in_proportion_to_the_layers(tmp_path, monkeypatch):
    def ops_run(layers):
        source = open_source("default")
        spec = msgspec.structs.replace(source.spec, layers=layers, context=16, ffn_width=32)
        weights = random_weights(np.random.default_rng(0), parameters_of(spec), Precision.F32)
        write_file(tmp_path / "a.nnmodel", replace(source, spec=spec, weights=weights, profile=Profile()))
        runs.clear()
        ternkit.convert(
            tmp_path / "a.nnmodel", tmp_path / "b.nnmodel", budget="1GB", **QUICK | {"calibrate_tokens": 16}
        )
        return sum(runs)

    runs = []
    compile = CpuBackend.compile
    monkeypatch.setattr(CpuBackend, "compile", lambda self, p: runs.append(len(p.ops)) or compile(self, p))
    one, two, three = map(ops_run, (1, 2, 3))
    assert three - two == two - one > 0


def test_distilling_lowers_the_divergence_within_its_tokens(run, folder, tmp_path):
    done = run("convert", folder, tmp_path / "m.nnmodel", "--precision", "t1_58", *FLAGS, "--distil-tokens", 5000)
    before, after = (float(re.search(r"KL divergence (\S+)", text)[1]) for text in (done.err, done.out))
    assert after < 0.95 * before and "Distilled on 4,992 tokens" in done.err and "Warning" not in done.err


def test_distilling_stops_on_time_and_never_makes_a_model_worse(run, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("ternkit._training.options.Options.clip_factor", lambda self, norm: -1.0)  # uphill
    options = ["--precision", "i4", *FLAGS]
    run("convert", folder, tmp_path / "rounded.nnmodel", *options)
    done = run("convert", folder, tmp_path / "m.nnmodel", *options, "--distil-minutes", 0.002)
    assert "the rounded model is kept" in done.err
    assert (tmp_path / "m.nnmodel").read_bytes() == (tmp_path / "rounded.nnmodel").read_bytes()


def test_a_budget_goes_to_the_tensors_that_matter(run, folder, tmp_path):
    path = tmp_path / "m.nnmodel"
    plain = tmp_path / "plain.nnmodel"
    ternkit.convert(folder, plain, precision="i4")
    out = run("convert", folder, path, "--budget", plain.stat().st_size, *FLAGS).out
    assert 0.95 * plain.stat().st_size < path.stat().st_size <= plain.stat().st_size
    assert divergence(folder, path) < divergence(folder, plain) / 3
    stored = {
        tensor["name"]: tensor["precision"] for tensor in json.loads(run("inspect", path, "--json").out)["tensors"]
    }
    assert (stored["blocks.0.ffn.down.weight"], stored["blocks.1.ffn.down.weight"]) == ("i6", "t1_58")
    assert re.search(r"blocks\.\*\.ffn\.down\.weight +i6 +0\n", out) and "held-out KL" in out
    assert re.search(r"its own code +[\d.e-]+ +[\d.]+%\n", out)


@pytest.mark.parametrize("ternary", [False, True])
def test_an_impossible_budget_names_one_that_works(refused, folder, bitnet_file, tmp_path, ternary):
    source = bitnet_file if ternary else folder
    path = tmp_path / "m.nnmodel"
    least = int(refused("convert", source, path, "--budget", "1.5 kB", *FLAGS).split()[-1])
    refused("convert", source, path, "--budget", least - 1, *FLAGS)
    assert set(ternkit.convert(source, path, budget=least, **QUICK).plan.values()) == {"t1_58"}
    assert least - 4000 < path.stat().st_size <= least


def test_an_ample_budget_loses_nothing_but_what_is_pinned(folder, tmp_path):
    assert ternkit.convert(folder, tmp_path / "m.nnmodel", budget="1GiB", **QUICK).lossless
    report = ternkit.convert(folder, tmp_path / "m.nnmodel", budget="1GiB", embedding="i4", **QUICK)
    assert set(report.errors) == {name for name, p in report.plan.items() if p == "i4"} == {"embedding", "head.weight"}


def test_the_sample_is_small_spread_and_apart_from_what_is_held_out(folder, tmp_path, monkeypatch):
    text = "".join(f"{number}\n" for number in range(100_000, 300_000))
    source = open_source(folder)
    read = []
    (tmp_path / "clean.txt").write_text(text)
    (tmp_path / "saved.txt").write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    encode = Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text, *rest: read.append(text) or encode(self, text, *rest))
    clean, saved = (Sample(tmp_path / name, source) for name in ("clean.txt", "saved.txt"))
    windows = clean.windows(1024)
    assert windows.shape == (16, 64) and np.array_equal(windows, saved.windows(1024))
    assert sum(map(len, read)) < len(text) / 20
    used, held = (re.findall(r"\d{6}", clean._tokenizer.decode(ids.ravel())) for ids in (windows, clean.held_out))
    assert min(used) < "110000" and "250000" < max(used) < "280000" <= min(held)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--calibrate-tokens", 512], "--calibrate-tokens needs --calibrate or --budget"),
        (["--precision", "i4", "--no-rotate"], "--rotate needs --calibrate or --budget"),
        (["--distil-minutes", 1], "nothing to round"),
        (FLAGS, "nothing to round"),
        ([*FLAGS, "--budget", "lots"], "such as 95MB"),
        ([*FLAGS, "--budget", "1MB", "--precision", "i4"], "takes no --precision"),
        ([*FLAGS, "--precision", "i4", "--distil-tokens", 100], "one step's 128"),
        ([*FLAGS, "--precision", "i4", "--distil-minutes", "nan"], "positive number"),
        (["--precision", "i4", "--calibrate", ROOT / "ternkit" / "py.typed"], "too short"),
        (["--precision", "i4", "--calibrate", "absent.txt"], "absent.txt: No such file"),
    ],
)
def test_bad_calibrations_are_refused(refused, folder, tmp_path, options, cause):
    assert cause in refused("convert", folder, tmp_path / "m.nnmodel", *options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("memory", "advice"), [(400_000, "lower --calibrate-tokens"), (1_000_000, "train --teacher")])
def test_what_cannot_fit_in_memory_is_refused_before_rounding(folder, tmp_path, monkeypatch, memory, advice):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=memory))
    with pytest.raises(ternkit.TernkitError, match=advice):
        options = QUICK | {"calibrate_tokens": 64, "distil_minutes": 1}
        ternkit.convert(folder, tmp_path / "m.nnmodel", precision="t1_58", **options)


def test_a_calibrated_model_exports_with_its_own_codes(folder, tmp_path):
    for name in ("m.nnmodel", "m.safetensors"):
        ternkit.convert(folder, tmp_path / name, precision="i4", **QUICK)
    ours, exported = (
        open_source(tmp_path / name).weights["blocks.0.ffn.up.weight"] for name in ("m.nnmodel", "m.safetensors")
    )
    assert np.array_equal(ours.floats(), exported.floats())
