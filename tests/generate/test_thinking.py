"""Reasoning and tool calls, in our own templates of Qwen's two kinds and in published ones. The weights are random."""

import json
import sys
from functools import cache

import jsonschema
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import ternkit
from chats import JSON_TEMPLATE, XML_TEMPLATE, prompts_of, save_thinker, tool, wishing
from serving import serving
from support import published_template
from ternkit._generate.calls import HERMES, Form, Function, Tags
from ternkit._generate.reading import CallReader, ReplyReader, joined_calls

QWEN = ["qwen3", "qwen3_5_think"]
OTHERS = ["llama3_1", "glm4moe", "mistral_medium_3_5", "qwen3_coder"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]"]
USER = {"role": "user", "content": "Hi"}
TOOLS = [
    tool(
        "note",
        text={"type": "string"},
        code={"type": "string", "pattern": "^[0-9]+$", "maxLength": 5},
        times={"type": "integer"},
        urgent={"type": "boolean"},
        due={"anyOf": [{"type": "string"}, {"type": "null"}]},
        where={"$ref": "#/$defs/place"},
        kind={"enum": ["1", "b"]},
    ),
    {"type": "function", "function": {"name": "note_time"}},
]
TOOLS[0]["function"]["parameters"]["$defs"] = {"place": {"type": "array", "items": {"type": "number"}}}
NOTE = {"text": 'a "b" <i>\n}', "code": "12", "times": 3, "urgent": True, "due": None, "where": [1.5], "kind": "1"}


def calls(*pairs):
    return [{"id": "1", "type": "function", "function": {"name": name, "arguments": given}} for name, given in pairs]


def made(reply):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in reply.tool_calls]


@pytest.fixture(scope="module")
def thinker(bitnet_folder, tmp_path_factory):
    """Gives a model, its folder and transformers' tokenizer. Unless tags are `special`, each is several tokens."""

    @cache
    def make(name, special=False):
        own = {"json": JSON_TEMPLATE, "xml": XML_TEMPLATE}
        template = own.get(name) or published_template(name)
        folder = save_thinker(bitnet_folder, tmp_path_factory.mktemp("thinker"), template, TAGS if special else ())
        return ternkit.load(folder, threads=1), folder, transformers.AutoTokenizer.from_pretrained(folder)

    return make


@pytest.mark.parametrize("name", ["json", "xml", *QWEN, "qwen3_5_nothink"])
def test_prompts_are_those_of_transformers(name, thinker):
    model, _, tokenizer = thinker(name)
    called = {"role": "assistant", "content": "", "reasoning_content": "A note.", "tool_calls": calls(("note", NOTE))}
    messages = [USER, called, {"role": "tool", "content": "done"}]
    sent = [USER, called | {"tool_calls": calls(("note", json.dumps(NOTE)))}, messages[2]]
    cases = [({}, {}), *(({"chat_template_kwargs": x}, x) for x in ({"enable_thinking": y} for y in (True, False)))]
    cases += [
        ({"reasoning_effort": x}, {"reasoning_effort": x, "enable_thinking": x != "none"}) for x in ("none", "low")
    ]
    texts = set()
    with serving(model) as live, prompts_of(model) as prompts:
        for options, variables in cases:
            text = tokenizer.apply_chat_template(
                messages, TOOLS, add_generation_prompt=True, tokenize=False, **variables
            )
            model.chat(messages, tools=TOOLS, **options)
            live.chat(sent, tools=TOOLS, max_tokens=1, extra_body=options)
            assert [call.args[0] for call in prompts.call_args_list[-2:]] == [tokenizer.encode(text)] * 2
            texts.add(text)
    assert len(texts) > 1 and all("A note." in text for text in texts)


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("name", ["json", "xml"])
def test_reasoning_comes_apart_or_stays_inline(name, special, thinker):
    model, _, _ = thinker(name, special)
    text = "<think>\n" * (name == "json") + "Is 1 </ 2?\n\nYes.\n</think>\n\nSo <think> it is."
    with wishing(model, text):
        reply = model.chat("Hi")
        assert ("".join(reply), reply.reasoning) == ("So <think> it is.", "Is 1 </ 2?\n\nYes.")
    with wishing(model, text):
        inline = model.chat("Hi", inline_reasoning=True)
        assert (inline.text, inline.reasoning) == (text, "")
    with wishing(model, text):
        cut = model.chat("Hi", max_tokens=12)
        assert (cut.text, cut.finish_reason) == ("", "length") and reply.reasoning.startswith(cut.reasoning[:5] or "?")
    with wishing(model, "No."):
        assert model.chat("Hi", reasoning_effort="none").message == {"role": "assistant", "content": "No."}


def test_the_server_and_the_command_show_reasoning_apart(thinker, run, refused, bitnet_file, monkeypatch):
    model, folder, _ = thinker("xml")
    text = "Hm.\n</think>\n\nYes."
    with serving(model) as live:
        with wishing(model, text):
            message = live.chat().choices[0].message
        with wishing(model, text):
            deltas = [chunk.choices[0].delta.to_dict() for chunk in live.chat(stream=True)]
        with prompts_of(model) as prompts:
            live.chat([USER, message, USER], max_tokens=1)
        with wishing(model, text):
            assert live.chat(extra_body={"reasoning_format": "none"}).choices[0].message.content == text
    with serving(model, inline_reasoning=True) as live, wishing(model, text):
        assert live.chat().choices[0].message.content == text
    assert text in model.tokenizer.decode(prompts.call_args.args[0])
    streamed = ["".join(delta.get(key) or "" for delta in deltas) for key in ("reasoning_content", "content")]
    assert [message.reasoning_content, message.content] == streamed == ["Hm.", "Yes."]

    def said(text, *options):
        with wishing(model, text):
            outcome = run("chat", folder, *options, stdin=b"Hi")
        return outcome.out, outcome.err.replace("\x1b[0m\x1b[2m", "")

    assert said(text) == ("Yes.\n", "Hm.\n\n") and said(text, "--inline-reasoning") == (text + "\n", "")
    assert said("Yes.", "--no-thinking") == ("Yes.\n", "")
    assert "still reasoning after 2 tokens" in said(text, "-n", 2)[1]
    assert "no switch for thinking" in refused("chat", bitnet_file, "--thinking")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert said(text) == ("Yes.\n", "\x1b[2mHm.\x1b[0m\n\n")


@pytest.mark.parametrize("name", ["json", "xml"])
def test_a_grammar_starts_after_the_reasoning(name, thinker):
    model, _, _ = thinker(name)
    thought = "<think>\n" * (name == "json") + "Not <tool_call> nor {JSON yet.\n</think>\n\n"
    schema = {"type": "array"}
    for options, answer in [({"json_schema": schema}, "[1]"), ({"tools": TOOLS}, "Fine.")]:
        with wishing(model, thought + answer):
            reply = model.chat("Hi", **options)
            assert (reply.reasoning, reply.text) == ("Not <tool_call> nor {JSON yet.", answer)
    for options in ({"json_schema": schema}, {"tools": TOOLS, "tool_choice": "required"}):
        for text in (thought + "Fine.", thought[:-11]):
            with wishing(model, text), pytest.raises(AssertionError, match="ruled out"):
                list(model.chat("Hi", **options))
    with wishing(model, "<think>"), pytest.raises(AssertionError, match="ruled out"):
        list(model.chat("Hi", json_schema=schema, reasoning_effort="none"))


@pytest.mark.parametrize("name", ["json", "xml", *QWEN, *OTHERS])
def test_calls_are_read_as_the_template_writes_them(name, thinker):
    model, _, tokenizer = thinker(name, special=name not in ("json", "qwen3_5_think"))
    bare = "llama" in name  # whose template takes one call, and no text beside it
    expected = [("note", NOTE), ("note_time", {})][: 1 if bare else 2]
    content = "" if bare else "Sure."
    reasoning = {} if "mistral" in name else {"reasoning_content": "Hm."}  # in its tags, it would stay in the answer
    asked = [{"role": "system", "content": "Help."}, USER]

    def rendered(**fields):
        messages = [*asked, {"role": "assistant", "content": content} | reasoning | fields]
        return tokenizer.apply_chat_template(messages, TOOLS, tokenize=False)

    before, _, after = rendered(content="@@").partition("@@")
    prompt = tokenizer.apply_chat_template(asked, TOOLS, tokenize=False, add_generation_prompt=True)
    turn = rendered(tool_calls=calls(*expected)).removesuffix(after)
    with wishing(model, turn.removeprefix(prompt) if turn.startswith(prompt) else turn.removeprefix(before)):
        reply = model.chat(asked, tools=TOOLS)
        assert (made(reply), reply.text, reply.finish_reason) == (expected, content, "tool_calls")
    with prompts_of(model) as prompts:
        model.chat([*asked, reply.message, {"role": "tool", "content": "done"}], tools=TOOLS)
    assert turn in model.tokenizer.decode(prompts.call_args.args[0])


def test_a_random_models_xml_follows_a_strict_schema(thinker):
    model, _, _ = thinker("xml")
    offered = tool(
        strict=True,
        a={"type": "string", "pattern": "^[0-9/]+$", "maxLength": 3},
        b={"type": ["boolean", "null"]},
        c={"type": "array", "items": {"enum": [1, "x"]}, "maxItems": 2},
        d={"enum": ["true", 5]},
    )
    options = {"tool_choice": {"type": "function", "function": {"name": "f"}}, "reasoning_effort": "none"}
    values = [made(model.chat("Hi", tools=[offered], temperature=2, seed=seed, **options)) for seed in range(8)]
    for ((_, arguments),) in values:
        jsonschema.validate(arguments, offered["function"]["parameters"])
    assert len(set(map(str, values))) > 4
    with pytest.raises(ternkit.TernkitError, match="format cannot be enforced"):
        model.chat("Hi", tools=[tool(strict=True, a={"type": "string", "format": "date"})])


HARD = [
    {"type": "string", "pattern": "^(?!tmp)[a-z]+$"},
    {"type": "string", "minLength": 5, "maxLength": 2},
    {"type": "text"},
    {"$ref": "#/$defs/absent"},
    {"type": "object", "properties": dict.fromkeys(map(str, range(6000)), True)},
    {"enum": []},
    {"type": "string", "enum": ["a" * 600_000]},
    5,
]


@pytest.mark.parametrize("name", ["json", "xml"])
def test_a_tool_that_is_not_strict_is_never_refused_for_its_schema(name, thinker):
    model, _, _ = thinker(name)
    options = {"tool_choice": "required", "reasoning_effort": "none", "parallel_tool_calls": False, "seed": 0}
    for schema in HARD:
        assert model.chat("Hi", tools=[tool(a=schema)], max_tokens=70, **options).tool_calls
    tools = [tool("f", a=HARD[0]), tool("g", a={"type": "integer", "minimum": 7, "maximum": 7})]
    texts = {
        "json": '<tool_call>\n{"name": "%s", "arguments": {"a": %s}}\n</tool_call>',
        "xml": "<tool_call>\n<function=%s>\n<parameter=a>\n%s\n</parameter>\n</function>\n</tool_call>",
    }
    with wishing(model, texts[name] % ("f", '"tmp"' if name == "json" else "tmp")):
        assert made(model.chat("Hi", tools=tools, **options)) == [("f", {"a": "tmp"})]
    with wishing(model, texts[name] % ("g", 8)), pytest.raises(AssertionError, match="'8' is ruled out"):
        list(model.chat("Hi", tools=tools, **options))  # the sound one keeps all of its schema
    with pytest.raises(ternkit.TernkitError, match="cannot be followed"):
        model.chat("Hi", tools=[tool(strict=True, a=HARD[0]), tool("g")])


XML = Form("<tool_call><f=", ">", "</f></tool_call>", "</f></tool_call>\n<tool_call><f=", Tags("<p=", ">\n", "\n</p>"))
WORDS = st.lists(st.sampled_from(["a", "\n", "</", "think>", "<think", "}", '"', "\\", "<tool_", "</f>"])).map("".join)
PROSE = WORDS.filter(lambda text: "</think>" not in text).map(lambda text: f"x{text}y")


@given(PROSE, PROSE, st.lists(PROSE, max_size=2), st.booleans(), st.booleans(), st.randoms())
def test_a_reply_is_read_alike_however_it_is_cut(thought, answer, values, begun, tagged, rng):
    form = XML if tagged else HERMES
    bodies = [f"<p=a>\n{value}\n</p>" if tagged else json.dumps({"a": value}) for value in values]
    text = "<think>\n" * (not begun) + f"{thought}\n</think>\n\n{answer}"
    if values:
        text += f"\n\n{form.before_name}{form.between.join(f'f{form.after_name}{x}' for x in bodies)}{form.closing}"
    cuts = sorted(rng.choices(range(len(text)), k=rng.choice([0, 9, 200])))
    reader = ReplyReader("begun" if begun else "maybe", CallReader(form, [Function("f")], True), inline=False)
    parts = [reader.push(text[start:end], end is None) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    reasoning, content, some = zip(*parts, strict=True)
    arguments = [json.loads(call.arguments) for call in joined_calls([part for each in some for part in each])]
    assert ("".join(reasoning), "".join(content), arguments) == (thought, answer, [{"a": value} for value in values])
