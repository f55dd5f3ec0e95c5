"""/v1/chat/completions"""

import pydantic_core

from ternkit._generate.grammar import Grammar, json_rule
from ternkit._generate.jobs import Piece, Reply, Score
from ternkit._serve import requests, tools
from ternkit._serve.answers import Generation, Json, token_text
from ternkit._serve.requests import ApiError, ChatRequest, Function, NamedTool, check
from ternkit._serve.served import Decoding, Served, blaming
from ternkit._text.template import Message


class ChatCompletion(Generation):
    prefix = "chatcmpl"
    kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, served: Served, request: ChatRequest) -> None:
        limits = {request.max_tokens, request.max_completion_tokens} - {None}
        check(len(limits) <= 1, "max_tokens", "it differs from max_completion_tokens; give one")
        check(request.logprobs or not request.top_logprobs, "top_logprobs", "it needs logprobs to be true")
        decoding = Decoding(served, request, next(iter(limits), None) or served.context)
        functions = _callable_functions(request)
        schema = _schema(request)
        with blaming("messages"):
            text = _prompt_text(served, request, bool(functions))
        prompt = served.checked(text, served.language.chat_ids, "messages")
        grammar = _grammar(served, request, functions, schema)
        self._token_bytes = served.token_bytes() if request.logprobs else None
        alternatives = (request.top_logprobs or 0) if request.logprobs else None
        replies = [Reply(sequence, alternatives) for sequence in decoding.sequences(prompt, grammar, new_turn=True)]
        super().__init__(served, replies, request.n)
        if request.service_tier:
            self.heading["service_tier"] = "default"
        self._readers = [tools.CallReader(after_text=schema is None) for _ in self.jobs if functions]
        self._begun: set[int] = set()

    def choice(self, number: int, piece: Piece, streamed: bool) -> Json:
        content = piece.text
        calls = list[Json]()
        finish = piece.finish
        if self._readers:
            reader = self._readers[number]
            content, calls = reader.push(piece.text, last=finish is not None)
            finish = "tool_calls" if finish == "stop" and reader.whole else finish
        message: Json = {} if number in self._begun else {"role": "assistant", "content": None, "refusal": None}
        self._begun.add(number)
        if content or not (streamed or calls):
            message["content"] = content
        if calls:
            message["tool_calls"] = calls if streamed else [_without_index(call) for call in calls]
        logprobs = None
        if self._token_bytes:
            logprobs = {"content": [_scored(score, self._token_bytes) for score in piece.scores], "refusal": None}
        key = "delta" if streamed else "message"
        return {"index": number, key: message, "logprobs": logprobs, "finish_reason": finish}


def _scored(score: Score, token_bytes: list[bytes]) -> Json:
    def entry(token: int, logprob: float) -> Json:
        return {"token": token_text(token_bytes[token]), "logprob": logprob, "bytes": [*token_bytes[token]]}

    return entry(score.token, score.logprob) | {"top_logprobs": [entry(*pair) for pair in score.best.items()]}


def _without_index(call: Json) -> Json:
    return {name: value for name, value in call.items() if name != "index"}


def _callable_functions(request: ChatRequest) -> list[Function]:
    functions = [tool.function for tool in request.tools]
    choice = request.tool_choice
    check(len({function.name for function in functions}) == len(functions), "tools", "two have the same name")
    if isinstance(choice, NamedTool):
        functions = [function for function in functions if function.name == choice.function.name]
    check(functions or choice in ("auto", "none"), "tool_choice", "it asks for a function that is not among the tools")
    return [] if choice == "none" else functions


def _schema(request: ChatRequest) -> Json | None:
    kind = request.response_format.type
    given = request.response_format.json_schema
    check((kind == "json_schema") == bool(given), "response_format", "the type json_schema and its field go together")
    if given:
        return given.definition
    return {"type": "object"} if kind == "json_object" else None


def _grammar(served: Served, request: ChatRequest, functions: list[Function], schema: Json | None) -> Grammar | None:
    with blaming("response_format"):
        grammar = None if schema is None else served.language.vocabulary.grammar(schema)
    if not functions:
        return grammar
    several = request.parallel_tool_calls and not isinstance(request.tool_choice, NamedTool)
    with blaming("tools"):
        content = None if schema is None else json_rule(schema)
        lark = tools.lark(functions, request.tool_choice != "auto", several, content)
        return Grammar(served.language.vocabulary, lark, [schema, *(function.parameters for function in functions)])


def _prompt_text(served: Served, request: ChatRequest, offer: bool) -> str:
    messages = [_for_template(message, f"messages[{number}]") for number, message in enumerate(request.messages)]
    schema = request.response_format.json_schema
    if schema and schema.description:
        messages = tools.with_instruction(messages, schema.description)
    offered = [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in request.tools if offer]
    if served.knows_tools:
        return served.template.render(messages, tools=offered or None)
    return served.template.render(tools.as_plain_text(messages, offered))


def _for_template(message: requests.Message, param: str) -> Message:
    """A message as transformers passes it: the content is a string, and a call's arguments are an object."""
    check(message.content is not None or message.tool_calls, f"{param}.content", "it is missing")
    check(message.role == "assistant" or not message.tool_calls, f"{param}.tool_calls", "only the assistant calls")
    result = message.model_dump(include={"role", "name", "tool_call_id"}, exclude_none=True)
    result["role"] = message.role.replace("developer", "system")
    result["content"] = "\n".join(part.text for part in message.content or [])
    for call in message.tool_calls:
        try:
            arguments = pydantic_core.from_json(call.function.arguments or "{}")  # it limits nesting
        except ValueError as error:
            raise ApiError(f"{param}.tool_calls: the arguments are not JSON: {error}", f"{param}.tool_calls") from None
        function = {"name": call.function.name, "arguments": arguments}
        result.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return result
