"""JSON schemas and tool calls. A random model has no wish to write JSON, so all that is right is the grammar's work."""

import json
import shutil
from unittest import mock

import jsonschema
import numpy as np
import openai
import pytest
import transformers

import checkpoints
import ternkit
from chats import wishing
from serving import serving
from ternkit._generate.grammar import Vocabulary
from ternkit._generate.sampling import Sampler, Sampling
from ternkit._text import nnvocab, open_tokenizer
from ternkit._text.pieces import sentencepiece_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {
        "first_näme": {"type": "string", "maxLength": 4},
        "marks": {"type": "array", "items": {"$ref": "#/$defs/mark"}, "maxItems": 2},
    },
    "required": ["first_näme", "marks"],
    "additionalProperties": False,
    "$defs": {"mark": {"anyOf": [{"enum": ["a/b", None]}, {"type": "integer", "minimum": -3, "maximum": 12}]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "grade", "description": "<b>", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]
CALL = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
HISTORY = [
    {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
    {"role": "user", "content": "Time?"},
    {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "now", "arguments": "{}"}}]},
    {"role": "tool", "tool_call_id": "1", "content": "noon"},
]
WITH_TOOLS = (
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for c in m.tool_calls %}"
    '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}{% endfor %}"
)


@pytest.fixture(scope="module")
def folder(bitnet_folder, tmp_path_factory):
    """With a longer context, and with <tool_call> as one ordinary token, as Qwen has it."""
    folder = shutil.copytree(bitnet_folder, tmp_path_factory.mktemp("tools") / "model")
    checkpoints.save(folder, "bitnet", "multiplying", max_position_embeddings=2048, vocab_size=340)
    tokenizer = transformers.AutoTokenizer.from_pretrained(bitnet_folder)
    tokenizer.add_tokens(["<tool_call>"])
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return ternkit.load(folder, threads=1)


@pytest.fixture(scope="module")
def live(model):
    with serving(model) as server:
        yield server


@pytest.mark.parametrize("name", ["default", None])
def test_generate_follows_a_schema(name, model):
    model = ternkit.load(name, threads=1) if name else model
    texts = ["".join(model.generate("a", 120, 1.5, seed=seed, json_schema=SCHEMA)) for seed in range(8)]
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)
    assert len(set(texts)) > 4
    assert "".join(model.generate("a", 120, 1.5, seed=0, json_schema=SCHEMA, speculate=4)) == texts[0]


def noise_as_json(data, size, stop_ids):
    tokenizer = open_tokenizer(data)
    random = np.random.default_rng(0)
    ids = []
    sampler = Sampler(Sampling(seed=0), Vocabulary(tokenizer, data, size, stop_ids).grammar(SCHEMA))
    while not sampler.complete:
        ids.append(sampler(random.standard_normal(size), np.array(ids, int)))
    return json.loads(tokenizer.decode(ids, special_tokens=False))


@pytest.mark.parametrize(("kind", "reserved"), [("bpe", (0, 2)), ("char_bpe", (4, 0))])
def test_a_schema_on_tokenizers_that_lose_characters_and_have_no_end(kind, reserved):
    tokens = [b"<pad>"] * reserved[0] + [bytes([byte]) for byte in range(256)] + [b"<s>"] * reserved[1]
    jsonschema.validate(noise_as_json(nnvocab.write_image(kind, tokens, []), len(tokens), []), SCHEMA)


def test_a_schema_on_a_tokenizer_that_adds_and_drops_a_space():
    pieces = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a", '"', '▁"']
    data = sentencepiece_tokenizer(pieces, [0.0] * len(pieces), [2, 3, *[6] * 256, *[1] * 5]).to_str().encode()
    jsonschema.validate(noise_as_json(data, len(pieces), [1]), SCHEMA)


def test_references_nest_up_to_a_limit(model):
    def chain(links, levels):
        parts = {f"d{links}": {"type": "null"}}
        for link in range(links):
            parts[f"d{link}"] = {"$ref": f"#/$defs/d{link + 1}"}
            for _ in range(levels):
                parts[f"d{link}"] = {"type": "array", "items": parts[f"d{link}"], "maxItems": 1}
        return {"$ref": "#/$defs/d0", "$defs": parts}

    for links, levels in [(266, 0), (7, 110)]:
        json.loads("".join(model.generate("a", 2000, 0, json_schema=chain(links, levels))))
    for links, levels in [(5000, 0), (30, 110)]:  # these would overflow the stack
        with pytest.raises(ternkit.TernkitError, match="nest more than 800"):
            model.generate("a", json_schema=chain(links, levels))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": dict.fromkeys(map(str, range(30_000)), True)}, "5,000 properties"),  # it overflowed the stack
        ({"allOf": [{"required": [str(number)]} for number in range(5001)]}, "5,000 properties"),
        ({"title": "a" * 500_000}, "500,000 characters"),
        ({"const": {1, 2}}, "not JSON"),
    ],
)
def test_a_huge_schema_is_refused_before_it_is_compiled(schema, cause, model):
    with mock.patch("llguidance.LLMatcher") as compiler, pytest.raises(ternkit.TernkitError, match=cause):
        model.generate("a", json_schema=schema)
    assert not compiler.called


@pytest.mark.parametrize("item", [{"const": "a" * 120}, {"type": "string", "pattern": "^(a{4}){30}$"}])
def test_a_schema_that_forces_gigabytes_is_followed_token_by_token(item, model, live):
    endless = {"type": "array", "minItems": 10**8, "items": item}
    assert json.loads("".join(model.generate("a", 200, json_schema=item))) == "a" * 120
    reply = live.chat(response_format={"type": "json_schema", "json_schema": {"schema": endless}}, max_tokens=9)
    assert reply.choices[0].message.content.startswith('["aaa')


def test_a_schema_that_compiles_for_ever(model, monkeypatch):
    monkeypatch.setattr("ternkit._base.isolated.MAX_SECONDS", 0.3)
    with pytest.raises(ternkit.TernkitError, match="the schema takes more than"):
        model.generate("a", json_schema={"allOf": [{"type": "string", "pattern": f"a{i}"} for i in range(24)]})


def test_a_schema_that_fails_in_mid_reply_is_the_clients_fault(live):
    schema = {"type": "object", "properties": dict.fromkeys(map(str, range(600)), True)}
    with pytest.raises(openai.BadRequestError, match="cannot be followed"):  # the client would repeat after a 500
        live.chat(response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": schema}})


def test_a_schema_on_a_tokenizer_file_that_begins_with_a_blank_line(folder):
    jsonschema.validate(noise_as_json(b"\r\n" + (folder / "tokenizer.json").read_bytes(), 340, [1]), SCHEMA)


def test_the_option(bitnet_file, tmp_path, run, refused):
    (tmp_path / "s.json").write_text(json.dumps(SCHEMA, indent=1), "utf-8-sig", newline="\r\n")
    command = ["generate", bitnet_file, "-p", "a", "--seed", 1, "--json-schema"]
    text = run(*command, tmp_path / "s.json").out
    jsonschema.validate(json.loads(text), SCHEMA)
    assert run(*command, json.dumps(SCHEMA)).out == text
    assert "unfinished after 3 tokens" in run(*command, tmp_path / "s.json", "-n", 3, status=1).err
    assert "not JSON" in refused(*command, "{type: object}")
    assert "Invalid type: text" in refused(*command, '{"type": "text"}')
    assert "stop string" in refused(*command, "{}", "--stop", "}")
    assert "No such file" in refused(*command, tmp_path / "absent.json")


def test_response_formats(live):
    layout = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA, "strict": True}}
    for choice in live.chat(response_format=layout, n=6, temperature=1, seed=0).choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
        assert choice.finish_reason == "stop"
    cut = live.chat(response_format={"type": "json_object"}, max_tokens=1).choices[0]
    assert cut.message.content.startswith("{") and cut.finish_reason == "length"


def test_required_calls_follow_their_schemas(live):
    options = {"tools": TOOLS, "tool_choice": "required", "n": 8, "temperature": 1.5, "seed": 0}
    choices = live.chat(**options, parallel_tool_calls=False).choices
    calls = [call.function for choice in choices for call in choice.message.tool_calls]
    for call in calls:
        jsonschema.validate(json.loads(call.arguments), SCHEMA if call.name == "grade" else {"const": {}})
    assert len(calls) == 8 and {call.name for call in calls} == {"grade", "now"}
    assert {(choice.finish_reason, choice.message.content) for choice in choices} == {("tool_calls", None)}


@pytest.mark.parametrize(
    ("text", "options", "content", "calls"),
    [
        ("No <tool> is <tool_cal", {}, "No <tool> is <tool_cal", 0),
        (f"Let me see.{CALL}\n{CALL}", {}, "Let me see.", 2),
        (CALL, {"tool_choice": "none"}, CALL, 0),
        (CALL, {"response_format": {"type": "json_object"}}, None, 1),
        ('{"a": "<tool_call>"}', {"response_format": {"type": "json_object"}}, '{"a": "<tool_call>"}', 0),
    ],
)
def test_the_model_chooses_whether_to_call(text, options, content, calls, live, model):
    with wishing(model, text):
        whole = live.chat(tools=TOOLS, **options).choices[0]
    with (
        wishing(model, text),
        live.client.chat.completions.stream(model="m", messages=HISTORY, tools=TOOLS, **options) as stream,
    ):
        streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        made = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
        assert (choice.message.content, made) == (content, [("now", "{}")] * calls)
        assert choice.finish_reason == ("tool_calls" if calls else "stop")
    assert live.chat([*HISTORY, whole.message, streamed.message.model_dump()], max_tokens=1).choices


def test_tools_reach_the_prompt(live, model, folder):
    def prompt(server):
        with mock.patch.object(model._runtime, "checked_ids", wraps=model._runtime.checked_ids) as checked:
            server.chat(HISTORY, tools=TOOLS, max_tokens=1)
        return model.tokenizer.decode(checked.call_args.args[0][1:])

    plain = prompt(live)
    assert plain.startswith("System: Be brief.\n\n") and json.dumps(TOOLS[0], ensure_ascii=False) in plain
    assert f"Assistant: {CALL}<|eot_id|>\nUser: <tool_response>\nnoon\n</tool_response>" in plain
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "now", "arguments": {}}}]}
    messages = [{"role": "system", "content": "Be brief."}, HISTORY[1], call, HISTORY[3]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with serving(model, template=WITH_TOOLS) as server:
        assert prompt(server) == tokenizer.apply_chat_template(
            messages, TOOLS, chat_template=WITH_TOOLS, tokenize=False
        )
