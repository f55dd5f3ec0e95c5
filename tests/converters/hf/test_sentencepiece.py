"""Folders whose only tokenizer is a tokenizer.model, against SentencePiece and transformers."""

import argparse
import io
import json
import pydoc
import shutil
from functools import cache

import hypothesis
import pytest
import sentencepiece
import transformers
from hypothesis import strategies

import ternkit
from ternkit._model import language_of

LLAMA = {"model_type": "bpe", "byte_fallback": True, "split_digits": True, "allow_whitespace_only_pieces": True}
LLAMA |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
KINDS = {
    "llama": LLAMA,
    "gemma": LLAMA | {"add_dummy_prefix": False, "user_defined_symbols": ["<b>", "</b>", "\n"]},
    "whole-pieces": LLAMA | {"user_defined_symbols": ["<b>", "a+b"]},
    "defaults": {},  # unigram, NFKC, and no bytes
}
TEXTS = [
    "",
    " lead",
    "trail  ",
    "1234567 + 89",
    "你好，世界 🙂👩‍👩‍👧 ﬁ",  # noqa: RUF001
    "def f(x):\n\t  return a+b\r\n",
    "a<b>c</b> <b>",
]


@cache
def trained(kind):
    lines = iter(pydoc.plain(pydoc.render_doc(argparse)).splitlines())
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, vocab_size=600, minloglevel=2, num_threads=1, **KINDS[kind]
    )
    return model.getvalue()


@pytest.fixture
def folder(bitnet_folder, tmp_path):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(bitnet_folder / name, tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(trained("llama"))
    return tmp_path


@pytest.mark.parametrize("kind", KINDS)
def test_ids_are_sentencepieces(kind, folder):
    (folder / "tokenizer.model").write_bytes(trained(kind))
    ternkit.convert(folder, folder / "m.nnmodel")
    ours = ternkit.load(folder / "m.nnmodel").tokenizer
    theirs = sentencepiece.SentencePieceProcessor(model_proto=trained(kind))

    def check(text):
        assert ours.encode(text) == theirs.encode(text, add_bos=True)
        assert kind == "defaults" or ours.decode(ours.encode(text), special_tokens=False) == text

    for text in [*TEXTS, json.__doc__]:
        check(text)
    hypothesis.given(strategies.text(" \netaoinrs-_=é你", max_size=40))(check)()


def test_added_tokens_and_settings_are_read_as_transformers_does(folder):
    added = {"600": {"content": "<|im_end|>", "special": True}, "601": {"content": "<|im_start|>", "special": True}}
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "added_tokens_decoder": added}
    settings |= {"add_bos_token": True, "add_eos_token": True, "bos_token": "<s>", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    ours = ternkit.load(folder)
    theirs = transformers.LlamaTokenizer.from_pretrained(folder)
    for text in ["the option", "<|im_start|>user\nthe option 12<|im_end|>\n<|im_start|>assistant\n"]:
        assert ours.tokenizer.encode(text) == theirs.encode(text)
    assert 600 in language_of(ours).stop_ids


def test_added_tokens_json(folder, refused):
    (folder / "added_tokens.json").write_text('{"</line>": 601, "<pad>": 600}')
    assert ternkit.load(folder).tokenizer.encode("<pad></line>") == [1, 600, 601]
    (folder / "added_tokens.json").write_text('{"<pad>": 700}')
    assert "has id 700" in refused("convert", folder, folder / "m.nnmodel")


@pytest.mark.parametrize("damage", [lambda data: data[:999], lambda data: b"", lambda data: b"IQ== 0\nIg== 1\n"])
def test_damaged_models(damage, folder, refused):
    (folder / "tokenizer.model").write_bytes(damage(trained("llama")))
    assert "tokenizer.model: it is truncated, or no SentencePiece" in refused("convert", folder, folder / "m.nnmodel")
