"""Plots, completion, examples, colour, pipes, and the hub's cache."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from xml.etree import ElementTree

import pytest
from matplotlib.figure import Figure

import ternkit
from support import COMMAND, ROOT, need_program
from ternkit import cli

TINY = ["--data", ROOT / "LICENSE", "--layers", 1, "--width", 12, "--vocabulary", 260, "--context", 8]
GREEDY = ["generate", "-p", "And", "--temperature", "0"]  # a sampled text may be empty, which adds a note on stderr


@pytest.fixture
def drawn(monkeypatch):
    """The axes of the last figure that was saved."""
    axes = []
    save = Figure.savefig

    def remember(figure, *arguments, **options):
        axes[:] = figure.axes
        save(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", remember)
    return axes


def test_bench_plot(run, drawn, bitnet_file, tmp_path):
    model = shutil.copy(bitnet_file, tmp_path / r"$\x$ <b>&.nnmodel")
    result = json.loads(run("bench", model, "-p", 8, "-n", 4, "--json", "--plot", plot := tmp_path / "a.SVG").out)
    assert [bar.get_width() for bar in drawn[0].patches] == [result["prefill_tok_s"], result["decode_tok_s"]]
    assert model.name in "".join(ElementTree.parse(plot).getroot().itertext())


def test_layer_bench_plot(run, drawn, tmp_path):
    options = ["--op", "matmul_q,matmul_q_i8", "--against-op", "matmul", "--m", 32, "--k", 32, "--n", 1, "--iter", 2]
    rows = json.loads(run("layer_bench", *options, "--json", "--plot", plot := tmp_path / "a.png").out)
    assert [list(line.get_xdata()) for line in drawn[0].lines] == [
        [r[key] for r in rows] for key in ("ms", "against_ms")
    ]
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_training_plot_follows_a_resumed_run(run, drawn, tmp_path):
    log = tmp_path / "log"
    plot = tmp_path / "a.pdf"
    first = tmp_path / "a.nnckpt"
    assert re.search(r"\([1-9][\d.]* kB\)", run("train", *TINY, "--steps", 3, "--save", first, "--log", log).out)
    log.write_text(log.read_text() + '{"step": 4, "loss": 99}\n\n{"step": 5, "lo\n')  # a run that died later
    outcome = run("train", *TINY[:2], "--resume", first, "--steps", 5, "--save", first, "--log", log, "--plot", plot)
    losses = [json.loads(line)["loss"] for line in log.read_text().splitlines() if "gradient_norm" in line]
    assert drawn[0].lines[0].get_xydata().tolist() == [[step, loss] for step, loss in enumerate(losses, 1)]
    assert len(losses) == 5 and "leaves out line 7" in outcome.err and plot.read_bytes().startswith(b"%PDF")

    run("train", *TINY, "--steps", 2, "--save", tmp_path / "b.nnmodel", "--plot", plot)
    assert list(drawn[0].lines[0].get_xdata()) == [1, 2]


def test_the_plot_keeps_steps_that_log_their_widths(run, drawn, tmp_path):
    options = ["--steps", 3, "--precision-budget", 48, "--replan-interval", 1, "--plot", tmp_path / "a.png"]
    assert "leaves out" not in run("train", *TINY, "--save", tmp_path / "a.nnmodel", *options).err
    assert list(drawn[0].lines[0].get_xdata()) == [1, 2, 3]


def test_a_bad_plot_is_refused_before_the_work(refused, tmp_path):
    train = ["train", *TINY, "--steps", 1, "--save", tmp_path / "a.nnmodel", "--plot"]
    assert "must end in .png" in refused(*train, tmp_path / "a.txt")
    assert "does not exist" in refused(*train, tmp_path / "absent" / "a.png")
    assert "the same file" in refused(*train, tmp_path / "a.png", "--log", tmp_path / "a.png")


@pytest.mark.parametrize("verb", cli._group().commands)
def test_each_help_has_an_example_that_parses(verb, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"Example: (.*)", run(verb, "--help").out)
    assert examples and all(
        f"Example: {example}" in cli._group().commands[verb].epilog.split("\n") for example in examples
    )
    for example in examples:
        program, name, *arguments = shlex.split(example.partition(" >")[0])
        assert (program, name) == ("ternkit", verb)
        cli._group().commands[verb].make_context(verb, arguments)


def test_completion_in_bash(run):
    need_program("bash")
    expected = {
        "gen": "generate",
        "generate --temp": "--temperature",
        "bench a --backend ref": "reference",
        "convert a b --precision t": "t1_58",
        "layer_bench --op matmul_q_i8_": "matmul_q_i8_bw",
        "chat smo": "-o default",  # bash's own completion of file names
    }
    script = run("completion", "bash").out + 'compopt() { COMPREPLY=("$1 $2"); }\n'
    for line in expected:
        words = f"COMP_WORDS=(ternkit {line}) COMP_CWORD={len(line.split())} COMPREPLY=()"
        script += f'{words}; _ternkit_completion ternkit; echo "${{COMPREPLY[*]}}"\n'
    path = {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}
    answers = subprocess.check_output(["bash", "-c", script], env=os.environ | path, text=True)
    assert answers.splitlines() == list(expected.values())


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.parametrize("no_color", ["", "1"])
def test_progress_is_coloured_unless_no_color(no_color):
    ours, theirs = os.openpty()
    settings = {"PATH": os.environ["PATH"], "TERM": "xterm-256color"} | ({"NO_COLOR": "1"} if no_color else {})
    command = [*COMMAND, "perplexity", "default", ROOT / "LICENSE", "--context", "16", "--chunks", "1"]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=theirs, env=settings, check=True).stdout
    shown = os.read(ours, 1 << 16)
    os.close(ours), os.close(theirs)
    assert b"Scoring" in shown and bool(re.search(rb"\x1b\[3\d[;m]", shown)) != bool(no_color)
    assert result.startswith(b"Perplexity") and b"\x1b" not in result


def test_a_closed_pipe_ends_quietly():
    command = [*COMMAND, *GREEDY, "-n", "50"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b"" and process.wait() == 1


def test_a_closed_stdin_is_an_empty_one():
    done = subprocess.run([*COMMAND, "chat"], preexec_fn=lambda: os.close(0), capture_output=True, check=False)
    assert (done.returncode, done.stdout.strip()) == (0, b"") and b"Traceback" not in done.stderr


@pytest.mark.parametrize("closed", [(1,), (2,), (0, 1, 2)])
def test_a_closed_stdout_or_stderr_only_loses_its_text(closed, bitnet_folder, tmp_path):
    for arguments in ([*GREEDY, "-n", "3"], ["convert", bitnet_folder, tmp_path / "m.nnmodel"]):
        done = subprocess.run(
            [*COMMAND, *arguments], preexec_fn=lambda: [*map(os.close, closed)], capture_output=True, check=False
        )
        assert (done.returncode, done.stderr) == (0, b"") and bool(done.stdout) == (1 not in closed)
    assert ternkit.load(tmp_path / "m.nnmodel").logits([1]).any()


def test_an_error_shows_escapes_and_does_not_obey_them(refused):
    assert "\\x1b]0;title\\x07" in refused("inspect", "./\x1b]0;title\x07")


def test_the_hubs_cache_serves_offline(bitnet_folder, tmp_path):
    """The cache is laid out as huggingface_hub documents it."""
    repository = tmp_path / "hub" / "models--someone--small"
    commit = "0" * 40
    shutil.copytree(bitnet_folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    settings = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    settings |= {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}

    def inspect(name):
        command = [*COMMAND, "inspect", name, "--details"]
        return subprocess.run(command, env=settings, capture_output=True, text=True, check=False)

    assert "blocks.2.ffn.down.weight" in inspect("someone/small").stdout
    error = inspect("someone/absent").stderr
    assert error.startswith("Error: someone/absent") and error.count("\n") == 1 and "HF_HUB_OFFLINE" in error, error


@pytest.mark.parametrize(
    ("extra", "module", "code"),
    [
        ("torch", "torch", "import ternkit_torch; ternkit_torch.load('default')"),
        ("eval", "lm_eval", "import runpy; runpy.run_module('ternkit.harness', run_name='__main__')"),
        ("plot", "matplotlib", "sys.argv[1:] = ['bench', 'default', '--plot', 'a.png']; " + COMMAND[-1]),
    ],
)
def test_a_missing_extra_is_named(extra, module, code, tmp_path):
    hidden = f"import sys; sys.modules[{module!r}] = None; {code}"
    done = subprocess.run([sys.executable, "-c", hidden], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode and f"needs {module}; run `pip install '.[{extra}]'`" in done.stderr
