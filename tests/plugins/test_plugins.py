"""Plugins, the thread count, and that the conformance suite can fail."""

import json
import os
from dataclasses import replace

import pytest

import ternkit
from support import python
from ternkit import conformance
from ternkit._base.threads import usable_cores
from ternkit._plugins import backends
from ternkit._plugins.registry import Registry
from ternkit._program.reference import ReferenceBackend
from ternkit.plugin import BackendOffer, ops


def test_a_broken_plugin_is_listed_and_breaks_nothing(tmp_path):
    info = tmp_path / "broken-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[ternkit]\nabsent = no_such_module\nfuture = future_plugin\n")
    (tmp_path / "future_plugin.py").write_text("INTERFACE_VERSION = 99")
    listed = python("from ternkit.cli import main; main()", "backends", "--json", env={"PYTHONPATH": str(tmp_path)})
    rows = {row["name"]: row for row in json.loads(listed)}
    assert "no_such_module" in rows["plugin absent"]["reason"] and "interface 99" in rows["plugin future"]["reason"]
    assert rows["cpu-portable"]["available"] and rows["reference"]["available"]
    assert all({"available", "int8_dot", "int8_dot_accelerated"} <= set(row) for row in rows.values())


@pytest.fixture
def offer(monkeypatch):
    def install(kind):
        found = Registry([BackendOffer("mine", lambda kernel, threads: kind(), None)])
        monkeypatch.setattr(backends, "registry", lambda: found)

    return install


def test_a_missing_op_is_named(offer, bitnet_file):
    offer(type("Partial", (ReferenceBackend,), {"ops": ReferenceBackend.ops - {ops.Rope}}))
    with pytest.raises(ternkit.TernkitError, match="lacks the op Rope"):
        ternkit.load(bitnet_file, "mine")


def test_a_backend_of_the_first_interface_still_conforms(offer):
    """Its ops are those that existed then."""
    names = """Gather Waves Select Slice Add Round Norm RunningNorm Activate Rope Attention MatMul MatMulTransposed
        Rescore Unselect Pad CrossEntropy CrossEntropyGradient NormGradient ActivateGradient AttentionGradient
        MatMulGradient SumRows GatherGradient ScaleGradient SumSquares Update Requantize"""
    offer(type("First", (ReferenceBackend,), {"ops": frozenset(getattr(ops, name) for name in names.split())}))
    assert "head-norm" not in conformance.cases() and set(conformance.cases()) < set(conformance.cases(interface=2))
    for case in ("gradients-bitnet", "gradients-mlp", "updates-adamwquant"):  # programs that the core derives
        conformance.check(case, "mine")
    with pytest.raises(ternkit.TernkitError, match="lacks the op HeadNorm"):
        conformance.check("head-norm", "mine")


def test_a_backend_of_the_second_interface_still_conforms(offer):
    added = """CausalConv CausalConvGradient CausalConvTransposed Clip ClipGradient DeltaRule DeltaRuleGradient
        ExpertMatMul ExpertMatMulGradient ExpertMatMulTransposed Hadamard Merge Multiply PartialRope Route RouteGradient
        ScreenedMatMul WeightedSum WeightedSumGradient WindowAttention WindowAttentionGradient"""
    offer(type("Second", (ReferenceBackend,), {"ops": ReferenceBackend.ops - {getattr(ops, n) for n in added.split()}}))
    assert len(conformance.cases(interface=2)) == 121  # as it was released
    for case in set(conformance.cases(interface=3)) - set(conformance.cases(interface=2)):
        of_new_precision = "-i5" in case or "-i6" in case
        if of_new_precision and not case.startswith(("gradients", "updates", "merge")):
            conformance.check(case, "mine")  # as i8
            continue
        with pytest.raises(ternkit.TernkitError, match=r"lacks the op|cannot train i[56]"):
            conformance.check(case, "mine")


class Faulty(ReferenceBackend):
    """Uses SiLU where relu² is asked for."""

    def compile(self, program):
        wrong = [replace(op, function="silu") if isinstance(op, ops.Activate) else op for op in program.ops]
        return super().compile(replace(program, ops=tuple(wrong)))


@pytest.mark.parametrize("case", ["relu2", "model-bitnet"])
def test_conformance_catches_a_fault(case, offer):
    offer(Faulty)
    with pytest.raises(AssertionError, match="relative error"):
        conformance.check(case, "mine")


def test_layer_bench_does_not_time_a_wrong_result(offer, refused):
    offer(Faulty)
    assert "differs from the reference" in refused("layer_bench", "--op", "relu2", "--backend", "mine")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 4),
        ({f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 2},{i % 2 + 2}" for i in range(4)}, 2),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/cpu.max": "350000 100000",
                "sys/fs/cgroup/a/b/cpu.max": "max 100000",
            },
            3,
        ),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_default_threads(files, expected, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores({0, 1, 2, 3}, tmp_path) == expected


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_affinity_limits_threads_and_idle_workers_sleep(bitnet_file):
    code = """
import os, sys, time, ternkit
from ternkit._base.threads import thread_count
model = ternkit.load(sys.argv[1], threads=3)
model.logits([1] * 128)
time.sleep(0.5)
before = time.process_time()
time.sleep(0.5)
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(time.process_time() - before < 0.1, thread_count(None))
"""
    assert python(code, bitnet_file) == "True 1\n"
