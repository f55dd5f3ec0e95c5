"""The tutorial's plugin, found through its entry point. `.ci/packages --all` installs it and runs every case."""

from support import ROOT, install_plugin, python

SAMPLE = ROOT / "examples" / "ternkit-sample"


def test_its_own_code_conforms_and_a_fault_in_it_would_show(tmp_path):
    install_plugin(SAMPLE, tmp_path)

    def summary(cases, before=""):
        code = f"import sys, pytest; {before}pytest.main(['-q', '--tb=no', '-k', *sys.argv[1:]])"
        return python(code, cases, tmp_path, env={"PYTHONPATH": str(tmp_path)}).splitlines()[-1]

    assert summary("t1_58-int8 or exact-sums-t1_58 or model-bitnet or merge-llama-i5 or npz").startswith("6 passed")
    unsigned = "from ternkit_sample import popcount; popcount._BIT_VALUES = [1 << bit for bit in range(8)]; "
    assert summary("exact-sums-t1_58", unsigned).startswith("1 failed")
