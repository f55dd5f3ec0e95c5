import io
import os
import signal
import sys
from dataclasses import dataclass, replace

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # transformers' BitNet layers would call a compiler
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # the oracles' threads would spin on the other worker's core

import hypothesis
import pytest

from support import SMOL, VULKAN, need
from ternkit import cli

# A shell's background job, or nohup, ignores these signals, and so would the commands that tests send them to.
signal.signal(signal.SIGINT, signal.default_int_handler)
if sys.platform != "win32":
    signal.signal(signal.SIGHUP, signal.SIG_DFL)

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=40)
hypothesis.settings.load_profile("seeded")


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs the command in this process. Unless `status` says otherwise, it must succeed."""

    def invoke(*arguments, stdin=b"", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        capsys.readouterr()
        outcome = Outcome(cli._run([str(argument) for argument in arguments]), *capsys.readouterr())
        assert status in (None, outcome.status), outcome.err
        return outcome

    return invoke


@pytest.fixture
def refused(run, tmp_path):
    """The one line with which a command fails, leaving no file behind."""

    def invoke(*arguments, **options):
        before = set(tmp_path.rglob("*"))
        outcome = run(*arguments, status=None, **options)
        assert outcome.status and not outcome.out
        assert outcome.err.startswith("Error: ") and outcome.err.count("\n") == 1, outcome.err
        assert set(tmp_path.rglob("*")) == before
        return outcome.err

    return invoke


@pytest.fixture
def vulkan(monkeypatch):
    """Calling it replaces the GPUs: one for each dict of changes to the real one's facts."""
    need(VULKAN["available"], f"Vulkan with its validation layer: {VULKAN.get('reason')}")
    from ternkit_vulkan import _gpus

    monkeypatch.setattr("ternkit_vulkan._GPU_FILES", ["null"])
    real = next(gpu for gpu in _gpus.gpus() if gpu.name == VULKAN["device"])
    return lambda *changes: monkeypatch.setattr(_gpus, "gpus", lambda: [replace(real, **own) for own in changes])


@pytest.fixture(scope="session")
def bitnet_folder(tmp_path_factory):
    """A small packed BitNet with a tokenizer and a chat template. Copy it before changing it."""
    import checkpoints

    folder = tmp_path_factory.mktemp("bitnet")
    checkpoints.save(folder, "bitnet", "multiplying")
    checkpoints.add_tokenizer(folder)
    return folder


@pytest.fixture(scope="session")
def bitnet_file(bitnet_folder, tmp_path_factory):
    import ternkit

    path = tmp_path_factory.mktemp("packed") / "bitnet.nnmodel"
    ternkit.convert(bitnet_folder, path)
    return path


@pytest.fixture(scope="session")
def smol_file(tmp_path_factory):
    """SmolLM2-135M-Instruct, from the hub."""
    import huggingface_hub

    import ternkit

    try:
        huggingface_hub.hf_hub_download(SMOL, "config.json")
    except Exception as error:
        need(False, f"the hub: {error}")
    path = tmp_path_factory.mktemp("smol") / "smol.nnmodel"
    assert 0 < ternkit.convert(SMOL, path).kl_divergence < 0.01
    return path
