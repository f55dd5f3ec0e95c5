"""Conversations as users give them, and as chat templates take them."""

from collections.abc import Mapping, Sequence
from typing import Any

from ternkit._base import TernkitError, about, from_json, require
from ternkit._generate.continuation import is_unicode
from ternkit._generate.language import MAX_PROMPT

Message = Mapping[str, Any]
MAX_NESTING = 200  # of a call's arguments; they travel to the template as JSON


def for_template(message: Message) -> dict[str, Any]:
    """A message as transformers passes it: the content is a string, and a call's arguments are an object."""
    result = {name: value for name, value in message.items() if value is not None and name != "tool_calls"}
    result["role"] = message["role"].replace("developer", "system")
    result["content"] = _text_of(message.get("content"))
    if calls := message.get("tool_calls"):
        require(message["role"] == "assistant", "only the assistant calls")
        require(isinstance(calls, list | tuple), "tool_calls must be a list")
        result["tool_calls"] = [_call(call) for call in calls]
    return result


def checked_messages(messages: str | Sequence[Message]) -> list[dict[str, Any]]:
    """A conversation for the template. One string is a user's message."""
    if isinstance(messages, str):
        return checked_messages([{"role": "user", "content": messages}])
    is_list = isinstance(messages, Sequence) and all(isinstance(message, Mapping) for message in messages)
    if not is_list:
        raise TypeError("messages must be a string, or a list of dicts with a role and content")
    require(messages, "there are no messages")
    result = []
    for number, message in enumerate(messages, 1):
        with about(f"message {number}"):
            require(isinstance(message.get("role"), str), "it has no role")
            require(message.get("content") is not None or message.get("tool_calls"), "it has no content")
            result.append(for_template(message))
    return result


def check_text(text: str, subject: str) -> None:
    require(len(text) <= MAX_PROMPT, f"{subject} has more than {MAX_PROMPT:,} characters; shorten it")
    require(is_unicode(text), f"{subject} is not UTF-8")


def _text_of(content: object) -> str:
    if isinstance(content, list | tuple):
        texts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
        require(all(isinstance(text, str) for text in texts), "every part of the content must be text")
        content = "\n".join(map(str, texts))
    if not isinstance(content, str | None):
        raise TernkitError(f"the content must be text, not {type(content).__name__}")
    check_text(content or "", "the content")
    return content or ""


def _call(call: object) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not (isinstance(call, Mapping) and isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise TernkitError("a tool call must have a function with a name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with about("the arguments are not JSON"):
            arguments = from_json(arguments, Any)
            require(_depth(arguments) <= MAX_NESTING, f"they nest more than {MAX_NESTING} deep")
    known = {"id": call["id"]} if "id" in call else {}
    return known | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _depth(value: object) -> int:
    depth = 0
    level = [value]
    while level := [part for part in level if isinstance(part, dict | list)]:
        depth += 1
        level = [inner for part in level for inner in (part.values() if isinstance(part, dict) else part)]
    return depth
