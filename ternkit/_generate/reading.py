"""Splits a chat reply into its reasoning, its answer and its tool calls, as the text comes."""

import json
import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from ternkit._generate import parameters
from ternkit._generate.calls import NAME, Form, Function, Tags, new_call_id
from ternkit._generate.continuation import StopStrings
from ternkit._generate.parameters import Schema

THOUGHT = "<think>"
END_OF_THOUGHT = "</think>"
Thinking = Literal["begun", "maybe", "never"]  # whether the prompt has opened a thought, or else the reply may

_AS_JSON = {"True": "true", "False": "false", "None": "null"}
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


@dataclass(frozen=True)
class CallPart:
    """More of the arguments, in JSON, of a reply's call number `index`. Its first part has its `id` and `name`."""

    index: int
    arguments: str
    id: str = ""
    name: str = ""

    def as_json(self) -> dict[str, Any]:
        """The part in the shape of OpenAI's API."""
        if not self.id:
            return {"function": {"arguments": self.arguments}}
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


def joined_calls(parts: Sequence[CallPart]) -> list[CallPart]:
    """One part for each call."""
    by_call: dict[int, list[CallPart]] = {}
    for part in parts:
        by_call.setdefault(part.index, []).append(part)
    return [
        CallPart(index, "".join(part.arguments for part in own), own[0].id, own[0].name)
        for index, own in by_call.items()
    ]


def _until(marker: str) -> StopStrings:
    """Passes text on up to a marker, without the line breaks that templates put before it."""
    return StopStrings([marker, f"\n{marker}", f"\n\n{marker}"])


class ThoughtReader:
    """Takes a reply's reasoning off its start. The line breaks around the tags belong to neither part."""

    def __init__(self, begun: bool) -> None:
        self._begun = begun
        self._start: str | None = ""  # held while it may still become the opening tag
        self._thought: StopStrings | None = None
        self._after_tag = False  # nothing but line breaks has come since a tag

    @property
    def thinking(self) -> bool:
        return self._thought is not None

    def push(self, text: str, last: bool) -> tuple[str, str]:
        """Takes more text, and returns what is now known to be reasoning, and what answer."""
        if self._start is not None:
            text = self._start + text
            if THOUGHT.startswith(text.lstrip()) and text.lstrip() != THOUGHT and not last:
                self._start = text
                return "", ""
            self._start = None
            opens = text.lstrip().startswith(THOUGHT)
            if opens or self._begun:
                text = text.lstrip().removeprefix(THOUGHT) if opens else text
                self._thought = _until(END_OF_THOUGHT)
                self._after_tag = True
        if not self._thought:
            return "", self._trimmed(text)
        reasoning = self._thought.push(self._trimmed(text))
        if not self._thought.found:
            return reasoning + self._thought.held * last, ""
        rest = self._thought.rest
        self._thought = None
        self._after_tag = True
        return reasoning, self._trimmed(rest)

    def _trimmed(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        return text


_Reading = Generator[None, str, None]  # a coroutine that is sent one character at a time


class CallReader:
    """Splits an answer that follows the reply's grammar into text and calls. A call may follow text if `after_text`."""

    def __init__(self, form: Form, functions: Sequence[Function], after_text: bool) -> None:
        self._form = form
        self._schemas = {function.name: function.parameters or {} for function in functions}
        self._after_text = after_text and form.marked
        self._text = _until(form.opening)
        self._parts: list[CallPart] = []
        self._count = 0
        self.whole = False  # whether there are calls, and the last has all its arguments
        self._reading = self._read_calls()
        next(self._reading)

    def push(self, text: str, last: bool) -> tuple[str, list[CallPart]]:
        content = ""
        for character in text:
            if self._text.found:
                self._reading.send(character)
            elif ready := self._text.push(character):
                content += ready
                if not self._after_text:  # from here on the opening is only text, as in a JSON string
                    content += self._text.held
                    self._text = StopStrings([])
        parts = joined_calls(self._parts)
        self._parts.clear()
        return content + self._text.held * last, parts

    def _read_calls(self) -> _Reading:
        form = self._form
        lead = form.before_name.removeprefix(form.opening)
        while True:
            if tags := form.tags:
                after_name = f"{re.escape(form.after_name)}({re.escape(tags.before_key)}|{re.escape(form.call_end)})"
            else:
                after_name = re.escape(form.after_name)
            head = yield from _matching(f"{re.escape(lead)}({NAME}){after_name}")
            self._parts.append(CallPart(self._count, "", new_call_id(), head[1]))
            self._count += 1
            self.whole = False
            lead = form.between or form.before_name
            if tags:
                yield from self._read_tagged(tags, self._schemas.get(head[1], {}), head[2])
                lead = lead.removeprefix(form.call_end)
            else:
                yield from self._read_object()
            self.whole = True

    def _add(self, arguments: str) -> None:
        self._parts.append(CallPart(self._count - 1, arguments))

    def _read_object(self) -> _Reading:
        """Passes one JSON object on."""
        depth = 0
        in_string = False
        while True:
            character = yield
            self._add(character)
            if in_string and character == "\\":
                self._add((yield))
            elif character == '"':
                in_string = not in_string
            elif not in_string:
                depth += (character in "{[") - (character in "}]")
                if not depth:
                    return

    def _read_tagged(self, tags: Tags, schema: Schema, following: str) -> _Reading:
        """Passes arguments on as one JSON object, each when it is whole. `following` has been read after the name."""
        self._add("{")
        comma = ""
        while following == tags.before_key:
            key = yield from _text_before(tags.after_key)
            text = yield from _text_before(tags.after_value)
            variants = parameters.variants(parameters.properties_of(schema).get(key), schema)
            self._add(f"{comma}{json.dumps(key, ensure_ascii=False)}: {_json_of(text, variants)}")
            comma = ", "
            following = (yield from _matching(f"{re.escape(tags.before_key)}|{re.escape(self._form.call_end)}"))[0]
        self._add("}")


def _matching(pattern: str) -> Generator[None, str, re.Match[str]]:
    """Reads until what it has read matches."""
    text = ""
    while not (match := re.fullmatch(pattern, text)):
        text += yield
    return match


def _text_before(marker: str) -> Generator[None, str, str]:
    text = ""
    while not text.endswith(marker):
        text += yield
    return text.removesuffix(marker)


def _json_of(text: str, variants: Sequence[Schema]) -> str:
    """An argument in JSON. Its text is a string, unless it spells a value of another type that the schema allows."""
    quoted = json.dumps(text, ensure_ascii=False)
    spelled = _AS_JSON.get(text, text)
    try:
        value = msgspec.json.decode(spelled)
    except (msgspec.DecodeError, RecursionError):
        return quoted
    if isinstance(value, str):
        return quoted
    kinds = [_TYPES[type(value)], *["number"] * (type(value) is int), *["integer"] * (type(value) is float)]
    for variant in variants:
        listed = parameters.listed_values(variant)
        if value in listed if listed is not None else variant.get("type", kinds[0]) in kinds:
            return spelled
    return quoted


class ReplyReader:
    """Reads a whole reply. With `inline`, reasoning stays in the text, between its tags."""

    def __init__(self, thinking: Thinking, calls: CallReader | None, inline: bool) -> None:
        self.thought = ThoughtReader(thinking == "begun")
        self.calls = calls
        self._unshown = "" if inline else None  # with `inline`: what has come before the answer and not gone out

    def push(self, text: str, last: bool) -> tuple[str, str, list[CallPart]]:
        """Takes more text, and returns what is now known to be reasoning, answer and calls."""
        reasoning, answer = self.thought.push(text, last)
        before = ""
        if self._unshown is not None:
            self._unshown += text
            if answer or last or self.thought.thinking:
                before = self._unshown.removesuffix(answer)
                self._unshown = ""
            reasoning = ""
        answer, parts = self.calls.push(answer, last) if self.calls else (answer, [])
        return reasoning, before + answer, parts
