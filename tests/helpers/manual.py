"""The manual's pages and their examples. `python tests/helpers/manual.py` writes the command reference again."""

import re

import click

from support import ROOT
from ternkit import cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
REFERENCE = ROOT / "docs" / "commands.md"
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
_PREFACE = """\
# Commands

`MODEL` and `SRC` are a file, a folder or a hub id, in any format that ternkit [reads](converting.md), or `default`
for the [built-in model](default-model.md). Results go to stdout; progress and notes go to stderr. An error is one line,
with a status other than 0.

`python tests/helpers/manual.py` writes this page from each command's `--help`.
"""


def reference():
    top = click.Context(cli._group(), info_name="ternkit", terminal_width=120)
    sections = [_PREFACE]
    rows = [f"| [`{verb}`](#{verb}) | {command.short_help} |\n" for verb, command in cli._group().commands.items()]
    sections.append("| Command | Does |\n|---|---|\n" + "".join(rows))
    for verb, command in cli._group().commands.items():
        context = click.Context(command, top, verb, help_option_names=[])
        formatter = context.make_formatter()
        command.format_usage(context, formatter)
        command.format_help_text(context, formatter)
        rows = [option.get_help_record(context) for option in command.params if isinstance(option, click.Option)]
        if rows:
            with formatter.section("Options"):
                formatter.write_dl(rows)
        command.format_epilog(context, formatter)
        sections.append(f"## {verb}\n\n```text\n{formatter.getvalue()}```\n")
    return "\n".join(sections)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCED.sub("", page.read_text()))


if __name__ == "__main__":
    REFERENCE.write_text(reference())
