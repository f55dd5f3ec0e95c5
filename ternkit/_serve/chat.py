"""/v1/chat/completions"""

from dataclasses import replace

from ternkit._generate.calls import Offer, functions_of, with_instruction
from ternkit._generate.chat import Terms, template_variables
from ternkit._generate.jobs import Piece, Score, Writing
from ternkit._generate.messages import Message, for_template
from ternkit._serve import requests
from ternkit._serve.answers import Generation, Json, token_text
from ternkit._serve.requests import ChatRequest, NamedTool, check
from ternkit._serve.served import Decoding, Served, blaming


class ChatCompletion(Generation):
    prefix = "chatcmpl"
    kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, served: Served, request: ChatRequest) -> None:
        jobs, dropped = chat_jobs(served, request)
        super().__init__(served, jobs, request)
        self._token_bytes = served.token_bytes() if request.logprobs else None
        if request.service_tier:
            self.heading["service_tier"] = "default"
        if request.truncation == "auto":
            self.heading["dropped_messages"] = dropped
        self._begun: set[int] = set()

    def choice(self, number: int, piece: Piece, streamed: bool) -> Json:
        message: Json = {} if number in self._begun else {"role": "assistant", "content": None, "refusal": None}
        self._begun.add(number)
        if piece.reasoning:
            message["reasoning_content"] = piece.reasoning
        if piece.text or not (streamed or piece.calls):
            message["content"] = piece.text
        if piece.calls:
            message["tool_calls"] = [
                call.as_json() | ({"index": call.index} if streamed else {}) for call in piece.calls
            ]
        logprobs = None
        if self._token_bytes:
            logprobs = {"content": [_scored(score, self._token_bytes) for score in piece.scores], "refusal": None}
        key = "delta" if streamed else "message"
        return {"index": number, key: message, "logprobs": logprobs, "finish_reason": piece.finish}


def _scored(score: Score, token_bytes: list[bytes]) -> Json:
    def entry(token: int, logprob: float) -> Json:
        return {"token": token_text(token_bytes[token]), "logprob": logprob, "bytes": [*token_bytes[token]]}

    return entry(score.token, score.logprob) | {"top_logprobs": [entry(*pair) for pair in score.best.items()]}


def chat_jobs(served: Served, request: ChatRequest) -> tuple[list[Writing], int]:
    """The `n` replies to a request, and how many of its messages were dropped to make room."""
    limits = {request.max_tokens, request.max_completion_tokens} - {None}
    check(len(limits) <= 1, "max_tokens", "it differs from max_completion_tokens; give one")
    check(request.logprobs or not request.top_logprobs, "top_logprobs", "it needs logprobs to be true")
    max_tokens = next(iter(limits), None) or served.context
    decoding = Decoding(served, request, max_tokens)
    terms = _terms(served, request)
    messages = [_for_template(message, f"messages[{number}]") for number, message in enumerate(request.messages)]
    layout = request.response_format.json_schema
    if layout and layout.description:
        messages = with_instruction(messages, layout.description)
    with blaming("messages"):
        chat = served.chat
        if request.truncation == "auto":
            prompt = chat.fitted_prompt(messages, terms, served.context, max_tokens)
        else:
            prompt = chat.prompt(messages, terms, served.context)
    with blaming("response_format"):
        grammar = chat.grammar(prompt.thinking, replace(terms, offer=Offer()))
    if terms.offer.functions:
        with blaming("tools"):
            grammar = chat.grammar(prompt.thinking, terms)
    alternatives = (request.top_logprobs or 0) if request.logprobs else None
    samplers = decoding.samplers(grammar)
    jobs = [chat.job(prompt, terms, sampler, decoding.ending, alternatives, served.speculate) for sampler in samplers]
    return jobs, prompt.dropped


def _terms(served: Served, request: ChatRequest) -> Terms:
    tools = [tool.model_dump(exclude_none=True) for tool in request.tools]
    with blaming("tools"):
        functions_of(tools)
    choice = request.tool_choice
    with blaming("tool_choice"):
        offer = Offer.of(
            tools, choice.model_dump() if isinstance(choice, NamedTool) else choice, request.parallel_tool_calls
        )
    with blaming("chat_template_kwargs"):
        variables = template_variables(request.chat_template_kwargs, request.reasoning_effort)
    inline = served.inline_reasoning if request.reasoning_format is None else request.reasoning_format == "none"
    return Terms(offer, _schema(request), variables, inline)


def _schema(request: ChatRequest) -> Json | None:
    kind = request.response_format.type
    given = request.response_format.json_schema
    check((kind == "json_schema") == bool(given), "response_format", "the type json_schema and its field go together")
    if given:
        return given.definition
    return {"type": "object"} if kind == "json_object" else None


def _for_template(message: requests.Message, param: str) -> Message:
    reasoning = message.reasoning_content or message.reasoning
    check(message.content is not None or message.tool_calls or reasoning, f"{param}.content", "it is missing")
    given = message.model_dump(include={"role", "name", "tool_call_id", "content", "tool_calls"})
    with blaming(f"{param}.tool_calls"):
        return for_template(given | {"reasoning_content": reasoning})
