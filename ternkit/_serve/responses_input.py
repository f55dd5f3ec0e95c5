"""The body of a request to /v1/responses, and the chat request that says the same."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ternkit._generate.chat import Effort
from ternkit._serve.requests import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Body,
    ChatRequest,
    ConversationRequest,
    Function,
    FunctionName,
    Invocation,
    Items,
    JsonSchema,
    Message,
    NamedTool,
    ResponseFormat,
    TextPart,
    Tool,
    ToolCall,
    check,
)


class Part(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str
    # Clients send a reply back as they hold it.
    annotations: list[Any] = Field([], max_length=0)
    logprobs: list[Any] = Field([], max_length=0)
    parsed: Any = None


Parts = Annotated[Items[Part], BeforeValidator(lambda x: [{"type": "text", "text": x}] if isinstance(x, str) else x)]


class Item(Body):
    """Any item of the input. Its `type` says which fields it needs."""

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Parts | None = None
    # Clients send a reply back as they hold it.
    id: str | None = None
    status: str | None = None
    phase: str | None = None
    summary: Parts = Field([])
    parsed_arguments: Any = None


class FunctionTool(Function):
    type: Literal["function"]


class NamedFunction(FunctionName):
    type: Literal["function"]


class Format(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextOptions(Body):
    format: Format = Format()
    verbosity: Literal["medium"] = "medium"


class Reasoning(Body):
    effort: Effort | None = None
    summary: Literal["auto"] | None = None  # the reasoning itself is given, so no summary is


class ResponsesRequest(ConversationRequest):
    input: Annotated[
        Items[Item], BeforeValidator(lambda x: [{"role": "user", "content": x}] if isinstance(x, str) else x)
    ] = Field(min_length=1, max_length=MAX_MESSAGES)
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    text: TextOptions = TextOptions()
    tools: Items[FunctionTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedFunction = "auto"
    reasoning: Reasoning = Reasoning()
    # Only the values that ask for nothing. Reasoning goes out as text, so none is encrypted.
    background: Literal[False] = False
    include: Items[Literal["reasoning.encrypted_content"]] = Field([])
    top_logprobs: Literal[0] = 0

    @property
    def has_grammar(self) -> bool:
        return bool(self.tools) or self.text.format.type != "text"

    def as_chat(self) -> ChatRequest:
        shared = {name: getattr(self, name) for name in self.model_fields_set & ConversationRequest.model_fields.keys()}
        choice = self.tool_choice
        return ChatRequest.model_construct(
            **shared,
            messages=_messages(self.instructions, self.input),
            max_tokens=self.max_output_tokens,
            response_format=_response_format(self.text.format),
            tools=[
                Tool(type="function", function=Function(**tool.model_dump(exclude={"type"}))) for tool in self.tools
            ],
            tool_choice=choice
            if isinstance(choice, str)
            else NamedTool(type="function", function=FunctionName(name=choice.name)),
            reasoning_effort=self.reasoning.effort,
        )


def _response_format(given: Format) -> ResponseFormat:
    with_schema = given.type == "json_schema"
    check(with_schema == (given.definition is not None), "text.format", "the type json_schema and a schema go together")
    fields = {"schema": given.definition, "description": given.description}
    return ResponseFormat(type=given.type, json_schema=JsonSchema.model_validate(fields) if with_schema else None)


_NEEDED = {
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
}


def _messages(instructions: str | None, items: list[Item]) -> list[Message]:
    """The items as messages. A reply's reasoning, text and calls are items of their own, and make one message."""
    messages = [Message(role="system", content=[TextPart(type="text", text=instructions)])] if instructions else []

    def continued(joins: bool) -> Message:
        """The assistant's message at the end, which is begun unless the item `joins` the one that is there."""
        if not joins:
            messages.append(Message(role="assistant", content=[]))
        return messages[-1]

    for number, item in enumerate(items):
        for name in _NEEDED[item.type]:
            check(
                getattr(item, name) is not None,
                f"input[{number}].{name}",
                "it is missing",
                "missing_required_parameter",
            )
        parts = [TextPart(type="text", text=part.text) for part in item.content or item.output or []]
        last = messages[-1] if messages else Message(role="user")
        replying = last.role == "assistant"
        if item.type == "reasoning":
            continued(False).reasoning_content = "\n".join(part.text for part in item.content or item.summary)
        elif item.type == "function_call":
            function = Invocation(name=item.name or "", arguments=item.arguments or "")
            continued(replying).tool_calls.append(ToolCall(id=item.call_id or "", function=function))
        elif item.type == "function_call_output":
            messages.append(Message(role="tool", content=parts, tool_call_id=item.call_id))
        elif item.role == "assistant":
            continued(replying and not last.content).content = parts
        elif item.role != "user" and len(messages) == 1 and last.role == "system":  # templates take one
            last.content = [*(last.content or []), *parts]
        else:
            messages.append(Message(role="user" if item.role == "user" else "system", content=parts))
    return messages
