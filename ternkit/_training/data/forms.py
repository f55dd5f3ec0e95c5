"""The forms of published records, each read as a text or as a conversation."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from ternkit._base import TernkitError, about, from_json, require, validated
from ternkit._generate.chat import template_variables
from ternkit._generate.messages import checked_messages
from ternkit._training.data.records import Fields, fields_of

Form = Literal["messages", "conversations", "instruction", "prompt", "query", "text"]
# Each form by its first field. A record that has several, as Alpaca's own do, is of the earliest.
_FORMS: tuple[Form, ...] = ("messages", "conversations", "instruction", "prompt", "query", "text")
_ANSWERS = ("completion", "output", "response")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_SPEAKERS = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}  # ShareGPT's
_FOR_TEMPLATES = ("content", "name", "tool_call_id")  # a message's fields that go to the template as they are
_T = TypeVar("_T")


@dataclass(frozen=True)
class Conversation:
    messages: list[Fields]  # as templates take them
    learnt: list[bool]  # for each of the assistant's messages
    tools: list[Fields] = field(default_factory=list)
    variables: Fields = field(default_factory=dict)  # for the template
    is_completion: bool = False  # a prompt and its completion, which a model without a template can learn too


def form_of(record: Fields) -> Form:
    is_answered = any(name in record for name in _ANSWERS)
    for form in _FORMS:
        beside_text = form == "query" and "text" in record and "positive" not in record
        unanswered = form in ("instruction", "prompt") and not is_answered
        if form in record and not (beside_text or unanswered):
            return form
    found = ", ".join(record)[:200] or "no field"
    known = "text, messages, conversations, prompt and completion, or instruction and output"
    raise TernkitError(f"a record needs {known}, but this one has {found!r}")


def content_of(record: Fields, unused: set[str]) -> str | Conversation:
    """A record's text or conversation. The names of the fields that play no part in it are added to `unused`."""
    form = form_of(record)
    require(
        form != "query", "pairs of a query and its answer train an embedding model, and cannot be mixed with others"
    )
    rest = dict(record)
    content = _take(rest, "text", str) if form == "text" else _conversation(form, rest, unused)
    unused.update(rest)
    return content or ""


def _take(fields: Fields, name: str, kind: type[_T]) -> _T | None:
    """Removes a field, and returns its checked value. Tables hold lists and objects as strings of JSON."""
    value = fields.pop(name, None)
    if value is None or (kind is not str and value == ""):
        return None
    with about(name):
        return validated(value if kind is str else _unpacked(value), kind)


def _unpacked(value: Any) -> Any:
    return from_json(value, Any) if isinstance(value, str) else value


def _objects(fields: Fields, name: str) -> list[Fields]:
    """Removes a field that is a list of objects, and returns those."""
    if name not in fields:
        return []
    items = _take(fields, name, list) or []
    with about(name):
        return validated([_unpacked(item) for item in items], list[Fields])


def _conversation(form: Form, rest: Fields, unused: set[str]) -> Conversation:
    """Takes a conversation out of a record's fields."""
    is_completion = form == "prompt" and isinstance(rest["prompt"], str)
    turns = _objects(rest, form) if form in ("messages", "conversations") else _exchange(form, rest)
    if system := _take(rest, "system", str) or _take(rest, "system_prompt", str):
        turns.insert(0, {"role": "system", "content": system})
    messages = []
    learnt = []
    for turn in turns:
        fields = fields_of(turn)
        message = _message(fields, is_sharegpt=form == "conversations")
        messages.append(message)
        weight = fields.pop("weight", None)
        require(weight in (None, 0, 1), f"a message's weight must be 0 or 1, not {weight!r:.40}")
        if message["role"] == "assistant":
            learnt.append(weight != 0)
        elif weight:
            unused.add(f"{form}[].weight of a {message['role']}")
        unused.update(f"{form}[].{name}" for name in fields)
    tools = [_tool(tool) for tool in _objects(rest, "tools") or _objects(rest, "functions")]
    variables = template_variables(_take(rest, "chat_template_kwargs", dict), None)
    is_completion = is_completion and len(messages) == 2 and not tools
    return Conversation(checked_messages(messages), learnt, tools, variables, is_completion)


def _exchange(form: Form, rest: Fields) -> list[Fields]:
    """The messages of a prompt or an instruction, and of its answer. Either may be a list of messages already."""
    answer = next(name for name in _ANSWERS if name in rest)
    if isinstance(rest[form], list):
        turns = [turn | {"weight": 0} for turn in _objects(rest, form)]
    else:
        turns = []
        for question, reply in _take(rest, "history", list[tuple[str, str]]) or []:
            turns += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        parts = [_take(rest, name, str) for name in (form, "input", "context")]
        turns.append({"role": "user", "content": "\n\n".join(filter(None, parts))})
    if isinstance(rest[answer], list):
        return turns + _objects(rest, answer)
    return [*turns, {"role": "assistant", "content": _take(rest, answer, str)}]


def _message(fields: Fields, is_sharegpt: bool) -> Fields:
    """Takes a message out of a turn's fields, and leaves its weight and all that is unknown."""
    if "from" in fields and "role" not in fields:
        is_sharegpt = True
        fields["role"] = fields.pop("from")
    if "value" in fields and "content" not in fields:
        fields["content"] = fields.pop("value")
    role = fields.pop("role", None)
    require(isinstance(role, str), "a message has no role")
    role = role.strip().lower()
    if is_sharegpt and role == "function_call":
        role = "assistant"
        with about("function_call"):
            calls = _unpacked(fields.pop("content", None))
        fields["tool_calls"] = calls if isinstance(calls, list) else [calls]
    if is_sharegpt:
        role = _SPEAKERS.get(role, role)
    role = "tool" if role == "function" else role  # OpenAI's older name, as `function_call` is
    require(role in _ROLES, f"the role {role[:40]!r} is none of {', '.join(_ROLES)}")

    message = {name: fields.pop(name) for name in _FOR_TEMPLATES if name in fields} | {"role": role}
    if not fields:
        return message
    if call := _take(fields, "function_call", dict):
        fields.setdefault("tool_calls", [call])
    if calls := _objects(fields, "tool_calls"):
        message["tool_calls"] = [call if "function" in call else call | {"function": call} for call in calls]
    for name in ("reasoning_content", "reasoning", "thinking"):  # templates differ in the name that they read
        if reasoning := _take(fields, name, str):
            message |= {"reasoning_content": reasoning, name: reasoning}
    return message


def _tool(tool: Fields) -> Fields:
    """A tool as a chat shows it to the template. Data sets often give its function alone."""
    function = tool.get("function", tool)
    require(isinstance(function, dict) and isinstance(function.get("name"), str), "a tool must have a name")
    outer = tool if "function" in tool else {"type": "function"}
    return outer | {"function": {name: value for name, value in function.items() if name != "strict"}}
