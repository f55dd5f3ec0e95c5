"""Systems that the tests do not run on."""

import subprocess
import sys

import pytest

from support import ROOT, python


@pytest.mark.parametrize("target", ["x86_64-windows-gnu", "aarch64-macos.11.0"])
def test_the_c_compiles_for(target, tmp_path):
    """All but the tiers, which call no system. `.ci/other-systems` builds and links the whole library."""
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", target, "-std=gnu11", "-Wall", "-Wextra", "-Werror"]
    quiet = ["-Wno-unused-command-line-argument", "-Wno-unused-parameter"]
    tiers = "-DTK_X86_TIERS" if target.startswith("x86") else "-DTK_ARM_TIERS"
    sources = list((ROOT / "native/cpu").glob("*.c"))
    for source in sources:
        subprocess.run([*compiler, *quiet, tiers, "-c", source], cwd=tmp_path, check=True)
    assert len(list(tmp_path.iterdir())) == len(sources) > 10


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_training_needs_nothing_that_only_linux_has(tmp_path):
    code = """
import mmap, os, sys
del os.sched_getaffinity, os.O_TMPFILE, mmap.MADV_HUGEPAGE
import ternkit
ternkit.train(sys.argv[1], 1, resume="default", save=sys.argv[2], batch=1, context=8)
print(len("".join(ternkit.load(sys.argv[2]).generate("And", 5, 0))) > 4)
"""
    assert python(code, ROOT / "LICENSE", tmp_path / "a.nnmodel") == "True\n"
