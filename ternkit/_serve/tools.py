"""Tool calls: how they are offered to a model, held to their schemas, and read back.

A call is written as Hermes and Qwen write it. Other templates get the tools and the calls as plain text.
"""

import json
import re
import secrets
from collections.abc import Sequence
from typing import Any

from ternkit._base import TernkitError
from ternkit._generate.continuation import StopStrings
from ternkit._generate.grammar import json_rule
from ternkit._serve.requests import Function
from ternkit._text.template import ChatTemplate, Message

_OPEN = "<tool_call>"
_CLOSE = "}\n</tool_call>"
_HEAD = re.compile(r'\n\{"name": "([^"]+)", "arguments": ')
_OFFER = (
    "You can call these functions:\n<tools>\n{}\n</tools>\n\nTo call one, write:\n"
    '<tool_call>\n{{"name": <its name>, "arguments": <a JSON object>}}\n</tool_call>'
)


def _call_head(name: str) -> str:
    return f'\n{{"name": {json.dumps(name)}, "arguments": '


def _call_text(function: Message) -> str:
    return _OPEN + _call_head(function["name"]) + json.dumps(function["arguments"], ensure_ascii=False) + _CLOSE


def is_native(template: ChatTemplate) -> bool:
    """Whether a template shows tools, and writes a call as we do."""
    call = {"name": "called", "arguments": {"a": 1}}
    offered = {"name": "offered", "parameters": {}}
    messages: list[Message] = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "type": "function", "function": call}]},
    ]
    try:
        text = template.render(messages, False, [{"type": "function", "function": offered}])
    except TernkitError:
        return False
    return "offered" in text and _call_text(call) in text


def with_instruction(messages: Sequence[Message], text: str) -> list[Message]:
    """`messages` with `text` added to the system message, which is made if need be."""
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [{**messages[0], "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]


def as_plain_text(messages: Sequence[Message], tools: Sequence[object]) -> list[Message]:
    """The conversation in the three roles that every template knows."""
    result: list[Message] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            earlier = [result.pop()["content"]] if before.get("role") == "tool" else []  # roles must alternate
            response = f"<tool_response>\n{message['content']}\n</tool_response>"
            result.append({"role": "user", "content": "\n".join([*earlier, response])})
        elif "tool_calls" in message:
            parts = [message["content"], *(_call_text(call["function"]) for call in message["tool_calls"])]
            result.append({"role": "assistant", "content": "\n".join(filter(None, parts))})
        else:
            result.append(message)
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    return with_instruction(result, _OFFER.format(listing)) if tools else result


def _arguments_rule(function: Function) -> str:
    schema = {"type": "object", **(function.parameters or {"properties": {}})}
    if "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
        schema = {"additionalProperties": False, **schema}  # a function takes no argument that it does not name
    return json_rule(schema, function.strict)


def lark(functions: Sequence[Function], required: bool, several: bool, content: str | None) -> str:
    """A Lark grammar for calls or, unless `required`, for the rule `content`; without one, any text and maybe calls."""
    opening = json.dumps(_OPEN)
    options = [f"{json.dumps(_call_head(function.name))} {_arguments_rule(function)}" for function in functions]
    rules = [
        "calls: call" + (f' ("\\n" {opening} call)*' if several else ""),
        f"call: ({' | '.join(options)}) {json.dumps(_CLOSE)}",
    ]
    if required or content:
        return "\n".join([f"start: {opening} calls" + ("" if required else f" | {content}"), *rules])
    return "\n".join(["start: TEXT | preface calls", r"TEXT: /(.|\n)*/", f"preface[lazy]: TEXT {opening}", *rules])


class CallReader:
    """Splits text that follows `lark` into content and OpenAI's deltas of calls, as it comes."""

    def __init__(self, after_text: bool) -> None:
        self._after_text = after_text  # whether a call can follow content
        self._until: StopStrings | None = StopStrings([_OPEN])  # None while a call's name is being read
        self._head = ""
        self._inside = False  # whether a call is open
        self.calls = 0

    @property
    def whole(self) -> bool:
        """Whether there are calls, and the last has been closed."""
        return self.calls > 0 and not self._inside

    def push(self, text: str, last: bool) -> tuple[str, list[dict[str, Any]]]:
        content = ""
        deltas = dict[int, dict[str, Any]]()
        for character in text:
            if self._until is None:
                self._head += character
                if head := _HEAD.fullmatch(self._head):
                    function = {"name": head[1], "arguments": ""}
                    identifier = f"call_{secrets.token_hex(12)}"
                    deltas[self.calls] = {"id": identifier, "type": "function", "function": function}
                    self._until = StopStrings([_CLOSE])
                    self._head = ""
                    self.calls += 1
                continue
            ready = self._until.push(character)
            if self._inside and ready:
                deltas.setdefault(self.calls - 1, {"function": {"arguments": ""}})["function"]["arguments"] += ready
            elif ready and not self.calls:
                content += ready
                if not self._after_text:
                    self._until = StopStrings([])  # in a JSON string, the tag is only text
            if self._until.found:
                self._until = StopStrings([_OPEN]) if self._inside else None
                self._inside = not self._inside
        if last and self._until and not self.calls:
            content += self._until.held
        return content, [{"index": index, **delta} for index, delta in deltas.items()]
