"""What the benchmark verbs report. Speed targets are in bench/."""

import json
from unittest import mock

import pytest

from ternkit._measure.bench import layers
from ternkit._measure.bench.workloads import LAYERS, OPS
from ternkit._runtime.runtime import Runtime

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


def test_bench_checks_the_output_first(bitnet_file, refused):
    step = Runtime.step
    with mock.patch.object(Runtime, "step", lambda self, s, *rest: step(self, s, *rest) + len(s.ids)):
        assert "prefill and decode disagree" in refused("bench", bitnet_file, "-p", 8, "-n", 8)
    assert "lower -p" in refused("bench", bitnet_file)


@pytest.mark.parametrize("options", [[], ["--f16"], ["--group", 32, "--depth", 150, "--batch", 2, "--kv-heads", 2]])
def test_layer_bench_runs_everything(options, run):
    sizes = ["--dmodel", 48, "--dff", 70, "--heads", 4, "--seq", 9, "--in", 33, "--out", 20]
    rows = json.loads(run("layer_bench", "--all", *SMALL, *sizes, *options, "--inner", 3, "--json").out)
    assert [row["name"] for row in rows if not row["name"].endswith("backward")] == [*OPS, *LAYERS]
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
        (["--op", "add", "--cold"], "--cold"),
        (["--op", "matmul", "--m", 10**9], "widths go up to"),
        (["--op", "matmul_q", "--group", 7], "multiple of 16"),
        (["--layer", "mha", "--heads", 7], "do not divide"),
    ],
)
def test_bad_layer_bench_requests(options, cause, refused):
    assert cause in refused("layer_bench", *options)
