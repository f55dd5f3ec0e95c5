"""Compares token ids, rendered chat templates and stop ids."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np

from ternkit._base import TernkitError, require, shared_length
from ternkit._base.isolated import LimitError
from ternkit._plugins.formats import OwnRuntime
from ternkit._text import Tokenizer, open_tokenizer
from ternkit._text.template import ChatTemplate
from ternkit._verify.findings import Finding
from ternkit._weights import Source

# Where pre-tokenizers and normalisers disagree.
_TEXTS = (
    "It's 2026, and I'LL pay $1234567.89 (or 3.14159e-10%) -- they've said \"don't\"!? Ünïcödé cafe\u0301 ﬁn.",
    "你好，世界。日本語のテキスト 한국어 Привет مرحبا नमस्ते 👩‍👩‍👧 🙂🙂 ①²",  # noqa: RUF001
    "  def f(x_1):\r\n\t\treturn {'a': x_1**2}   # ok\n\n\n    camelCase/path/to.txt <b>&amp;</b>  \n",
)
_USER = {"role": "user", "content": " What is 2 + 2?\n"}
_REPLY = {"role": "assistant", "content": "It is 4. "}
_CONVERSATIONS = ([_USER], [{"role": "system", "content": "Be brief."}, _USER], [_USER, _REPLY, _USER])
_SHOWN = 24  # characters
_T = TypeVar("_T")


class Reading(OwnRuntime):
    """A model's tokenizer and chat template, as ternkit runs them."""

    def __init__(self, source: Source) -> None:
        self.text = source.text
        self._vocabulary = source.spec.network().as_language_model().vocabulary

    @cached_property
    def tokenizer(self) -> Tokenizer:
        require(self.text.tokenizer, "it has no tokenizer")
        return open_tokenizer(self.text.tokenizer)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text)

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        if not self.text.chat_template:
            raise TernkitError("it has no chat template")
        return ChatTemplate(self.text.chat_template, self.text.special_tokens).render(messages)

    def texts(self, tokens: int | None) -> list[str]:
        """The fixed texts, and one of this many of the vocabulary's tokens; None takes all."""
        if not self.text.tokenizer:
            return list(_TEXTS)
        words = self.tokenizer.decode(np.random.default_rng(0).permutation(self._vocabulary)[:tokens], False)
        printable = "".join(character for character in words if character.isprintable() or character == "\n")
        return [*_TEXTS, printable, " ".join(["a", *self.text.special_tokens.values(), "b"])]


def _or_error(ask: Callable[[_T], object], question: _T) -> object:
    try:
        return ask(question)
    except LimitError:  # before another runtime is asked, which would render it without limits
        raise
    except TernkitError as error:
        return error


def compare_ids(ours: Reading, theirs: OwnRuntime, name: str, texts: Sequence[str], closes: bool = False) -> Finding:
    """Compares the ids of `texts`. With `closes`, ours may end each with its own token, as an embedding model needs."""
    count = 0
    closing = None
    for text in texts:
        expected = _or_error(theirs.encode, text)
        actual = _or_error(ours.encode, text)
        if not isinstance(expected, list):
            return Finding("token ids", "not checked", f"{name}: {expected}")
        if not isinstance(actual, list):
            return Finding("token ids", "differs", f"{actual}, unlike {name}")
        if actual != expected and closes and actual[:-1] in (expected, expected[:-1]):
            closing = actual[-1]
        elif actual != expected:
            at = shared_length(actual, expected)
            place = ours.tokenizer.decode(actual[at : at + _SHOWN])[:_SHOWN]
            detail = f"from {place!r} on they are {actual[at : at + 4]}, but {expected[at : at + 4]} in {name}"
            return Finding("token ids", "differs", detail)
        count += len(actual)
    if closing is not None:
        return Finding("token ids", "close", f"{count} tokens, but only ternkit ends each text with {closing}")
    return Finding("token ids", "same", f"{count} tokens")


def compare_templates(ours: Reading, theirs: OwnRuntime, name: str) -> Finding:
    """Compares rendered chats. A template may refuse some, such as one with a system message."""
    answers = [(_or_error(ours.render, turns), _or_error(theirs.render, turns)) for turns in _CONVERSATIONS]
    rendered = [(actual, expected) for actual, expected in answers if isinstance(expected, str)]
    if not rendered:
        return Finding("chat template", "not checked", f"{name}: {answers[0][1]}")
    for actual, expected in rendered:
        if not isinstance(actual, str):
            return Finding("chat template", "differs", f"{actual}, unlike {name}")
        if actual != expected:
            at = shared_length(list(actual), list(expected))
            a, b = (text[max(0, at - _SHOWN // 2) : at + _SHOWN] for text in (actual, expected))
            return Finding("chat template", "differs", f"at character {at} it gives {a!r}, but {b!r} in {name}")
    return Finding("chat template", "same", f"{len(rendered)} conversations")


def compare_stops(model: Source, source: Source) -> Finding:
    ours = set(model.text.stop_ids)
    theirs = set(source.text.stop_ids)
    if ours == theirs:
        return Finding("stop ids", "same", ", ".join(map(str, sorted(ours))))
    detail = f"they are {sorted(ours)}, but {sorted(theirs)} in the source"
    return Finding("stop ids", "close" if ours > theirs else "differs", detail)
