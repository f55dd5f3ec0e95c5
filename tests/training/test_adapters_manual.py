"""The commands of docs/adapters.md."""

import json
import re
import runpy
import shlex
import shutil

import pytest

import manual
from support import ROOT, SMOL, outside_file


@pytest.fixture
def follow(run, tmp_path, monkeypatch, capsys):
    """Runs the commands under a heading, after some replacements, and returns what each has printed."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples" / "facts", tmp_path / "examples" / "facts")
    sections = dict(re.findall(r"^#+ (.*)\n((?:(?!^#).*\n)*)", (ROOT / "docs" / "adapters.md").read_text(), re.M))

    def commands(heading, changes):
        code = "".join(code for kind, code in manual.FENCED.findall(sections[heading]) if kind == "sh")
        for old, new in changes.items():
            assert old in code
            code = code.replace(old, new)
        for program, *arguments in map(shlex.split, code.replace("\\\n", "").splitlines()):
            if program == "ternkit":
                yield run(*arguments).out
            else:
                monkeypatch.setattr("sys.argv", arguments)
                runpy.run_path(arguments[0])
                yield capsys.readouterr().out

    return lambda heading, changes: list(commands(heading, changes))


def test_the_commands_run_on_the_built_in_model(follow, tmp_path):
    for name in ("notes.txt", "general.txt"):
        (tmp_path / name).write_text(json.__doc__)
    assert all(out.startswith("Wrote") for out in follow("Adapters", {"--steps 200": "--steps 1 --batch 1"}))
    assert "lossless" in follow("Other programs' adapters", {})[-1]
    smaller = {SMOL: "default", "--epochs 6": "--epochs 0.1", "--chunks 8": "--chunks 1 --context 64"}
    assert follow("Teaching a chat model some facts", smaller)[2].endswith(" of 20\n")


@pytest.mark.exhaustive
def test_the_tutorial_teaches_its_facts(follow, tmp_path):
    shutil.copy(outside_file("data/wikitext2-valid.txt"), tmp_path / "general.txt")
    *_, quiz, before, after = follow("Teaching a chat model some facts", {"--chunks 8": "--chunks 8 --json"})
    assert int(quiz.splitlines()[-1].split()[0]) >= 16
    assert json.loads(after)["perplexity"] < 1.1 * json.loads(before)["perplexity"]
