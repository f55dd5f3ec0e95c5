"""Tokenising each different word once gives the ids that `tokenizers` gives for the whole text."""

import inspect
import json
import textwrap
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers

from ternkit._text import open_tokenizer, words
from ternkit_gguf._pretokenizers import KNOWN

PARTS = [
    *" " * 6,
    *"\n" * 3,
    *"\n\r\t\x1c\x85\xa0\u180e\u2000\u3000\u0301'.=_(7é中😀",
    "the",
    "self",
    "'s",
    "123",
    "<end>",
    "<|a_b|>",
    "\u0338",  # which NFC joins to an equals sign
    "e",
]
TEXTS = st.lists(st.lists(st.sampled_from(PARTS), max_size=30).map("".join), max_size=4)
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)
STEPS = {"bytes": BYTES, "digits": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), BYTES])}


@cache
def learnt():
    """Its merges run across words, so a tokenizer that did not cut there would use them."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    lines = inspect.getsource(textwrap).splitlines(True) + [a + b for a in PARTS for b in PARTS] * 9
    trainer = trainers.BpeTrainer(vocab_size=1200, initial_alphabet=BYTES.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(lines, trainer)
    return tokenizer.to_str()


def made(kind, *added):
    tokenizer = Tokenizer.from_str(learnt())
    if kind in STEPS:
        tokenizer.pre_tokenizer = STEPS[kind]
    else:
        KNOWN[kind].apply_to(tokenizer)
    tokenizer.add_tokens(list(added))
    return tokenizer


def by_words(tokenizer):
    return words.keeps_words_apart(json.loads(tokenizer.to_str()))


@pytest.mark.parametrize("kind", ["bytes", "digits", "gpt-2", "llama-bpe", "qwen2", "qwen35"])
def test_words_have_the_ids_of_the_whole(kind, monkeypatch):
    monkeypatch.setattr(words, "_MOST_CHARACTERS", 500)
    theirs = made(kind, "<end>", "<|a_b|>", "   ")
    ours = open_tokenizer(theirs.to_str().encode())
    assert by_words(theirs)

    @settings(max_examples=150)
    @given(TEXTS)
    def check(texts):
        assert ours._encode_many(texts) == [theirs.encode(text).ids for text in texts]

    check()


def test_punctuation_ends_a_word_except_within_an_added_token():
    found = words._word_pattern(["<|a|>"]).findall("f(x), y\n  <|a|>b.\nc")
    assert found == ["f", "(x", "),", " y", "\n  <|a|>b", ".\n", "c", ""]


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.add_tokens(["the self"]),
        lambda t: t.add_tokens(["\nthe"]),
        lambda t: t.add_tokens([AddedToken("the", rstrip=True)]),
        lambda t: t.add_tokens([AddedToken("the", lstrip=True)]),
        lambda t: setattr(t, "normalizer", normalizers.Strip()),
        lambda t: setattr(t, "pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)),
        lambda t: setattr(t, "pre_tokenizer", None),
    ],
)
def test_a_tokenizer_that_looks_across_words_gets_whole_texts(change):
    theirs = made("bytes")
    change(theirs)
    text = "the self. the  e\nthe 7 = 7"
    assert not by_words(theirs)
    assert open_tokenizer(theirs.to_str().encode())._encode_many([text]) == [theirs.encode(text).ids]
