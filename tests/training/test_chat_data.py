"""Published forms of data, and which tokens of a conversation are learnt."""

import json
import re
from dataclasses import replace

import msgspec
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import transformers

import ternkit
from chats import JSON_TEMPLATE, XML_TEMPLATE
from support import published_template
from ternkit._generate.calls import Offer
from ternkit._generate.chat import Chat, Terms
from ternkit._generate.messages import checked_messages
from ternkit._model import Model, language_of, runtime_of
from ternkit._runtime.runtime import Runtime
from ternkit._text import nnvocab
from ternkit._text.input import Input
from ternkit._training.data.chats import read_conversations
from ternkit._training.data.loading import open_data, split_examples

END = "<|eot_id|>"
PROMPT = "{% if add_generation_prompt %}[assistant]{% endif %}"
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|eot_id|>{% endfor %}" + PROMPT
LAST_THINKS = PLAIN.replace("]{{", "]{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}{{", 1)
PAIRS = [(f"What is {n} and {n}?", f"It is {2 * n}, é中.") for n in range(12)]
DEFINE = {"type": "function", "function": {"name": "define", "description": "Explains a word."}}
CALL = {"function": {"name": "define", "arguments": '{"word": "fern"}'}}
TINY = ["--layers", 1, "--width", 16, "--heads", 1, "--vocabulary", 270]


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


THREE = turns("q1", "one", "q2", "two", "q3", "three")
WITH_CALL = [
    *turns("fern?"),
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "a plant"},
    {"role": "assistant", "content": "A plant."},
]


def save(path, records):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path, row_group_size=5)
    elif path.suffix == ".json":
        path.write_text(json.dumps(records, indent=2))
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture(scope="module")
def model_with(bitnet_file):
    runtime = runtime_of(ternkit.load(bitnet_file, "reference"))
    spec = msgspec.structs.replace(runtime.source.spec, context=2000)

    def make(template, **changes):
        text = replace(runtime.source.text, chat_template=template, **changes)
        return Model(Runtime(replace(runtime.source, spec=spec, text=text), runtime.backend))

    return make


@pytest.fixture
def learnt(model_with, tmp_path):
    """For each run of targets, the text before it and its own."""

    def read(template, *records, context=2000, name="a.jsonl", **changes):
        model = model_with(template, **changes)
        found = []
        for ids, counted in read_conversations(Input(save(tmp_path / name, list(records))), model, context).parts:
            edges = np.flatnonzero(np.diff(counted, prepend=False, append=False)).reshape(-1, 2)
            found += [(model.tokenizer.decode(ids[:a]), model.tokenizer.decode(ids[a:b])) for a, b in edges]
        return found

    return read


def chat_prompts(model, messages, tools=None):
    """What a chat gives the model before each reply."""
    chat = Chat(language_of(model))
    terms = Terms(Offer.of(tools, "auto", True))
    before = [checked_messages(messages[:i]) for i, message in enumerate(messages) if message["role"] == "assistant"]
    return [model.tokenizer.decode(chat.prompt(some, terms, 2000).ids) for some in before]


def digest(path, model):
    return split_examples(open_data(path, runtime_of(model).network), None, model, 100)[0].digest()


def in_parts(message):
    return message | {"content": [{"type": "text", "text": message["content"]}]}


FORMS = {
    "messages": lambda q, a: {"messages": turns(q, a)},
    "parts": lambda q, a: {"messages": list(map(in_parts, turns(q, a)))},
    "in a string": lambda q, a: {"messages": json.dumps(turns(q, a)), "tools": ""},
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "completion in messages": lambda q, a: {"prompt": turns(q), "completion": turns(q, a)[1:]},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_tokens_and_targets(form, model_with, tmp_path, caplog):
    model = model_with(PLAIN)
    expected = digest(save(tmp_path / "plain.jsonl", [FORMS["messages"](*pair) for pair in PAIRS]), model)
    records = [FORMS[form](*pair) for pair in PAIRS]
    paths = [save(tmp_path / f"a.{suffix}", records) for suffix in ("jsonl", "json", "parquet")]
    paths.append(save(tmp_path / "lines", records).rename(tmp_path / "lines.json"))
    (folder := tmp_path / "set").mkdir()
    save(folder / "1.parquet", records[:7])
    save(folder / "2.jsonl", records[7:])
    assert {digest(path, model) for path in [*paths, folder]} == {expected} and not caplog.text


def test_records_of_text_are_as_a_folder_of_files(model_with, tmp_path):
    model = model_with(None)
    (folder := tmp_path / "texts").mkdir()
    texts = [" \n", *map(" ".join, PAIRS)]
    for number, text in enumerate(texts):
        (folder / f"{number:02}.txt").write_text(text, "utf-8")
    paths = [save(tmp_path / f"a.{suffix}", [{"text": t} for t in texts]) for suffix in ("jsonl", "json", "parquet")]
    assert {digest(path, model) for path in paths} == {digest(folder, model)}


def test_the_other_fields_of_alpaca_and_sharegpt(learnt):
    alpaca = {"system": "S", "history": [["a", "b"]], "instruction": "Add", "input": "1 2", "output": "3"}
    first = f"<s>[system]S{END}[user]a{END}[assistant]"
    assert learnt(PLAIN, alpaca) == [(first, f"b{END}"), (f"{first}b{END}[user]Add\n\n1 2{END}[assistant]", f"3{END}")]

    call = json.dumps({"name": "define", "arguments": {"word": "fern"}})
    said = {"human": "fern?", "function_call": call, "observation": "a plant", "gpt": "A plant."}
    sharegpt = [{"from": who, "value": value} for who, value in said.items()]
    found = learnt(JSON_TEMPLATE, {"conversations": sharegpt, "tools": json.dumps([DEFINE["function"]])})
    assert found == learnt(JSON_TEMPLATE, {"messages": WITH_CALL, "tools": [DEFINE]})


def test_parquet_adds_no_arguments_of_other_calls(learnt):
    calls = [{"function": {"name": "f", "arguments": {name: 1}}} for name in "ab"]
    records = [{"messages": [*turns("?"), {"role": "assistant", "tool_calls": [call]}]} for call in calls]
    assert learnt(JSON_TEMPLATE, *records, name="a.parquet") == learnt(JSON_TEMPLATE, *records)


def test_a_completion_needs_no_template(learnt):
    assert learnt(None, {"prompt": "2 + 2 =", "completion": " 4"}) == [("<s>2 + 2 =", " 4</s>")]


SYSTEM_IN_LAST = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ 'Be brief. ' if loop.last }}{{ m.content }}[/INST]"
    "{% else %} {{ m.content }}<|eot_id|>{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "form"),
    [
        (PLAIN, "{}" + END),
        (LAST_THINKS, "<think></think>{}" + END),
        (XML_TEMPLATE, "\n</think>\n\n{}" + END),  # the prompt opens a thought, which the model has to close
        (PLAIN.replace("[assistant]", "[assistant]<think></think>"), "{}" + END),
        (SYSTEM_IN_LAST, " {}" + END),
        (PLAIN.replace(END, "\n"), "{}\n</s>"),  # nothing else would end a reply
    ],
)
def test_every_reply_is_learnt_behind_the_prompt_of_a_chat(template, form, learnt, model_with):
    replies = [form.format(word) for word in ("one", "two", "three")]
    prompts = chat_prompts(model_with(template), THREE)
    assert learnt(template, {"messages": THREE}) == list(zip(prompts, replies, strict=True))


def test_a_turn_that_ends_where_the_next_begins(learnt):
    template = "{% for m in messages %}{{ '<|eot_id|>' if m.role == 'user' else '[assistant]' }}{{ m.content }}"
    found = learnt(template + "{% endfor %}" + PROMPT, {"messages": THREE})
    assert [reply for _, reply in found] == [f"one{END}", f"two{END}", "three</s>"]


@pytest.mark.parametrize("template", [XML_TEMPLATE, XML_TEMPLATE.replace("if m.reasoning_content", "if false")])
def test_reasoning_is_learnt_where_the_prompt_opens_a_thought(template, learnt):
    messages = [*turns("?"), {"role": "assistant", "content": "yes", "reasoning": "hm"}]
    assert [reply for _, reply in learnt(template, {"messages": messages})] == [f"hm\n</think>\n\nyes{END}"]


@pytest.mark.parametrize("template", [JSON_TEMPLATE, PLAIN])
def test_a_call_is_learnt_with_its_tools_in_the_prompt(template, learnt, model_with):
    """A template that knows no tools gets them as plain text, as in a chat."""
    call = '<tool_call>\n{"name": "define", "arguments": {"word": "fern"}}\n</tool_call>'
    prompts = chat_prompts(model_with(template), WITH_CALL, [DEFINE])
    found = learnt(template, {"messages": WITH_CALL, "tools": [DEFINE]})
    assert found == list(zip(prompts, [call + END, f"A plant.{END}"], strict=True)) and "define" in found[0][0]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe"])
def test_published_templates(name, learnt, model_with):
    template = published_template(name)
    messages = [*THREE[:2], *WITH_CALL, *THREE[2:4]]
    found = learnt(template, {"messages": messages, "tools": [DEFINE]})
    prompts = chat_prompts(model_with(template), messages, [DEFINE])
    assert [prompt for prompt, _ in found] == prompts
    for (_, reply), word in zip(found, ["one", "fern", "A plant.", "two"], strict=True):
        assert word in reply.partition("</think>")[2]


TAGGED = (
    "{% for m in messages %}{% if m.role == 'assistant' %}HEAD{{ m.content }}<|eot_id|>TAIL"
    "{% else %}{{ m.role }}: {{ m.content }}<|eot_id|>{% endif %}{% endfor %}"
)
TAGS = [
    ("assistant: {% generation %}", "{% endgeneration %}\n\n"),
    ("\n  {%- generation -%}\n assistant: ", "!\n{% endgeneration %}"),
    ("{% generation %}a{% endgeneration %}ssistant:{% generation %}", "{% endgeneration %}"),
]


@pytest.mark.parametrize(("head", "tail"), TAGS)
def test_generation_tags_give_the_mask_of_transformers(head, tail, model_with, bitnet_folder, tmp_path):
    template = "{{ bos_token }}" + TAGGED.replace("HEAD", head).replace("TAIL", tail)
    messages = turns("中文 q", "the é one", "q2", " json two ", "last")
    theirs = transformers.AutoTokenizer.from_pretrained(bitnet_folder).apply_chat_template(
        messages, chat_template=template, return_dict=True, return_assistant_tokens_mask=True
    )
    path = save(tmp_path / "a.jsonl", [{"messages": messages}])
    ((ids, counted),) = read_conversations(Input(path), model_with(template), 200).parts
    assert ids.tolist() == theirs["input_ids"] and counted.tolist() == theirs["assistant_masks"]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "llama3_1", "glm4moe", "smollm2"])
def test_published_generation_tags_give_it_too(name, model_with, bitnet_folder, tmp_path):
    template = published_template(f"{name}_training")
    if "bos_token" not in template:  # ternkit adds the one that this tokenizer asks for
        template = "{{ bos_token }}" + template
    theirs = transformers.AutoTokenizer.from_pretrained(bitnet_folder).apply_chat_template(
        THREE, chat_template=template, return_dict=True, return_assistant_tokens_mask=True
    )
    path = save(tmp_path / "a.jsonl", [{"messages": THREE}])
    ((ids, counted),) = read_conversations(Input(path), model_with(template), 1000).parts
    assert ids.tolist() == theirs["input_ids"] and counted.tolist() == theirs["assistant_masks"]


@pytest.mark.parametrize(
    "template", [PLAIN, LAST_THINKS, TAGGED.replace("HEAD", TAGS[2][0]).replace("TAIL", TAGS[2][1])]
)
def test_a_reply_of_weight_0_is_only_context(template, learnt):
    messages = [message | {"weight": int(message["content"] in ("one", "three"))} for message in THREE]
    found = learnt(template, {"messages": messages})
    assert re.findall("one|two|three", "".join(reply for _, reply in found)) == ["one", "three"]
    assert "two" in found[-1][0]


def test_a_tokenizer_without_offsets(learnt):
    image = nnvocab.write_image("bpe", [bytes([byte]) for byte in range(256)] + [b"<s>", b"</s>"], [])
    template = PLAIN.replace(END, "<|end_of_turn|>")
    found = learnt(template, {"messages": THREE}, tokenizer=image, stop_ids=(266,))
    assert [reply for _, reply in found] == [f"{word}<|end_of_turn|>" for word in ("one", "two", "three")]


def test_many_turns_are_learnt_as_far_as_they_fit(learnt):
    record = {"messages": turns(*map(str, range(80)))}
    assert [reply for _, reply in learnt(PLAIN, record)] == [f"{n}{END}" for n in range(1, 80, 2)]


def test_the_examples_of_a_conversation_are_held_out_together(model_with, tmp_path):
    path = save(tmp_path / "a.jsonl", [{"messages": turns(q, a, "Why?", "So.")} for q, a in PAIRS])
    kept, held = read_conversations(Input(path), model_with(LAST_THINKS), 200).split()
    (first, _), (second, _) = held.parts
    assert str(kept) == "11 conversations as 22 examples" and (first[:20] == second[:20]).all()


def test_what_is_not_learnt_is_counted(learnt, caplog):
    thinking = [*turns("?"), {"role": "assistant", "content": "yes", "reasoning_content": "hm", "score": 1}]
    chats = [turns("~" * 50, "late"), turns("?", "~" * 50), turns("?"), thinking, THREE[1:4]]
    found = learnt(PLAIN, *({"messages": chat, "id": 7} for chat in chats), context=48)
    assert len(found) == 3
    for note in [
        "not used: id, messages[].score",
        "1 of 5 conversations are cut to 48 tokens",
        "1 of 5 conversations are left out",
        "1 conversations have no assistant's message",
        "the reasoning or the words of 1 replies",
        "1 replies open their conversations",
    ]:
        assert note in caplog.text


def test_a_published_folder(tmp_path, run):
    (folder := tmp_path / "set/data").mkdir(parents=True)
    for split in ("train", "test"):
        save(folder / f"{split}-00000-of-00001.parquet", [{"prompt": split, "completion": "yes"}])
    others = {"README.md": "A card", "dataset_infos.json": '{"size": 1}', "scan.pdf": "", "run.jsonl": ""}
    for name, content in others.items():
        (folder.parent / name).write_text(content)
    (folder / "z.txt").write_text("A text")
    outcome = run(
        "train", "--data", folder.parent, "--steps", 0, "--show-example", "--save", tmp_path / "a.nnckpt", *TINY
    )
    assert outcome.out.startswith("<|end|><|user|>train<|end|><|assistant|>[[yes<|end|>]]\nWrote")
    for name in [*others, "test-00000-of-00001.parquet"]:
        assert outcome.err.count(name) == 1, name
    assert " on 2 conversations" in outcome.err


def test_an_example_is_shown_without_a_run(bitnet_folder, tmp_path, run, refused):
    (template := tmp_path / "a.jinja").write_text(LAST_THINKS)
    data = save(tmp_path / "a.json", [{"messages": THREE[:4]}])
    show = ["train", "--resume", bitnet_folder, "--template", template, "--show-example", "--data"]
    start = f"<s>[user]q1{END}[assistant]"
    assert run(*show, data).out.split("\n\n") == [
        f"{start}[[<think></think>one{END}]]",
        f"{start}one{END}[user]q2{END}[assistant][[<think></think>two{END}]]\n",
    ]
    outcome = run(*show, "-", stdin=b'{"text": "a"}')
    assert outcome.out == '<s>[[{"text": "a"}</s>]]\n' and "learnt as plain text" in outcome.err
    assert "--save" in refused(*show, data, "--steps", 1)


def test_epochs_stand_for_steps(tmp_path, run, refused):
    data = save(tmp_path / "a.jsonl", [FORMS["alpaca"](*pair) for pair in PAIRS[:9]])
    train = ["train", "--data", data, "--batch", 2, "--accumulate", 2, "--schedule", "fixed", "--save"]
    paths = [tmp_path / f"{name}.nnckpt" for name in "ab"]
    run(*train, paths[0], "--steps", 5, *TINY)
    assert "is 2 steps" in run(*train, paths[1], "--epochs", 0.5, *TINY).err
    run(*train, paths[1], "--epochs", 2, "--resume", paths[1])
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert "has made 2.22 epochs" in refused(*train, paths[1], "--epochs", 1, "--resume", paths[1])
    for length in ([], ["--epochs", 1, "--steps", 1], ["--epochs", "nan"], ["--epochs", 0]):
        assert "--epochs" in refused(*train, paths[1], *length)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '{"question": "a", "answer": "b"}', "line 1: a record needs text, messages"),
        ("a.jsonl", '{"prompt": "a", "chosen": "b", "rejected": "c"}', "has 'chosen, prompt, rejected'"),
        ("a.json", '[{"text": "a"}, 5]', "record 2: a record must be a JSON object"),
        ("a.json", '[{"text": "a"}', "truncated"),
        ("a.json", '{\n"text": 5}', "record 1: text: Expected `str`"),
        ("a.parquet", "PAR1", "not a readable Parquet file"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "must be text"),
        ("a.jsonl", '{"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}', "must be 0 or 1"),
        ("a.jsonl", '{"messages": [{"role": "assistant", "content": null}]}', "message 1: it has no content"),
        ("a.jsonl", json.dumps({"messages": WITH_CALL}).replace("word", '\\"'), "the arguments are not JSON"),
    ],
)
def test_refusals(name, content, cause, tmp_path, refused):
    (data := tmp_path / name).write_text(content)
    assert cause in refused("train", "--data", data, "--steps", 1, "--save", tmp_path / "a.nnmodel", *TINY)


def test_a_template_that_fails_names_the_record(learnt):
    template = "{{ raise_exception('no') if messages[0].content == 'bad' }}" + PLAIN
    with pytest.raises(ternkit.TernkitError, match="line 3: the chat template failed: no"):
        learnt(template, *({"messages": turns(word, "a")} for word in ("a", "b", "bad", "c")))
