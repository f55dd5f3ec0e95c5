"""What a file or a folder of data holds: texts and conversations."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from ternkit._base import TernkitError, about, notes, progress_bar, require
from ternkit._text.corpus import TEXT_SUFFIXES
from ternkit._text.input import Input
from ternkit._training.data.forms import Conversation, Form, content_of, form_of
from ternkit._training.data.records import SUFFIXES, Advance, records

Text = Iterable[str]  # in blocks
_HELD_OUT = re.compile(r"(?<![a-z])(test|valid|validation|val|dev|eval)(?![a-z])")  # in the name of a split
_NAMES_SHOWN = 5


def listed(names: Iterable[object]) -> str:
    """The first few of `names`, for a note."""
    shown = [str(name)[:80] if str(name).isprintable() else ascii(name)[:80] for name in names]
    more = len(shown) - _NAMES_SHOWN
    return ", ".join(shown[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def files(data: Input, report: bool = False) -> list[Input]:
    """`data` itself, or the files of a folder that hold data. With `report`, a note names all the others."""
    if not data.is_folder:
        return [data]
    paths = _visible_files(data.path)
    found = [Input(path) for path in paths if path.suffix.lower() in (*TEXT_SUFFIXES, *SUFFIXES)]
    require(found, f"{data} holds no .txt, .md, .jsonl, .json or .parquet file")
    for file in found:
        require(file.path.is_file(), f"{file} is a broken link, or no plain file")

    def name(file: Input) -> str:
        return str(file.path.relative_to(data.path)).lower()

    faults = {file: fault for file in found if (fault := _fault(file))}
    of_records = [file for file in found if file.suffix in SUFFIXES and file not in faults]
    cards = [file for file in found if name(file) in ("readme.md", "license.md", "license.txt")]
    if faults and len(faults) + len(cards) == len(found):
        raise next(iter(faults.values()))
    training = {file for file in of_records if not _HELD_OUT.search(name(file))}
    is_split = any("train" in name(file) for file in training)
    left_out = {
        "not data of a known kind": sorted(map(Input, set(paths) - {file.path for file in found}), key=name),
        "no records of a known form; give one to --data to see why": list(faults),
        "about the data set": cards if of_records else [],
        "another split than `train`, for --validation": [f for f in of_records if is_split and f not in training],
    }
    for reason, some in left_out.items():
        if report and some:
            notes.warning(f"Left out of {data} ({reason}): {listed(f.path.relative_to(data.path) for f in some)}")
    dropped = {file for some in left_out.values() for file in some}
    return [file for file in found if file not in dropped]


def _visible_files(folder: Path) -> list[Path]:
    """A folder's files at any depth, by name. Links are followed, and what is hidden is left out."""
    paths = []
    seen = set[Path]()
    for parent, folders, names in os.walk(folder, onerror=_unreadable, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(paths)


def _unreadable(error: OSError) -> NoReturn:
    raise TernkitError(f"{error.filename}: {error.strerror}")


def _fault(file: Input) -> TernkitError | None:
    """Why a file of JSON holds no data, if its start shows that. A log or a config is such a file."""
    if file.suffix not in SUFFIXES or file.suffix == ".parquet":
        return None
    try:
        require(next(_forms_in(file), None), f"{file} holds no record")
    except TernkitError as error:
        return error
    return None


def _forms_in(file: Input) -> Iterator[Form]:
    for place, record in records(file):
        with about(place):
            form = form_of(record)
        yield form


def first_form(data: Input) -> Form:
    """The form of the first record that is not a text, or else `text`."""
    forms = (form for file in files(data) if file.suffix in SUFFIXES for form in _forms_in(file))
    return next((form for form in forms if form != "text"), "text")


def size_of(data: Input) -> int:
    """In bytes. That of a pipe is unknown, and counts as 0."""
    return sum(file.path.stat().st_size for file in files(data) if file.path.is_file())


@contextmanager
def reading(data: Input) -> Iterator[tuple[Advance, set[str]]]:
    """Yields a progress bar's `advance`, and a set for the fields that are not used, which it names at the end."""
    unused = set[str]()
    with progress_bar("Reading", size_of(data)) as advance:
        yield advance, unused
    if unused:
        notes.warning(f"Warning: these fields of {data} are not used: {listed(sorted(unused))}")


def contents(data: Input, advance: Advance, unused: set[str]) -> Iterator[tuple[str, Text | Conversation]]:
    """Each text file and each record, with its place for messages."""
    for file in files(data):
        if file.suffix not in SUFFIXES:
            yield str(file), _blocks(file, advance)
            continue
        for place, record in records(file, advance):
            with about(place):
                content = content_of(record, unused)
            yield place, [content] if isinstance(content, str) else content


def _blocks(file: Input, advance: Advance) -> Text:
    for block in file.blocks():
        yield block
        advance(len(block.encode()))


def documents(data: Input, advance: Advance = lambda size: None) -> Iterator[Text]:
    """Each text, and the words of each message."""
    for _, content in contents(data, advance, set()):
        yield from ([words] for words in words_of(content)) if isinstance(content, Conversation) else [content]


def words_of(conversation: Conversation) -> Iterator[str]:
    """Each message's reasoning, content and tool calls, as plain text."""
    for message in conversation.messages:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
        yield "\n".join(filter(None, [message.get("reasoning_content"), message["content"], *calls]))
