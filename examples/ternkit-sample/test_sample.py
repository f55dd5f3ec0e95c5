import numpy as np
import pytest

import ternkit
from ternkit import conformance


@pytest.mark.parametrize("case", conformance.cases(interface=3))
def test_conforms(case):
    conformance.check(case, "popcount")


def test_npz(tmp_path):
    random = np.random.default_rng(0)
    w0, b0, w1, b1, x = (random.standard_normal(shape, np.float32) for shape in [(5, 9), 9, (9, 3), 3, (20, 5)])
    np.savez(tmp_path / "a.npz", w0=w0, b0=b0, w1=w1, b1=b1)
    assert ternkit.convert(tmp_path / "a.npz", tmp_path / "a.nnmodel", precision="f32").lossless
    scores = ternkit.load(tmp_path / "a.nnmodel").predict(x)
    assert np.allclose(scores, np.maximum(x @ w0 + b0, 0) @ w1 + b1, atol=1e-5)

    assert ternkit.convert(tmp_path / "a.nnmodel", tmp_path / "b.npz").lossless
    with np.load(tmp_path / "b.npz") as written:
        assert np.array_equal(written["w1"], w1)
    with pytest.raises(ternkit.TernkitError, match="only linear layers"):
        ternkit.convert("default", tmp_path / "c.npz")
