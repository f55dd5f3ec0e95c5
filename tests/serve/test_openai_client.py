"""The official client, against a live server with SmolLM2."""

import json
import math
from typing import Literal

import openai
import pydantic
import pytest
import transformers
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import ternkit
from serving import serving
from support import SMOL

# SmolLM2 gives each token of its answer to this a clear lead, which rounding does not overturn on any processor.
QUESTION = [{"role": "user", "content": "What is the capital of France? Answer briefly."}]


@pytest.fixture(scope="module")
def live(smol_file):
    with serving(ternkit.load(smol_file), "key") as server:
        yield server


def test_plain_and_streamed(live):
    reply = live.chat(QUESTION, max_completion_tokens=60)
    *chunks, last = live.chat(QUESTION, max_completion_tokens=60, stream=True, stream_options={"include_usage": True})
    ChatCompletion.model_validate(reply.to_dict(), strict=True)  # the client itself checks nothing
    for chunk in (*chunks, last):
        ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)
    (choice,) = reply.choices
    assert "Paris" in choice.message.content and choice.finish_reason == chunks[-1].choices[0].finish_reason == "stop"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
    assert len(chunks) > 5 and chunks[0].choices[0].delta.role == choice.message.role == "assistant"
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    prompt = len(tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"])
    said = len(tokenizer.encode(choice.message.content)) + 1  # with the end of the turn
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (prompt, said)
    assert (last.usage.total_tokens, last.usage.prompt_tokens_details.cached_tokens) == (prompt + said, prompt - 1)
    assert (
        live.chat(QUESTION, stop=" Paris").choices[0].message.content == choice.message.content.partition(" Paris")[0]
    )


def test_logprobs(live):
    options = {"max_tokens": 8, "logprobs": True, "top_logprobs": 5}
    (choice,) = live.chat(QUESTION, **options).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    for entry in entries:
        values = [other.logprob for other in entry.top_logprobs]
        assert (entry.token, entry.logprob) == (entry.top_logprobs[0].token, values[0])
        assert len(values) == 5 and values == sorted(values, reverse=True) and 0.5 < sum(map(math.exp, values)) <= 1.001
    chunks = live.chat(QUESTION, **options, stream=True)
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == entries


class Capital(pydantic.BaseModel):
    city: str
    continent: Literal["Asia", "Europe"]


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # the client, on sending its own message back
def test_a_schema(live):
    reply = live.client.chat.completions.parse(model="m", messages=QUESTION, response_format=Capital, temperature=0)
    assert reply.choices[0].message.parsed == Capital(city="Paris", continent="Europe")
    assert live.chat([*QUESTION, reply.choices[0].message, *QUESTION], max_tokens=1).choices


def test_a_forced_tool_call(live):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": name, "parameters": city}} for name in ("time", "weather")]
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    options = {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "weather"}}, "max_tokens": 60}
    reply = live.chat(messages, **options)
    ChatCompletion.model_validate(reply.to_dict(), strict=True)
    (choice,) = reply.choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    deltas = [
        part
        for chunk in live.chat(messages, **options, stream=True)
        for part in chunk.choices[0].delta.tool_calls or []
    ]
    assert "".join(part.function.arguments for part in deltas) == call.function.arguments and len(deltas) > 2
    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 31 degrees in Paris."}
    assert live.chat([*messages, choice.message, result], max_tokens=4).choices[0].message.content


@pytest.mark.parametrize(
    ("options", "kind", "param", "code"),
    [
        ({"web_search_options": {}}, openai.BadRequestError, "web_search_options", "unsupported_parameter"),
        ({"temperature": 3}, openai.BadRequestError, "temperature", "invalid_value"),
        ({"messages": "word " * 5000}, openai.BadRequestError, "messages", "context_length_exceeded"),
        ({"model": "other"}, openai.NotFoundError, "model", "model_not_found"),
        ({"extra_headers": {"Authorization": "Bearer wrong"}}, openai.AuthenticationError, None, "invalid_api_key"),
    ],
)
def test_errors(options, kind, param, code, live):
    with pytest.raises(kind, match=param) as raised:
        live.chat(**options, stream=True)
    assert (raised.value.param, raised.value.code) == (param, code) and raised.value.type
