"""Hub ids, against a hub on loopback."""

import socket
import subprocess
import sys

import pytest

import mock_hub
import small_checkpoints as small
import ternkit
from small_checkpoints import WEIGHTS

FILES = small.checkpoint() | small.text_files()
# The library reads its settings once, so the commands run in a process that has only the mock's. It skips the pauses
# between retries, and answers each line, MODEL DST STATEMENT, with the status and stderr of a conversion.
_WORKER = """
import os, sys, tempfile, time
from huggingface_hub import constants
from ternkit.cli import _run
time.sleep, usual = lambda seconds: None, dict(vars(constants))
for line in sys.stdin:
    model, target, statement = eval(line)
    exec(statement)
    with tempfile.TemporaryFile("w+") as log:
        os.dup2(log.fileno(), 2)
        status = _run(["convert", model, target])
        log.seek(0)
        print("=>", repr((status, log.read())), flush=True)
    vars(constants).update(usual)
    os.environ.pop("HF_TOKEN", None)
"""
IMPATIENT = "constants.HF_HUB_DOWNLOAD_TIMEOUT = 0.2"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        mock_hub.running() as hub,
        subprocess.Popen([sys.executable, "-c", _WORKER], env=hub.environment(home), cwd=home, **pipes) as worker,
    ):
        yield hub, worker, home


class Case:
    """A model of its own on the hub."""

    def __init__(self, client, folder):
        self.hub, self._worker, home = client
        self.target = folder / "m.nnmodel"
        self.model = f"someone/model-{len(self.hub.models)}"
        self.hub.models[self.model] = FILES
        self.cache = home / "hub" / f"models--{self.model.replace('/', '--')}"

    def _convert(self, statement, model):
        self.target.unlink(missing_ok=True)
        print(repr((model or self.model, str(self.target), statement)), file=self._worker.stdin, flush=True)
        return eval(next(line for line in self._worker.stdout if line.startswith("=>"))[2:])

    def notes(self, statement="", model=None):
        status, notes = self._convert(statement, model)
        assert status == 0, notes
        return notes

    def refusal(self, statement="", model=None, lines=1):
        status, error = self._convert(statement, model)
        assert status == 1 and error.count("\n") == lines and not self.target.exists(), error
        return error

    def downloads(self):
        return [name for model, name in self.hub.downloads if model == self.model]


@pytest.fixture
def case(client, tmp_path):
    return Case(client, tmp_path)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = small.write(FILES, tmp_path_factory.mktemp("plain"))
    ternkit.convert(folder, folder / "m.nnmodel")
    return (folder / "m.nnmodel").read_bytes()


def test_only_what_is_read_is_downloaded_and_the_weights_last(case, expected):
    needed = small.sharded(FILES)
    others = [
        "pytorch_model.bin",
        "modeling.py",
        "consolidated.safetensors",
        "onnx/model.safetensors",
        "a/b_config.json",
    ]
    case.hub.models[case.model] = needed | dict.fromkeys(others, b"unwanted")
    assert case.notes() == case.notes() == "" and case.target.read_bytes() == expected
    assert sorted(case.downloads()) == sorted(needed) and all(name.startswith("part") for name in case.downloads()[-2:])


def test_an_unsupported_model_costs_only_its_config(case):
    case.hub.models[case.model] = FILES | {"config.json": b'{"model_type": "mamba"}'}
    assert "mamba is not supported" in case.refusal() and case.downloads() == ["config.json"]


@pytest.fixture(scope="module")
def gguf_file(tmp_path_factory):
    """A GGUF's bytes, and those of its conversion."""
    folder = small.write(small.checkpoint(), tmp_path_factory.mktemp("gguf"))
    ternkit.convert(folder, folder / "m.gguf")
    ternkit.convert(folder / "m.gguf", folder / "m.nnmodel")
    return (folder / "m.gguf").read_bytes(), (folder / "m.nnmodel").read_bytes()


@pytest.mark.parametrize("others", [{}, {"config.json": FILES["config.json"], "mmproj-F16.gguf": b"unwanted"}])
def test_a_repository_of_gguf_files_may_have_any_name(others, case, gguf_file):
    data, expected = gguf_file
    case.hub.models[case.model] = {"README.md": b"", "m-Q2_0.gguf": data} | others
    case.hub.models[f"{case.model}@two"] = {"a.gguf": data, "b.gguf": data}
    assert "2 models (a.gguf, b.gguf)" in case.refusal(model=f"{case.model}@two")
    assert "hub" not in case.notes() and case.target.read_bytes() == expected and case.downloads() == ["m-Q2_0.gguf"]
    case.hub.faults[case.model] = (500, {})
    assert case.notes().count("Using the cached copy") == 1 and case.target.read_bytes() == expected


def test_safetensors_go_before_a_gguf_beside_them(case, expected):
    case.hub.models[case.model] = FILES | {"m.gguf": b"unwanted"}
    assert not case.notes() and case.target.read_bytes() == expected


def test_revisions(case, expected):
    case.hub.models |= {case.model: {"README.md": b"nothing"}, f"{case.model}@latent": FILES}
    assert "has no config.json" in case.refusal()
    assert "no such revision" in case.refusal(model=f"{case.model}@other")
    assert not case.notes(model=f"{case.model}@latent") and case.target.read_bytes() == expected


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ((401, {"X-Error-Code": "RepoNotFound"}), "check the name or, if it is private, log in"),
        ((401, {"X-Error-Message": "Invalid credentials in Authorization header"}), "asks for a valid login"),
        ((403, {"X-Error-Code": "GatedRepo"}), "gated; ask for access"),
        ((403, {}), "check that your token may read"),
        ((404, {"X-Error-Code": "RepoNotFound"}), "no such file or folder, and the hub shows no such model"),
        ((429, {"Retry-After": "100000"}), "wait a few minutes"),
        ((500, {}), "failed (500); try again later"),
        ((503, {}), "failed (503); try again later"),
        ("html", "no usable answer"),
        ("silent", "timed out); check the connection"),
    ],
)
def test_a_failing_hub_gets_one_line_or_the_cached_copy(fault, message, case, expected):
    patience = IMPATIENT if fault == "silent" else ""
    case.hub.faults[case.model] = fault
    assert message in case.refusal(patience)
    del case.hub.faults[case.model]
    case.notes()
    case.hub.faults[case.model] = fault
    assert case.notes(patience).startswith(f"Using the cached copy of {case.model}: ")
    assert case.target.read_bytes() == expected


def test_a_hub_that_cannot_be_reached(case):
    with socket.socket() as closed:  # bound, so that the port is ours, but not listening
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        error = case.refusal(f"constants.ENDPOINT = {address!r}; constants.HF_HUB_DOWNLOAD_TIMEOUT = 1")
    assert address in error and "check the connection" in error


@pytest.mark.parametrize(
    ("fault", "message"),
    [("stall", "timed out"), ("cut", "check the connection"), ((429, {}), "(429)"), ((502, {}), "(502)")],
)
def test_a_broken_download_leaves_no_part_in_use(fault, message, case, expected):
    case.hub.faults[case.model, WEIGHTS] = (500, {})
    case.refusal()  # which leaves the small files in the cache
    case.hub.faults[case.model, WEIGHTS] = fault
    assert message in case.refusal(IMPATIENT if fault == "stall" else "")
    assert f"the cached copy lacks {WEIGHTS}" in case.refusal("constants.HF_HUB_OFFLINE = True")
    case.hub.faults[case.model] = (500, {})
    assert f"the cached copy lacks {WEIGHTS}, and the hub failed" in case.refusal(lines=2)
    case.hub.faults.clear()
    assert not case.notes() and case.target.read_bytes() == expected


def test_a_gated_model_takes_a_token(case):
    case.hub.tokens[case.model] = "hf_made_up"
    assert "hf auth login" in case.refusal()
    assert "hf_other" not in case.refusal("os.environ['HF_TOKEN'] = 'hf_other'")
    assert not case.notes("os.environ['HF_TOKEN'] = 'hf_made_up'")
    case.hub.models[case.model] = FILES | {"README.md": b"a newer commit"}
    assert "Using the cached copy" in case.notes()


def test_a_new_commit_replaces_the_cached_one(case, expected):
    case.notes()
    case.hub.models[case.model] = FILES | {"chat_template.jinja": b"newer"}
    assert not case.notes() and (newer := case.target.read_bytes()) != expected
    assert case.downloads().count(WEIGHTS) == 1
    assert not case.notes("constants.HF_HUB_OFFLINE = True") and case.target.read_bytes() == newer


def test_a_cache_that_cannot_be_written(case, tmp_path):
    (tmp_path / "file").touch()
    assert "set HF_HOME" in case.refusal(f"constants.HF_HUB_CACHE = {str(tmp_path / 'file')!r}")


def test_the_caches_own_folders(case, expected, refused):
    case.notes()
    (snapshot,) = case.cache.glob("snapshots/*")
    target = case.target
    assert (snapshot / WEIGHTS).is_symlink()
    (case.cache / "snapshots" / "older").mkdir()
    for source in (case.cache, snapshot, snapshot / WEIGHTS):
        ternkit.convert(source, target)
        assert target.read_bytes() == expected
    (snapshot / "chat_template.jinja").resolve().unlink()
    assert "chat_template.jinja links to a file that is gone" in refused("convert", snapshot, target)
    assert not case.notes() and target.read_bytes() == expected  # by its id, it is mended
    (case.cache / "refs" / "main").unlink()
    assert "it holds 2 revisions" in refused("convert", case.cache, target)


@pytest.mark.parametrize("name", ["hub/absent", "./a/b", "a/b/c", "a/b.safetensors", "a/b c", "a/b--c", "absent"])
def test_a_mistyped_path_is_no_hub_id(name, case):
    case.cache.parent.mkdir(exist_ok=True)
    assert case.refusal(model=name) == f"Error: {name}: no such file or folder\n"
