"""A short seeded run of each fuzz target. docs/development/testing.md says how to run them for longer."""

import importlib.util
import platform
import random
import subprocess
import sys

import pytest

import fuzzing
from mutations import damaged
from support import need


@pytest.mark.parametrize("name", fuzzing.TARGETS)
def test_damaged_input_is_taken_or_refused(name, tmp_path):
    target = fuzzing.load(name)
    rng = random.Random(0)
    seeds = target.seeds(tmp_path)
    assert all(fuzzing.attempt(target, seed, tmp_path) for seed in seeds)
    changes = [damaged, getattr(target, "mutate", damaged)]
    inputs = (rng.choice(changes)(rng.choice(seeds), rng) for _ in range(200))
    assert not all([fuzzing.attempt(target, data, tmp_path) for data in inputs])  # noqa: C419


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="atheris has no wheel for this")
def test_atheris_sees_our_code():
    need(importlib.util.find_spec("atheris"), "atheris")
    command = [sys.executable, fuzzing.__file__, "spec", "-seed=1", "-runs=500"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0 and " cov: " in done.stderr, done.stderr[-3000:]
