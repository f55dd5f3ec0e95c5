import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from ternkit._inspect.values import Quantized, ValueSpec


def test_the_designs_worked_examples():
    result = Quantized.of(np.float32([[0.123, 1], [0, 0]]), ValueSpec())
    assert result.codes.tolist() == [[4030, 32767], [0, 0]]
    assert result.floats()[0, 0] == pytest.approx(0.12298959, abs=1e-8)
    assert [ValueSpec.parse(f"0..{top}").bits for top in (255, 256, 300)] == [8, 9, 9]
    assert Quantized.of(np.float32([[2.5, 3.5, -7]]), ValueSpec(4)).codes.tolist() == [[2, 4, -7]]
    assert ValueSpec.parse('{"bits": 4, "scale": "p95", "per": 32}') == ValueSpec.parse(" 4:P95:32")


@pytest.mark.parametrize(
    ("spec", "expected"),
    {
        "2:rms": 0.21,
        "2:p95": 0.32,
        "2:mean": 0.26,
        "4:rms": 0.15,
        "4:p95": 0.0192,
        "8:rms": 0.15,
        "8:p95": 0.0130,
    }.items(),
)
def test_errors_on_gaussian_data_are_those_of_the_design(spec, expected):
    """But for two: clipping at c = 1.96 costs 2 ((1 + c^2) Q(c) - c phi(c)) = 0.0130, where the design has 0.015."""
    values = np.random.default_rng(0).standard_normal((1, 200_000), np.float32)
    assert np.square(Quantized.of(values, ValueSpec.parse(spec)).floats() - values).mean() == pytest.approx(
        expected, 0.06
    )


@pytest.mark.parametrize("per", ["tensor", "row", 16])
@pytest.mark.parametrize("scale", ["max", "rms", "l2", "p95", "mean"])
def test_every_width_rounds_as_pytorch_does(scale, per):
    values = torch.randn(5, 41, generator=torch.Generator().manual_seed(0))
    statistic = {
        "max": torch.max,
        "rms": lambda x: x.square().mean().sqrt(),
        "l2": torch.linalg.norm,
        "p95": lambda x: x.quantile(0.95),
        "mean": torch.mean,
    }[scale]
    cells = [values.ravel()] if per == "tensor" else [c for row in values for c in row.split(16 if per == 16 else 41)]
    for bits in range(2, 25):
        top = 2 ** (bits - 1) - 1
        parts = [torch.fake_quantize_per_tensor_affine(c, float(statistic(c.abs())) / top, 0, -top, top) for c in cells]
        result = Quantized.of(values.numpy(), ValueSpec(bits, scale, per))
        np.testing.assert_allclose(
            result.floats().ravel(), torch.cat(parts), rtol=1e-4, atol=4e-3 * (bits > 12) / 2 ** (bits - 13)
        )
        assert np.abs(result.codes).max() <= top


def test_inspect_compares_specs_on_a_models_matrices(run, bitnet_folder):
    options = [
        "--quantization",
        "--json",
        "--codes",
        "--tensor",
        "emb*",
        "--spec",
        "3:rms:16",
        "--spec",
        "8:max:tensor",
    ]
    coarse, fine = json.loads(run("inspect", bitnet_folder, *options).out)["tensors"]
    table = load_file(bitnet_folder / "model.safetensors")["model.embed_tokens.weight"]
    assert coarse["array"]["spec"] == {"bits": 3, "scale": "rms", "per": 16}
    assert fine["array"]["steps"] == [[pytest.approx(np.abs(table).max() / 127)]]
    codes = np.array(coarse["array"]["codes"])
    values = codes * np.repeat(coarse["array"]["steps"], 16, axis=1)[:, : table.shape[1]]
    assert coarse["error"] == pytest.approx(np.linalg.norm(values - table) / np.linalg.norm(table), 1e-4)
    assert coarse["zero_share"] == np.mean(codes == 0)
    shares = torch.bincount(torch.tensor(codes.ravel() + 3))
    nats = torch.distributions.Categorical(shares).entropy().item()
    assert coarse["entropy"] == pytest.approx(nats / np.log(2), 1e-4)

    rows = [
        line.split()
        for line in run("inspect", bitnet_folder, "--quantization", "--tensor", "*.0.ffn.up.*").out.splitlines()
    ]
    errors = {row[1]: float(row[3]) for row in rows[1:]}
    assert errors["2:max:row"] == 0 < errors["2:mean:row"]  # it is ternary already


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--quantization", "--spec", "25"], "<= 24"),
        (["--quantization", "--spec", "1"], ">= 2"),
        (["--quantization", "--spec", "4:median"], "max, rms, l2, p95, mean"),
        (["--quantization", "--spec", "4:max:0"], "per"),
        (["--quantization", "--spec", '{"width": 4}'], "width"),
        (["--quantization", "--tensor", "nothing"], "no matrix matches"),
        (["--quantization", "--codes"], "needs --json"),
        (["--quantization", "--codes", "--json"], "choose fewer"),
        (["--spec", "4"], "need --quantization"),
    ],
)
def test_bad_comparisons_are_refused(refused, options, cause):
    assert cause in refused("inspect", "default", *options)
