"""The bodies of requests, as OpenAI's API defines them. A parameter that is not listed here is refused by name."""

import codecs
from itertools import islice
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ternkit._base import TernkitError
from ternkit._generate.calls import NAME
from ternkit._generate.chat import Effort

MAX_REPLIES = 128  # prompts times n
MAX_TEXTS = 2048  # to embed
MAX_MESSAGES = 10_000
MAX_TOOLS = 128
MAX_STOPS = 16
MAX_STOP_CHARACTERS = 256
MAX_ALTERNATIVES = 20  # beside each token's log-probability


class ApiError(TernkitError):
    """A refusal with the fields of OpenAI's error object."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = status


def check(condition: object, param: str, message: str, code: str | None = None) -> None:
    if not condition:
        raise ApiError(f"{param}: {message}", param, code)


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        """Drops nulls, which mean absent, and surplus fields: the first unknown one is enough to refuse."""
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None}
        return dict(islice(given.items(), len(cls.model_fields) + 1))


def _listed(value: Any) -> Any:
    """Wraps one string, or one list of ids, which may stand for a list of them."""
    single = isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], int))
    return [value] if single else value


_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]  # a report of a million faults would fill the memory
Texts = Annotated[Items[str | Items[int]], BeforeValidator(_listed), Field(min_length=1, max_length=MAX_TEXTS)]
Stops = Annotated[Items[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]], BeforeValidator(_listed)]
TokenId = Annotated[str, Field(pattern="^[0-9]{1,9}$")]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
_STRING_AS_PART = BeforeValidator(lambda x: [{"type": "text", "text": x}] if isinstance(x, str) else x)


class Request(Body):
    model: str | None = None
    user: str | None = Field(None, max_length=256)  # for the log

    @property
    def has_grammar(self) -> bool:
        return False


class EmbeddingRequest(Request):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class SamplingRequest(Request):
    """What every route that writes text takes."""

    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    seed: int | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    # `generate` has these, and OpenAI has not. Other servers write -1 for no top-k.
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    repeat_penalty: float | None = Field(None, ge=0.01, le=100)  # llama.cpp's name for it
    # These cannot change a reply.
    metadata: dict[str, Any] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: Literal["in_memory", "24h"] | None = None
    cache_prompt: Literal[True] = True


class GenerationRequest(SamplingRequest):
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, fail_fast=True)
    stop: Stops = Field([], max_length=MAX_STOPS)
    n: int = Field(1, ge=1, le=MAX_REPLIES)


class CompletionRequest(GenerationRequest):
    prompt: Texts
    max_tokens: int = Field(16, ge=0)
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: Literal[1] = 1


class TextPart(Body):
    type: Literal["text"]
    text: str


class Invocation(Body):
    name: str
    arguments: str  # JSON
    parsed_arguments: Any = None  # the official client's copy of `arguments`


class ToolCall(Body):
    id: str
    type: Literal["function"] = "function"
    function: Invocation
    index: int | None = None  # left over from streaming


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[TextPart] | None, _STRING_AS_PART] = None
    name: str | None = None
    tool_calls: Items[ToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for it
    # Clients send a reply back as they hold it.
    annotations: list[Any] = Field(default=[], max_length=0)
    parsed: Any = None


class Function(Body):
    name: str = Field(pattern=f"^{NAME}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"]
    function: Function


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


class JsonSchema(Body):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = False  # a schema is followed exactly either way


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class ConversationRequest(SamplingRequest):
    """What the routes that use the chat template share."""

    parallel_tool_calls: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_format: Literal["auto", "deepseek", "none"] | None = None  # llama.cpp's: none leaves reasoning inline
    # Only the values that ask for nothing.
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] | None = None


class ChatRequest(ConversationRequest, GenerationRequest):
    messages: Items[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    response_format: ResponseFormat = ResponseFormat()
    tools: Items[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    reasoning_effort: Effort | None = None
    # Only the values that ask for nothing.
    modalities: Items[Literal["text"]] = ["text"]
    verbosity: Literal["medium"] = "medium"

    @property
    def has_grammar(self) -> bool:
        return bool(self.tools) or self.response_format.type != "text"


AnyRequest = TypeVar("AnyRequest", bound=Request)
_AnyBody = TypeVar("_AnyBody", bound=Body)


def _is_union_member(part: int | str) -> bool:
    """Whether a part of a fault's path is not a field, but a type that Pydantic has tried."""
    return isinstance(part, str) and ("[" in part or part in ("str", "NamedTool", "NamedFunction"))


def parse(kind: type[_AnyBody], body: bytes) -> _AnyBody:
    try:
        return kind.model_validate_json(body.removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        faults = error.errors(include_input=False)
    # The deepest fault. A field may seem to be missing only because `_without_nulls` has stopped before it.
    fault = max(faults, key=lambda fault: (len(fault["loc"]), fault["type"] != "missing"))
    unknown = fault["type"] == "extra_forbidden"
    path = [part for part in fault["loc"][:-1] if not _is_union_member(part)]
    path += [part for part in fault["loc"][-1:] if unknown or not _is_union_member(part)]
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")[:200]
    if unknown:
        raise ApiError(f"{param}: this parameter is not supported", param, "unsupported_parameter")
    code = "missing_required_parameter" if fault["type"] == "missing" else "invalid_value"
    raise ApiError(f"{param or 'the body'}: {fault['msg']}", param or None, code)
