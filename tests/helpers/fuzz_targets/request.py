"""What reaches the server: a body for each route, a model's tool calls, and a chat template.

The first byte says which. Requests go through the whole application, but through no socket.
"""

import asyncio
import functools
import json
import re
from unittest import mock

import numpy as np

from mutations import changed
from ternkit import TernkitError
from ternkit._base import isolated
from ternkit._generate import calls, reading
from ternkit._generate.language import Language
from ternkit._generate.slots import Slots
from ternkit._networks.architecture import parameters_of
from ternkit._networks.decoder import DecoderSpec
from ternkit._plugins.backends import open_backend
from ternkit._runtime.runtime import Runtime
from ternkit._serve.app import make_app
from ternkit._serve.engine_thread import EngineThread
from ternkit._serve.metrics import Metrics
from ternkit._serve.served import Served
from ternkit._tensors.precision import Precision
from ternkit._text import nnvocab, template
from ternkit._weights.source import Source, Text
from ternkit._weights.synthetic import random_weights

ROUTES = ["/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses"]
CALLS = 4
TEMPLATE = 5
KINDS = 6
CONTEXT = 1536
PATIENCE = 0.25  # seconds, after which the client goes away

SOURCE = (
    "{% macro show(c) %}{{ c.function.name }}{{ c.function.arguments | tojson(indent=1) }}{% endmacro %}"
    "{% set n = namespace(turns=0) %}{% for m in messages %}{% set n.turns = n.turns + 1 %}"
    "{% if m.role == 'tool' %}{{ raise_exception('no ' ~ m.content) }}{% endif %}"
    "[{{ '%2d' % n.turns }} {{ m.role | upper | center(2 * 3) }}]{{ m.content.strip()[:2 ** 10] }}"
    "{% for c in m.tool_calls %}{{ show(c) }}{% endfor %}{% endfor %}{{ range(2) | join('-') }}"
)
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "array", "items": {"$ref": "#/$defs/d"}, "maxItems": 2}, "é": {"const": [1]}},
    "required": ["a"],
    "additionalProperties": False,
    "$defs": {"d": {"anyOf": [{"enum": [None, "x"]}, {"type": "integer", "minimum": -3, "maximum": 9}]}},
}
KEYWORDS = {
    "type": ["string", "number", "array", "object", ["null", "boolean"]],
    "pattern": ["^[a-é]{2,}$", "(", "a|\\d+"],
    "format": ["date", "uuid", "odd"],
    "$ref": ["#", "#/properties/a", "#/none"],
    "$id": ["a", "#b"],
    **{name: [[SCHEMA, {"type": "object"}], []] for name in ("allOf", "oneOf", "prefixItems")},
    **{name: [{"^a": False}, {"": {}}] for name in ("properties", "patternProperties")},
    **{name: [0, 3, 0.1, 1e9] for name in ("minLength", "minItems", "minProperties", "multipleOf", "exclusiveMinimum")},
}
WORDS = ["*", "**", "~", "9999999999", "| list", "| batch(9)", "| indent(9)", "| slice(9)", "show(c)", "n", "lipsum"]
TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}},
    {"type": "function", "function": {"name": "g"}},
]
USER = {"role": "user", "content": "Hi", "name": "u"}
HISTORY = [
    {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
    {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "g", "arguments": '{"a": [1]}'}}]},
    {"role": "tool", "tool_call_id": "1", "content": "noon"},
]
SAMPLING = {"temperature": 1.5, "top_p": 0.9, "top_k": 50, "min_p": 0.01, "repetition_penalty": 1.1, "n": 2}
SAMPLING |= {"frequency_penalty": 0.5, "presence_penalty": -1, "logit_bias": {"65": 5}, "stop": ["AA", "é"]}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "s", "description": "d", "schema": SCHEMA}}
NAMED = {"type": "function", "function": {"name": "f"}}
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
    {"type": "function_call", "call_id": "1", "name": "g", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "noon"},
]
BODIES = [
    (0, {"messages": [USER], "max_completion_tokens": 4, "logprobs": True, "top_logprobs": 2, **SAMPLING}),
    (0, {"messages": [USER], "max_tokens": 40, "response_format": FORMAT, "service_tier": "auto", **STREAM}),
    (0, {"messages": HISTORY, "max_tokens": 90, "tools": TOOLS, "tool_choice": NAMED}),
    (0, {"messages": [USER], "max_tokens": 4, "tools": TOOLS, "response_format": {"type": "json_object"}, **STREAM}),
    (0, {"messages": [USER], "max_tokens": 4, "tools": TOOLS[1:], "tool_choice": "auto", "parallel_tool_calls": True}),
    (1, {"prompt": ["añ", "b"], "max_tokens": 3, "echo": True, "logprobs": 1, **SAMPLING, **STREAM}),
    (1, {"prompt": [[1, 2], [259]], "max_tokens": 3, "model": "m", "user": "u", "best_of": 1}),
    (3, {"input": ITEMS, "instructions": "i", "max_output_tokens": 9, "tools": FLAT_TOOLS, "truncation": "auto"}),
    (3, {"input": "Hi", "max_output_tokens": 4, "text": {"format": {"type": "json_object"}}, "stream": True}),
]
TAGGED = calls.Form("<tool_call>(", ")", "</tool_call>", "</tool_call><tool_call>(", calls.Tags("<k>", "=", "</k>"))
EMBEDDING = {"input": ["a", [1, 2]], "encoding_format": "base64", "dimensions": 16}


@functools.cache
def server():
    """With a random model whose tokens are bytes."""
    spec = DecoderSpec(260, CONTEXT, width=16, ffn_width=16, layers=1, heads=1, kv_heads=1, head_dim=16)
    tokens = [*(bytes([byte]) for byte in range(256)), b"<s>", b"</s>"]
    text = Text(nnvocab.write_image("bpe", tokens, []), SOURCE)
    weights = random_weights(np.random.default_rng(0), parameters_of(spec), Precision.F32)
    runtime = Runtime(Source(spec, weights, text=text), open_backend("cpu", 1, None))
    metrics = Metrics()
    engine = EngineThread(Slots(runtime, CONTEXT, 3, spare=True), metrics.count)
    app = make_app(Served(Language(runtime), "m", CONTEXT, None), engine, metrics, None, set(), 1)
    return app, asyncio.new_event_loop()


async def post(app, route, body):
    unread = [{"type": "http.request", "body": body}]
    sent = []

    async def receive():
        return unread.pop() if unread else await asyncio.sleep(PATIENCE, {"type": "http.disconnect"})

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": route, "query_string": b""}
    await app(scope | {"headers": [(b"content-type", b"application/json")]}, receive, send)
    return sent[0]["status"], b"".join(message["body"] for message in sent[1:]).decode()


def check_request(route, body):
    app, loop = server()
    status, text = loop.run_until_complete(post(app, route, body))
    assert status in (200, 400, 404, 499), text
    events = re.findall(r"data: (\{.*)\n\n", text) if text.startswith(("data: ", "event: ")) else [text] * bool(text)
    for answer in map(json.loads, events):
        if error := answer.get("error"):
            assert error["type"] == "invalid_request_error", error
            raise TernkitError(error["message"])
        for choice in answer.get("choices", []):
            if choice["finish_reason"] == "tool_calls" and "message" in choice:
                assert [json.loads(call["function"]["arguments"]) for call in choice["message"]["tool_calls"]]


def read_reply(pieces, form, after_text):
    in_calls = reading.CallReader(form, [], after_text)
    reader = reading.ReplyReader("maybe", in_calls, inline=False)
    reasoning, content, parts = zip(
        *(reader.push(text, at == len(pieces)) for at, text in enumerate(pieces, 1)), strict=True
    )
    made = reading.joined_calls([part for some in parts for part in some])
    return "".join(reasoning), "".join(content), [(call.name, call.arguments) for call in made], in_calls.whole


def check(data, folder):
    kind = data[0] % KINDS if data else 0
    rest = data[1:]
    text = rest.decode(errors="replace")
    if kind == CALLS:
        for how in [(calls.HERMES, False), (calls.HERMES, True), (TAGGED, True)]:
            assert read_reply([text], *how) == read_reply([*text, ""], *how)
    elif kind == TEMPLATE:
        with mock.patch.object(isolated, "MAX_SECONDS", 2):
            compiled = template.ChatTemplate(text, {})
            compiled.render([USER])
            calls.form_of(compiled)
    else:
        check_request(ROUTES[kind], rest)


def seeds(folder):
    call = '<tool_call>\n{"name": "f", "arguments": {"a": "}"}}\n</tool_call>'
    texts = [(kind, json.dumps(body | {"seed": 1})) for kind, body in BODIES]
    texts += [
        (2, json.dumps(EMBEDDING)),
        (CALLS, f"<think>\nHm\n</think>\n\nSo <t{call}\n{call}"),
        (CALLS, "<tool_call>(f)<k>a=1</k></tool_call>"),
        (TEMPLATE, SOURCE),
    ]
    return [bytes([kind]) + text.encode() for kind, text in texts]


def objects(value):
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return [value] * isinstance(value, dict) + [found for member in members for found in objects(member)]


def mutate(data, rng):
    try:
        body = json.loads(data[1:])
        places = objects(body)
    except (ValueError, RecursionError):
        words = data[1:].split(b" ")
        words.insert(rng.randrange(len(words)), rng.choice([*words, *(word.encode() for word in WORDS)]))
        return data[:1] + b" ".join(words)
    schemas = [part for place in places for part in objects([place.get("schema"), place.get("parameters")])]
    if schemas and rng.random() < 0.4:
        keyword = rng.choice(list(KEYWORDS))
        rng.choice(schemas)[keyword] = rng.choice(KEYWORDS[keyword])
    elif isinstance(body, dict) and rng.random() < 0.3:  # a field from another request
        body.update([rng.choice(list(rng.choice(BODIES)[1].items()))])
    else:
        body = changed(body, rng)
    return data[:1] + json.dumps(body).encode()
