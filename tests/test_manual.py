"""The manual agrees with the program."""

import re
import shlex

import pytest

import manual
from ternkit import cli


def test_the_command_reference_is_current():
    assert manual.REFERENCE.read_text() == manual.reference(), "run `python tests/helpers/manual.py`"


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in manual.links(page):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in manual.anchors(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    listed = {name for name, _ in manual.links(manual.PAGES[0])}
    assert {page.relative_to(manual.ROOT).as_posix() for page in manual.PAGES[1:]} <= listed


def test_examples_parse(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = [code for page in manual.PAGES for kind, code in manual.FENCED.findall(page.read_text()) if kind == "sh"]
    lines = re.findall(r"^ternkit (.*?)(?: >.*)?$", "".join(blocks).replace("\\\n", ""), re.MULTILINE)
    assert lines
    for line in lines:
        verb, *arguments = shlex.split(line, comments=True)
        cli._group().commands[verb].make_context(verb, arguments)


def test_the_flags_that_the_prose_names_exist():
    """Those with an underscore are lm-evaluation-harness's."""
    known = {
        flag
        for verb in cli._group().commands.values()
        for option in verb.params
        for flag in option.opts + option.secondary_opts
    }
    patterns = ("bench/*.py", "examples/*.py", ".ci/*", "tests/helpers/sanitizing.py")
    scripts = [script for pattern in patterns for script in manual.ROOT.glob(pattern)]
    known |= {"--help", *re.findall(r"--[\w-]+", "".join(script.read_text() for script in scripts if script.is_file()))}
    for page in manual.PAGES:
        named = re.findall(r"`(--[a-z0-9-]+)[` ]", manual.FENCED.sub("", page.read_text()))
        assert set(named) - known == set(), page.name
