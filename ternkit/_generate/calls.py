"""Tool calls: the functions on offer, and the form in which a chat template writes a call.

A form is learnt by rendering a few calls with the template. A template whose form cannot be learnt gets the tools and
the calls as plain text, in the form of Hermes and Qwen.
"""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from ternkit._base import TernkitError, require, shared_length, validated
from ternkit._generate.sampling import check_flag

if TYPE_CHECKING:
    from ternkit._text.template import ChatTemplate, Message

NAME = "[A-Za-z0-9_-]{1,64}"  # of a function
Tool = Mapping[str, Any]  # as in OpenAI's API: {"type": "function", "function": {"name": ...}}
ToolChoice = Literal["auto", "none", "required"] | Mapping[str, Any]

_MARKER = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")
_INSTRUCTION = (
    "You can call these functions:\n<tools>\n{}\n</tools>\n\nTo call one, write:\n"
    '<tool_call>\n{{"name": <its name>, "arguments": <a JSON object>}}\n</tool_call>'
)


@dataclass(frozen=True)
class Function:
    name: str
    parameters: dict[str, Any] | None = None  # a JSON schema
    strict: bool | None = None


@dataclass(frozen=True)
class _Tool:
    type: Literal["function"]
    function: Function


def functions_of(tools: Sequence[Tool]) -> list[Function]:
    functions = [tool.function for tool in validated(tools, list[_Tool])]
    for function in functions:
        require(re.fullmatch(NAME, function.name), f"a function's name must match {NAME}")
    require(len({function.name for function in functions}) == len(functions), "two functions have the same name")
    return functions


@dataclass(frozen=True)
class Offer:
    """The tools that a reply is shown, and the `functions` of those that it may call."""

    tools: Sequence[Tool] = ()
    functions: Sequence[Function] = ()
    required: bool = False
    several: bool = True

    @classmethod
    def of(cls, tools: Sequence[Tool] | None, choice: ToolChoice, several: bool) -> "Offer":
        check_flag("parallel_tool_calls", several)
        tools = () if tools is None else tools
        functions = functions_of(tools)
        if isinstance(choice, Mapping):
            name = validated(choice, _Tool).function.name
            functions = [function for function in functions if function.name == name]
        else:
            known = isinstance(choice, str) and choice in ("auto", "none", "required")
            require(known, "the choice of a tool must be 'auto', 'none', 'required' or one tool")
        require(functions or choice in ("auto", "none"), "the function that is asked for is not among the tools")
        if choice == "none":
            return cls()
        shown = [{**tool, "function": _without_strict(tool["function"])} for tool in tools]
        return cls(shown, functions, choice != "auto", several and isinstance(choice, str))


def _without_strict(function: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in function.items() if name != "strict"}


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


@dataclass(frozen=True)
class Tags:
    """What stands around each argument, in a form that writes them one by one, as Qwen3.5's XML does."""

    before_key: str
    after_key: str
    after_value: str


@dataclass(frozen=True)
class Form:
    """Calls are `before_name NAME after_name ARGUMENTS`, then `between NAME ...` for each further one, and `closing`.

    The arguments are one JSON object, unless there are `tags`.
    """

    before_name: str
    after_name: str
    closing: str
    between: str | None = None  # None if a reply has one call at most
    tags: Tags | None = None

    @property
    def marked(self) -> bool:
        """Whether calls begin with a marker, such as <tool_call>. If not, they cannot follow other text."""
        return bool(_MARKER.match(self.before_name))

    @property
    def opening(self) -> str:
        """The start of `before_name` that tells a call from text."""
        marker = _MARKER.match(self.before_name)
        return marker[0] if marker else self.before_name

    @property
    def call_end(self) -> str:
        """What follows the arguments of every call, last or not."""
        return _shared_start(self.closing, self.between or self.closing)

    @property
    def literals(self) -> list[str]:
        around = vars(self.tags).values() if self.tags else []
        return [self.before_name, self.after_name, self.closing, self.between or "", *around]


HERMES = Form(
    '<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", '}\n</tool_call>\n<tool_call>\n{"name": "'
)


def _shared_start(first: str, second: str) -> str:
    return first[: shared_length(list(first), list(second))]


def _hermes_call(function: "Message") -> str:
    arguments = json.dumps(function["arguments"], ensure_ascii=False)
    return HERMES.before_name + json.dumps(function["name"])[1:-1] + HERMES.after_name + arguments + HERMES.closing


def with_instruction(messages: Sequence["Message"], text: str) -> list["Message"]:
    """`messages` with `text` added to the system message, which is made if need be."""
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [{**messages[0], "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]


def uses_tools(messages: Sequence["Message"], tools: Sequence[Tool]) -> bool:
    return bool(tools) or any(message["role"] == "tool" or "tool_calls" in message for message in messages)


def as_plain_text(messages: Sequence["Message"], tools: Sequence[Tool]) -> list["Message"]:
    """The conversation in the three roles that every template knows."""
    result: list[Message] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            earlier = [result.pop()["content"]] if before.get("role") == "tool" else []  # roles must alternate
            response = f"<tool_response>\n{message['content']}\n</tool_response>"
            result.append({"role": "user", "content": "\n".join([*earlier, response])})
        elif "tool_calls" in message:
            parts = [message["content"], *(_hermes_call(call["function"]) for call in message["tool_calls"])]
            others = {name: value for name, value in message.items() if name != "tool_calls"}
            result.append(others | {"content": "\n".join(filter(None, parts))})
        else:
            result.append(message)
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    return with_instruction(result, _INSTRUCTION.format(listing)) if tools else result


# The sample that is rendered. Every word of it that may show in a call has the mark, so that none is taken for form.
_MARK = "qzx"
_SAID = "qzx_said"
_CALL = {"name": "qzx_called", "arguments": {"qzx_word": "qzx_value", "qzx_number": 7391}}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}, "required": ["a"]}
_OFFERED = {"type": "function", "function": {"name": "qzx_offered", "description": "B.", "parameters": _PARAMETERS}}
_AS_JSON = re.compile(f"(.+?)qzx_called(.+){re.escape(json.dumps(_CALL['arguments']))}(.*)", re.DOTALL)
_AS_TAGS = re.compile(r"(.+?)qzx_called(.+)qzx_word(.+)qzx_value(.+)qzx_number\3(?:7391)(.+)", re.DOTALL)


def form_of(template: "ChatTemplate") -> Form | None:
    """The form of a template's calls. It is None if the template shows no tools, or its form is not understood."""
    one = _turn(template, "", 1)
    if "qzx_offered" not in one:
        return None
    if _hermes_call(_CALL) in one:
        return HERMES
    before, said, after = _turn(template, _SAID, 0).partition(_SAID)
    if not (said and one.startswith(before) and one.endswith(after)):
        return None
    one = one[len(before) :].removesuffix(after).lstrip()
    form = _form_of_call(one)
    if not form:
        return None
    two = _turn(template, "", 2).removeprefix(before).removesuffix(after).lstrip()
    start = one.removesuffix(form.closing)
    end = one.removeprefix(form.before_name)
    if two.startswith(start) and two.endswith(end):
        form = replace(form, between=two[len(start) : -len(end)] or None)
    return None if _MARK in "".join(form.literals) else form


def _turn(template: "ChatTemplate", content: str, calls: int) -> str:
    """The text of a question and a reply with so many calls. It is empty if the template refuses them."""
    reply: dict[str, Any] = {"role": "assistant", "content": content}
    if calls:
        reply["tool_calls"] = [{"id": f"call_{_MARK * 8}", "type": "function", "function": _CALL}] * calls
    try:
        return template.render([{"role": "user", "content": "Hi"}, reply], False, [_OFFERED])
    except TernkitError:
        return ""


def _form_of_call(text: str) -> Form | None:
    if parts := _AS_JSON.fullmatch(text):
        return Form(parts[1], parts[2], parts[3])
    if not (parts := _AS_TAGS.fullmatch(text)):
        return None
    before_name, name_to_key, after_key, value_to_key, ending = parts.groups()
    shared = _shared_start(value_to_key, ending)
    after_value = shared[: shared.rfind(">") + 1]
    before_key = value_to_key.removeprefix(after_value)
    if not (after_value and before_key and ending != after_value and name_to_key.endswith(before_key)):
        return None
    tags = Tags(before_key, after_key, after_value)
    return Form(before_name, name_to_key.removesuffix(before_key), ending.removeprefix(after_value), tags=tags)
