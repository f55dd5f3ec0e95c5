"""Instruction sets that this machine may lack. Emulation proves arithmetic, not speed."""

import platform
import subprocess
from pathlib import Path

import pytest

from support import ROOT, need, need_program, python
from ternkit_cpu._native import tiers

pytestmark = pytest.mark.slow

TIERS = ["portable", "avx2", "avx-vnni", "avx512", "avx512-vnni", "avx512-zen", "amx", "neon", "neon-dot", "neon-i8mm"]
CHECK = """
import sys
from ternkit import conformance
for case in conformance.cases(interface=3):
    if case.startswith(tuple(sys.argv[2:])):
        conformance.check(case, sys.argv[1])
        print(case)
"""
# Processors, and the fastest tier that each runs.
OLDER = {
    "x86_64": {"Nehalem": "portable", "Haswell": "avx2"},
    "aarch64": {"cortex-a53": "neon", "neoverse-n1": "neon-dot", "max": "neon-i8mm"},
}


def build(folder, *options):
    need_program("cmake")
    subprocess.run(["cmake", "-S", ROOT / "native/cpu", "-B", folder, *options], check=True)
    subprocess.run(["cmake", "--build", folder, "-j", "2"], check=True)
    return folder / "tk.so"


@pytest.fixture(scope="module")
def every_tier(tmp_path_factory):
    need(Path("/usr/include/simde").exists(), "SIMDe")
    # -O1 compiles several times as long, which costs more than it saves in the tests.
    return build(tmp_path_factory.mktemp("simde"), "-DTK_EMULATE=ON", "-DCMAKE_C_FLAGS=-Og")


@pytest.mark.parametrize("tier", [tier for tier in TIERS if tier not in tiers()])  # the others run natively
def test_every_tier_conforms(tier, every_tier):
    assert "exact-sums-t1_58" in python(CHECK, f"cpu:{tier}", "", env={"TERNKIT_CPU_LIBRARY": str(every_tier)})


@pytest.mark.parametrize("tier", [tier for tier in TIERS if tier not in tiers()])
def test_every_tier_skips_without_changing_a_bit(tier, every_tier):
    test = f"{Path(__file__).with_name('test_orders.py')}::test_skipping_changes_no_bit[{tier}]"
    code = "import sys, pytest; sys.exit(pytest.main(sys.argv[1:]))"
    assert "1 passed" in python(code, test, env={"TERNKIT_CPU_LIBRARY": str(every_tier)})


@pytest.mark.parametrize("tier", ["amx", "neon-i8mm"])
def test_tiles_give_the_bits_of_vectors(tier, request):
    env = {"PYTHONPATH": str(ROOT / "tests/helpers")}
    if tier not in tiers():
        env["TERNKIT_CPU_LIBRARY"] = str(request.getfixturevalue("every_tier"))
    python(f"import whole_tiles; whole_tiles.check('cpu:{tier}')", env=env)


def test_the_real_smmla_gives_the_bits_of_sdot(tmp_path):
    """The other tests of `neon-i8mm` stand in for the instruction. This one has QEMU run it."""
    need_program("qemu-aarch64")
    need_program("aarch64-linux-gnu-gcc")
    compiler = ["aarch64-linux-gnu-gcc", "-march=armv8.2-a+dotprod+i8mm", "-static"]
    flags = ["-O1", "-ffp-contract=off", "-fno-math-errno", "-fwrapv", "-I", ROOT / "native/cpu"]
    subprocess.run([*compiler, *flags, Path(__file__).with_name("smmla.c"), "-o", tmp_path / "smmla"], check=True)
    assert subprocess.check_output(["qemu-aarch64", "-cpu", "max", tmp_path / "smmla"], text=True) == "same\n" * 5


@pytest.mark.parametrize(("processor", "tier"), OLDER.get(platform.machine(), {}).items())
def test_the_installed_library_runs_on_older_processors(processor, tier, monkeypatch):
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)  # it would hold numpy to the host's instructions
    qemu = [f"qemu-{platform.machine()}", "-cpu", processor]
    need_program(qemu[0])
    code = (
        f"{CHECK}\nfrom ternkit._plugins.backends import open_backend\nprint(open_backend('auto').describe()['kernel'])"
    )
    assert python(code, "auto", "exact-sums-t1_58", "model-bitnet", prefix=qemu).split()[2:] == [tier]
