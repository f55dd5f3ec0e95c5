"""A model file that changes while a model runs from it."""

import sys

import pytest

from fuzz_targets.model_file import LLAMA, written
from support import python
from ternkit._tensors.precision import Precision

CODE = """
import os, pathlib, subprocess, sys, numpy as np, ternkit
path = pathlib.Path(sys.argv[1])
data, ids = path.read_bytes(), [0, 900, 1999]
changes = ['echo > "$0.new"; mv "$0.new" "$0"', 'cp /dev/null "$0"', 'dd if=/dev/zero of="$0" count=99 conv=notrunc']

def survives(model, expected, change):
    with subprocess.Popen(["sh", "-c", change, path]) as writer:
        while writer.poll() is None:
            assert np.array_equal(model.logits(ids), expected)
    assert writer.returncode == 0 and not path.read_bytes().startswith(b"NNNN")
    assert np.array_equal(model.logits(ids), expected)
    model.save(path)
    return path.read_bytes() == data

for backend in ("cpu", "reference"):
    for change in changes:
        model = ternkit.load(path, backend)
        assert survives(model, model.logits(ids), change)

model = ternkit.load(path, "cpu", 1)
expected = model.logits(ids)
if not (child := os.fork()):
    os._exit(not survives(model, expected, changes[1]))
print(os.waitpid(child, 0)[1], np.array_equal(model.logits(ids), expected))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's file leases")
def test_a_model_outlives_its_file_being_renamed_over_emptied_or_written_into(tmp_path):
    """Float weights are read from the mapping at every step, and the embedding through the descriptor."""
    path = written(tmp_path / "m.nnmodel", LLAMA | {"vocabulary": 2000}, Precision.F32)
    assert python(CODE, path) == "0 True\n"
