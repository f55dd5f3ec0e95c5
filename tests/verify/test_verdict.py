"""What `verify` says of a model that was trained further."""

from dataclasses import replace

import numpy as np

from ternkit._conformance.models import random_source
from ternkit._files.writer import write_file
from ternkit._tensors import Tensor


def test_changed_trits_are_counted_and_not_taken_for_moved_rows(tmp_path, run):
    source = random_source("bitnet")
    name = "blocks.0.attention.q.weight"
    weight = source.weights[name]
    scales = replace(weight.scales, values=np.ones((1, 1), np.float32))
    before = weight.codes()
    before[:2, :4] = [[1, 1, 1, 0], [1, 1, 0, 0]]
    before[1, 4:] = -before[0, 4:]
    after = before.copy()
    after[:2, 2] = 0, 1  # the two rows trade their lengths
    paths = [tmp_path / "after.nnmodel", tmp_path / "before.nnmodel"]
    for path, codes in zip(paths, (after, before), strict=True):
        tensor = Tensor.from_codes(weight.precision, codes, scales)
        write_file(path, replace(source, weights={**source.weights, name: tensor}))
    out = run("verify", *paths, status=1).out
    assert "2 of 117,504 trits have changed" in out and "another order" not in out
    assert out.splitlines()[-1].startswith("Verdict: the two differ in weights")
    assert run("verify", paths[0], paths[0]).out.splitlines()[-1].startswith("Verdict: the two agree")
