"""The token that ends a turn comes from the chat template."""

import json

import pytest
import tokenizers

import small_checkpoints as small
import ternkit
from ternkit._model import language_of
from ternkit._plugins.importing import open_source
from ternkit.plugin import turn_end_ids

SPECIAL = ["<eos>", "<|user|>", "<|bot|>", "<|over|>", "<|call|>", "<|close|>", "<|im_end|>", "[e~["]
TURN = "{{ '<|user|>' if m.role == 'user' else '<|bot|>' }}{{ m.content }}"


def each(body, after=""):
    return f"{{% for m in messages %}}{body}{{% endfor %}}{after}"


def ends(template):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(["<unmarked>", "\n"])
    return [tokenizer.id_to_token(token) for token in turn_end_ids(tokenizer, template, {"eos_token": "<eos>"})]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (each(TURN + "<|over|>\n"), ["<|over|>"]),
        (each(TURN + "\n[e~["), ["[e~["]),
        (each(TURN + " {{ eos_token }}"), ["<eos>"]),
        (each(TURN + "<unmarked><|over|>"), ["<unmarked>"]),
        (each(TURN + "<|over|>\n", "{{ eos_token }}"), ["<|over|>"]),  # as Phi-3
        (each(TURN), ["<|user|>"]),  # as GLM
        (each(TURN + "{{ '<|over|>' if loop.last else '<|close|>' }}"), ["<|over|>"]),  # as gpt-oss
        (each(TURN + "{{ '<|im_end|>' if m.role == 'user' else '<|over|>' }}"), ["<|over|>"]),
        (each("{{ m.reasoning_content }}<|close|>{{ m.content }}<|close|><|over|>"), ["<|over|>"]),
        (
            each(TURN + "{{ m.tool_calls | tojson + '<|call|>' if m.tool_calls else '<|over|>' }}"),
            ["<|over|>", "<|call|>"],
        ),
        (each(TURN + "{{ m.tool_calls | tojson if m.tool_calls }}<|over|>", "<|bot|>"), ["<|over|>"]),
        (each(TURN + "<|over|>{{ raise_exception('no') if loop.last and m.role != 'user' }}"), ["<|over|>"]),
        (each("{{ m.role }}: {{ m.content }}\n\n{# <|im_end|> #}"), []),
    ],
)
def test_ends(template, expected):
    assert ends(template) == expected


def test_a_template_that_fails_gives_a_warning(tmp_path, run):
    folder = small.write(small.checkpoint() | small.text_files() | {"chat_template.jinja": b"{{ a.b }}"}, tmp_path)
    assert "the token that ends a turn is unknown" in run("convert", folder, folder / "m.nnmodel").err


def test_a_chat_stops_where_its_own_template_ends_a_turn(tmp_path):
    files = small.checkpoint(eos_token_id=2) | {"tokenizer.json": small.tokenizer_json()}
    files["tokenizer_config.json"] = json.dumps({"chat_template": each("{{ m.content }}<unk>")}).encode()
    folder = small.write(files, tmp_path)
    assert open_source(folder).text.stop_ids == (2, 0)
    language = language_of(ternkit.load(folder))
    assert language.stop_ids == [2, 0]
    assert language.for_chat(each("{{ m.content }}<s>")).stop_ids == [2, 0, 1] and language.stop_ids == [2, 0]
