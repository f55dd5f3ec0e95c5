"""Reading text, folders of it, and chat JSONL."""

import re
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from ternkit._errors import about, notes, require
from ternkit._files.text import read_text
from ternkit._model import Model
from ternkit._networks.specs import from_json
from ternkit._training.examples import Conversations, Examples, Windows

_ROLES = ("system", "developer", "user", "assistant", "tool")
_PIECE = re.compile(r".{1,65536}[^\n]*\n*", re.DOTALL)  # tokenizers need a hundred times a text's size in memory


class _Message(msgspec.Struct):
    role: str
    content: str

    def __post_init__(self) -> None:
        self.role = self.role.strip().lower()
        require(self.role in _ROLES, f"the role {self.role[:40]!r} is none of {', '.join(_ROLES)}")


class _Line(msgspec.Struct):
    messages: list[_Message]


def is_chat(path: Path) -> bool:
    return path.suffix.lower() == ".jsonl" and not path.is_dir()


def _documents(path: Path) -> Iterator[str]:
    files = (
        sorted(f for f in path.rglob("*") if f.suffix.lower() in (".txt", ".md") and f.is_file())
        if path.is_dir()
        else [path]
    )
    require(files, f"{path} holds no .txt or .md file")
    return map(read_text, files)


def _conversations(path: Path) -> Iterator[tuple[str, list[dict[str, str]]]]:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            with about(place := f"{path}, line {number}"):
                messages = from_json(line, _Line).messages
            yield place, [{"role": message.role, "content": message.content} for message in messages]


def plain_pieces(path: Path) -> Iterator[str]:
    """All the text, to learn a vocabulary from."""
    if is_chat(path):
        return (message["content"] for _, messages in _conversations(path) for message in messages)
    return (piece for document in _documents(path) for piece in _PIECE.findall(document))


def read_examples(path: Path, model: Model, context: int) -> Examples:
    if is_chat(path):
        return _read_chat(path, model, context)
    tokenizer, parts = model.tokenizer, []
    for document in filter(str.strip, _documents(path)):
        pieces = [tokenizer.encode(piece, special_tokens=False) for piece in _PIECE.findall(document)]
        parts += [np.array(ids, np.int32) for ids in (tokenizer._opening(), *pieces, model._stop_ids[:1])]
    with about(path):
        require(parts, "it holds no text")
        return Windows(model._runtime.known_ids(np.concatenate(parts)), context)


def _read_chat(path: Path, model: Model, context: int) -> Conversations:
    from ternkit._chat import chat_ids, template_of

    template, parts, cut = template_of(model), [], 0

    def shared(ids: list[int], messages: list[dict[str, str]], reply: bool) -> int:
        """How many of `ids` stand for the first messages."""
        start = chat_ids(model.tokenizer, template.render(messages, reply))
        return next((i for i, (a, b) in enumerate(zip(ids, start, strict=False)) if a != b), min(len(ids), len(start)))

    for place, messages in _conversations(path):
        with about(place):
            turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
            require(turns and turns[0], "it needs an assistant's message, after some other")
            ids = chat_ids(model.tokenizer, template.render(messages[: turns[-1] + 1], reply=False))
            if model._stop_ids and not set(ids[shared(ids, messages[: turns[-1]], True) :]) & set(model._stop_ids):
                ids.append(model._stop_ids[0])  # or the model would never learn to stop
            counted = np.zeros(len(ids), bool)
            for turn in turns:
                start = shared(ids, messages[:turn], True)
                end = len(ids) if turn == turns[-1] else shared(ids, messages[: turn + 1], False)
                counted[start : next((i + 1 for i in range(start, end) if ids[i] in model._stop_ids), end)] = True
            require(
                counted[1 : context + 1].any(),
                f"the assistant says nothing in its first {context} tokens; raise --context",
            )
            cut += len(ids) > context + 1
            parts.append((model._runtime.known_ids(np.array(ids[: context + 1])), counted[: context + 1]))
    require(parts, f"{path} holds no conversation")
    if cut:
        notes.warning(f"{cut} of {len(parts)} conversations are cut to {context} tokens; --context sets that.")
    return Conversations(parts)
