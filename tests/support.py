"""What tests of every kind share."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

os.environ.setdefault("TERNKIT_VULKAN_VALIDATE", "1")  # any message of the validation layer then fails its test

from ternkit._choice import describe_backends

ROOT = Path(__file__).parent.parent
VULKAN = next(row for row in describe_backends() if row["name"] == "vulkan")
BACKENDS = ["reference", "cpu", *["vulkan"] * VULKAN["available"]]  # test_vulkan.py reports its absence
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND = [sys.executable, "-c", "from ternkit.cli import main; main()"]


def need(present, what):
    """An absent oracle or tool skips a test, except in CI."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def need_program(name):
    need(shutil.which(name), name)


def outside_file(name):
    """Third-party data, which is kept beside the repository and not in it."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/{name}")
    return path


def error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def python(code, *arguments, prefix=(), env=None):
    """The output of some code in a new interpreter."""
    command = [*prefix, sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
