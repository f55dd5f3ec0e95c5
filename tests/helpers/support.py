"""What tests of every kind share."""

import importlib.metadata
import json
import lzma
import os
import platform
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

os.environ.setdefault("TERNKIT_VULKAN_VALIDATE", "1")  # any message of the validation layer then fails its test

from ternkit._plugins.backends import describe_backends

ROOT = Path(__file__).parents[2]
GOLDEN = ROOT / "tests" / "golden"
VULKAN = next(row for row in describe_backends() if row["name"] == "vulkan")
BACKENDS = ["reference", "cpu", *["vulkan"] * VULKAN["available"]]  # test_vulkan.py reports its absence
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND = [sys.executable, "-c", "from ternkit.cli import main; main()"]


def need(present, what):
    """An absent oracle, tool or outside file skips a test, except in CI."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def need_program(name):
    need(shutil.which(name), name)


def vulkan_kernel(name):
    """The name of the backend with that kernel, which the device must have."""
    if name.startswith("matrix") and name not in VULKAN["kernels"] and platform.machine() != "x86_64":
        pytest.skip("conda-forge's lavapipe, which has cooperative matrices, is for x86-64")
    need(name in VULKAN["kernels"], f"a Vulkan device that runs the kernel {name}; see .ci/vulkan")
    return f"vulkan:{name}"


def outside_file(name):
    """Third-party data, which is kept beside the repository and not in it."""
    path = ROOT.parent / "shared" / name
    need(path.exists(), f"../shared/{name}")
    return path


def published_template(name):
    """A published model's chat template, as Hugging Face's TRL keeps it."""
    return importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def unpack(name, folder):
    """A golden file, decompressed into `folder`, and the results that were recorded with it."""
    (path := folder / name).write_bytes(lzma.decompress((GOLDEN / f"{name}.xz").read_bytes()))
    return path, json.loads((GOLDEN / f"{path.stem}.json").read_text())


def install_plugin(project, folder):
    """Puts a plugin's modules and its entry points into `folder`, as pip would. That must then be on the path."""
    shutil.copytree(project, folder, dirs_exist_ok=True)
    settings = tomllib.loads((project / "pyproject.toml").read_text())["project"]
    info = folder / f"{settings['name'].replace('-', '_')}-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {settings['name']}\nVersion: 0\n")
    entries = "".join(f"{name} = {module}\n" for name, module in settings["entry-points"]["ternkit"].items())
    (info / "entry_points.txt").write_text(f"[ternkit]\n{entries}")


def error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def python(code, *arguments, prefix=(), env=None):
    """The output of some code in a new interpreter."""
    command = [*prefix, sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
