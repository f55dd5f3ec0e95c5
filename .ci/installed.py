"""Checks an installed ternkit, with nothing but its own dependencies. cibuildwheel and .ci/packages run it."""

import contextlib
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent


def ternkit(*arguments: str) -> str:
    command = [Path(sysconfig.get_path("scripts"), "ternkit"), *arguments]
    return subprocess.check_output(command, encoding="utf-8", env=os.environ | {"HF_HUB_OFFLINE": "1"})


def main() -> None:
    from ternkit import conformance

    assert CHECKOUT / "ternkit" not in Path(conformance.__file__).parents, "this is the checkout's copy"
    backends = {row["name"]: row for row in json.loads(ternkit("backends", "--json"))}
    assert not [name for name in backends if name.startswith("plugin ")], backends
    for case in conformance.cases(interface=3):
        conformance.check(case, "cpu")

    generate = ["generate", "-p", "It was a fine morning, and", "-n", "20", "--temperature", "0"]
    text = ternkit(*generate)
    assert len(text.split()) > 5 and text == ternkit(*generate, "--threads", "3")
    assert json.loads(ternkit("bench", "default", "-p", "16", "-n", "4", "--json"))["peak_rss_mb"] > 10

    train = ["train", "--data", str(CHECKOUT / "README.md"), "--batch", "1", "--context", "32", "--save", "a.nnckpt"]
    train += ["--freeze", "embedding"]
    ternkit(*train, "--resume", "default", "--steps", "1")
    ternkit(*train, "--resume", "a.nnckpt", "--steps", "2")  # replaces the file that it has read
    ternkit("convert", "a.nnckpt", "a.safetensors")
    ternkit("pack", "a.nnckpt", "a.nnmodel")
    assert ternkit(*generate, "a.nnmodel") == ternkit(*generate, "a.safetensors")
    print(f"{sys.platform}: {len(conformance.cases(interface=3))} cases conform; {text.strip()!r}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main()
