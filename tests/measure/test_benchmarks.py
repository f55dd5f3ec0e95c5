"""What the benchmark verbs report. Speed targets are in bench/."""

import json
import math
from unittest import mock

import numpy as np
import pytest

import ternkit
from ternkit._measure.bench import layers
from ternkit._measure.bench.model import Phases
from ternkit._measure.bench.workloads import LAYERS, OPS, Sizes, Workload
from ternkit._model import runtime_of
from ternkit._runtime.runtime import Runtime
from ternkit.plugin import ReferenceBackend, Step, Tensor

SMALL = ["--m", 70, "--k", 90, "--n", 5, "--iter", 2]


def test_bench_records_its_conditions_and_prefills_in_batches(bitnet_file, run):
    with mock.patch.object(Runtime, "step", autospec=True, side_effect=Runtime.step) as step:
        result = json.loads(run("bench", bitnet_file, "-p", 100, "-n", 8, "--depth", 7, "--threads", 2, "--json").out)
    assert (
        min(result[key] for key in ("prefill_tok_s", "decode_tok_s", "peak_rss_mb", "prefill_spread", "decode_spread"))
        > 0
    )
    assert (
        (result["threads"], result["depth"], result["repeats"]) == (2, 7, 3)
        and result["kernel"]
        and result["batch"] > 100
    )
    steps = [(call.args[1].positions[0], len(call.args[1].ids)) for call in step.call_args_list]
    assert steps[-27:] == [(7, 100)] * 3 + [(position, 1) for position in range(7, 15)] * 3


def test_the_profile_counts_every_weight_once(bitnet_file, run, refused):
    command = ["bench", bitnet_file, "-p", 100, "-n", 4, "--profile"]
    result = json.loads(run(*command, "--backend", "cpu", "--threads", 2, "--json").out)
    *parts, total = result["decode_profile"]
    by_name = {part["part"]: part for part in parts}
    assert {"attention.q + k + v", "Attention", "ffn.gate + up", "ffn.down", "outside the backend"} <= set(by_name)
    source = runtime_of(ternkit.load(bitnet_file)).source
    downs = [tensor for name, tensor in source.weights.items() if name.endswith("down.weight")]
    expected = sum(math.prod(tensor.shape) // 4 + tensor.scales.values.nbytes for tensor in downs)
    assert by_name["ffn.down"]["weight_mb"] == pytest.approx(expected / 1e6)
    assert sum(part["share"] for part in parts) == pytest.approx(1) and 0 < total["serial_share"] <= 1
    assert result["prefill_profile"][-1]["barriers"] > 0
    assert "A step of decode" in run(*command, "--backend", "cpu").out
    assert "cannot say where" in refused(*command, "--backend", "reference")


@pytest.mark.parametrize("rival", ["cpu:portable", "default"])
def test_bench_takes_turns_with_a_rival(rival, bitnet_file, run):
    with mock.patch.object(Phases, "speed", autospec=True, side_effect=Phases.speed) as timed:
        result = json.loads(run("bench", bitnet_file, "-p", 0, "-n", 4, "-r", 4, "--against", rival, "--json").out)
    first, second, *_ = turns = [call.args[0] for call in timed.call_args_list]
    assert turns == [first, second, second, first] * 2
    assert (second.runtime.source.spec == first.runtime.source.spec) == (rival != "default")
    assert (second.runtime.backend.describe()["kernel"] == "portable") >= (rival != "default")
    assert result["decode_speedup_low"] <= result["decode_speedup"] <= result["decode_speedup_high"]


def test_the_backward_pass_of_a_linear_layer_has_both_gradients():
    workload = Workload.named("linear", Sizes({"in": 5, "out": 3, "seq": 4, "f16": 1, "backward": 1}))
    random = np.random.default_rng(0)
    x, dy, weight = (random.standard_normal(shape, np.float32) for shape in [(4, 5), (4, 3), (3, 5)])
    arrays = {"linear.weight": weight, "linear.bias": np.zeros(3, np.float32)}
    arrays |= {f"{name}:gradient": np.zeros_like(array) for name, array in arrays.items()}
    program = workload.program([{name: Tensor.from_floats(array) for name, array in arrays.items()}], 1)
    assert np.allclose(ReferenceBackend().compile(program).run(Step.of_rows(x, x, dy), None), dy @ weight, atol=1e-5)
    assert np.allclose(arrays["linear.weight:gradient"], dy.T @ x, atol=1e-5)


def test_bench_checks_the_output_first(bitnet_file, refused):
    step = Runtime.step
    with mock.patch.object(Runtime, "step", lambda self, s, *rest: step(self, s, *rest) + len(s.ids)):
        assert "prefill and decode disagree" in refused("bench", bitnet_file, "-p", 8, "-n", 8)
    assert "lower -p" in refused("bench", bitnet_file)


@pytest.mark.parametrize(
    "options",
    [[], ["--f16"], ["--backward", "--batch", 2], ["--group", 32, "--depth", 150, "--batch", 2, "--kv-heads", 2]],
)
def test_layer_bench_runs_everything(options, run):
    sizes = ["--dmodel", 48, "--dff", 70, "--heads", 4, "--seq", 9, "--in", 33, "--out", 20]
    rows = json.loads(run("layer_bench", "--all", *SMALL, *sizes, *options, "--inner", 3, "--json").out)
    assert [row["name"] for row in rows] == [*OPS, *LAYERS]
    assert all(row["ms"] > 0 and row["bandwidth_share"] > 0 for row in rows)
    assert rows[0]["gflops"] == pytest.approx(2 * 70 * 90 * 5 / rows[0]["ms"] / 1e6)


def test_pairs_alternate_and_hashes_agree(run, monkeypatch):
    monkeypatch.setattr(layers, "_COLD_BYTES", 1 << 16)
    command = ["layer_bench", "--op", "matmul_q_i8", *SMALL, "--cold"]
    with mock.patch.object(layers._Trial, "run", autospec=True, side_effect=layers._Trial.run) as timed:
        (row,) = json.loads(run(*command, "--against", "cpu:portable", "--against-op", "matmul", "--json").out)
    order = [call.args[0] is timed.call_args_list[0].args[0] for call in timed.call_args_list]
    assert order == [True, False, False, True] * 2
    assert row["against"] == "matmul on portable" and row["speedup_low"] <= row["speedup"] <= row["speedup_high"]
    assert row["hash"] in run(*command, "--backend", "cpu:portable", "--hash").out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "give either"),
        (["--op", "conv"], "no op 'conv'"),
        (["--op", "add", "--heads", 2, "--f16"], "--heads, --f16 would change nothing"),
        (["--op", "add", "--backward"], "--backward would change nothing"),
        (["--layer", "mha", "--depth", 5, "--backward"], "leave out --depth"),
        (["--op", "add", "--cold"], "--cold"),
        (["--op", "matmul", "--m", 10**9], "widths go up to"),
        (["--op", "matmul_q", "--group", 7], "multiple of 16"),
        (["--layer", "mha", "--heads", 7], "do not divide"),
    ],
)
def test_bad_layer_bench_requests(options, cause, refused):
    assert cause in refused("layer_bench", *options)
