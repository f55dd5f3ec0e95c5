"""Long texts, folders of them and JSONL, read and tokenised a part at a time."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import msgspec

from ternkit._base import TernkitError, about, from_json, require, validated
from ternkit._text import Tokenizer
from ternkit._text.input import BLOCK, MAX_LINE, Input

TEXT_SUFFIXES = (".txt", ".md")  # what counts in a folder
WORD_END = r"(?<=[^\W_])(?=\W)"
_ROLES = ("system", "developer", "user", "assistant", "tool")
_REACH = 1024  # characters; no token depends on text that is further beyond the ends of its word
_CUTS_TRIED = 16  # in a block
_T = TypeVar("_T")


class _Message(msgspec.Struct):
    role: str
    content: str

    def __post_init__(self) -> None:
        self.role = self.role.strip().lower()
        require(self.role in _ROLES, f"the role {self.role[:40]!r} is none of {', '.join(_ROLES)}")


class _Conversation(msgspec.Struct):
    messages: list[_Message]


def is_jsonl(data: Input) -> bool:
    return data.suffix in (".jsonl", ".ndjson")


def records(data: Input, kind: type[_T]) -> Iterator[tuple[str, _T]]:
    """Each line of a JSONL that is not blank, as its place (for messages) and its checked value."""
    for number, line in enumerate(data.lines(), 1):
        if text := line.removeprefix("\ufeff").strip():  # files that were joined have a BOM each
            place = f"{data}, line {number}"
            with about(place):
                value = validated(_with_lower_keys(from_json(text, dict[str, Any]), depth=3), kind)
            yield place, value


def _with_lower_keys(value: Any, depth: int) -> Any:
    if isinstance(value, list) and depth:
        return [_with_lower_keys(item, depth - 1) for item in value]
    if isinstance(value, dict) and depth:  # of `Role` and `role`, the second counts
        return {key.strip().lower(): _with_lower_keys(value[key], depth - 1) for key in sorted(value)}
    return value


def conversations(data: Input) -> Iterator[tuple[str, list[dict[str, str]]]]:
    for place, line in records(data, _Conversation):
        yield place, msgspec.to_builtins(line.messages)


def documents(data: Input) -> Iterator[Iterable[str]]:
    """Each file of a folder, or each message of a JSONL, in blocks."""
    if is_jsonl(data):
        return ([message["content"]] for _, messages in conversations(data) for message in messages)
    return (file.blocks() for file in files(data))


def files(data: Input) -> list[Input]:
    """`data` itself, or a folder's text files. Links are followed, and what is hidden is left out."""
    if not data.is_folder:
        return [data]
    paths = []
    seen = set[Path]()
    for parent, folders, names in os.walk(data.path, onerror=_unreadable, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths += [Path(parent, name) for name in names if not name.startswith(".")]
    found = [Input(path) for path in sorted(paths) if path.suffix.lower() in TEXT_SUFFIXES]
    require(found, f"{data} holds no .txt or .md file")
    for file in found:
        require(file.path.is_file(), f"{file} is a broken link, or no plain file")
    return found


def _unreadable(error: OSError) -> NoReturn:
    raise TernkitError(f"{error.filename}: {error.strerror}")


def encoded(tokenizer: Tokenizer, blocks: Iterable[str], subject: object) -> Iterator[list[int]]:
    """Yields the whole text's ids, without special tokens, in parts. At once, it would take 100 bytes a character.

    Each part is tokenised behind the end of the last, whose ids are then dropped, so it never looks like a beginning.
    """
    text = ""
    given = 0  # the ids at the start of `text` that were yielded already
    for block in blocks:
        if cut := _clean_cut(tokenizer, text):
            yield tokenizer.encode(text[:cut], False)[given:]
            text = text[cut - _REACH :]
            given = len(tokenizer.encode(text[:_REACH], False))
        text += block
        require_word_end(len(text), subject)
    yield tokenizer.encode(text, False)[given:]


def require_word_end(characters: int, subject: object) -> None:
    require(characters <= MAX_LINE, f"{subject}: over {MAX_LINE:,} characters pass without the end of a word")


def _clean_cut(tokenizer: Tokenizer, text: str) -> int | None:
    """The end of a word in the last half block, where what follows changes none of the tokens before."""
    ends = re.compile(WORD_END).finditer(text, max(len(text) - BLOCK // 2, 2 * _REACH), len(text) - _REACH)
    for cut in (end.start() for end in islice(ends, _CUTS_TRIED)):
        before, across = (tokenizer.encode(text[cut - _REACH : stop], False) for stop in (cut, cut + _REACH))
        if across[: len(before)] == before:
            return cut
    return None
