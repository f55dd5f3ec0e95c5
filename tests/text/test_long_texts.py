"""A text that is read in parts has the ids that it has whole."""

import inspect
import re
import textwrap

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import ternkit
from ternkit._text import corpus, nnvocab, open_tokenizer
from ternkit._text.input import Input
from ternkit._text.tokenizer import Tokenizer
from ternkit._training import scratch
from ternkit._training.data import texts

PROSE = inspect.getsource(textwrap)
# Runs that are longer than the reach of a cut, and whose tokens depend on where they began.
TEXT = PROSE + "".join(f"{run * 1501}{PROSE[:300]}" for run in ("7", " ", "=", "中文。", "\n", "e")) + PROSE[:4000]


def learned(kind):
    models = tokenizers.models
    before = tokenizers.pre_tokenizers
    trainers = tokenizers.trainers
    if kind in ("bpe", "char_bpe"):
        first, tokens = (0, []) if kind == "bpe" else (4, [b""] * 4)
        tokens += [*(bytes([byte]) for byte in range(256)), b"", b"", b"  ", b"77", b" t"]
        merges = [first + token for token in (32, 32, 258, 55, 55, 259, 32, 116, 260)]
        return open_tokenizer(nnvocab.write_image(kind, tokens, merges))
    tokenizer = tokenizers.Tokenizer(models.BPE())
    if kind == "llama3":
        words = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        split = before.Split(tokenizers.Regex(words), "isolated")
        tokenizer.pre_tokenizer = before.Sequence([split, before.ByteLevel(True, use_regex=False)])
    else:  # it marks a text's start, and its tokens run across words
        tokenizer.pre_tokenizer = before.Metaspace(split=False)
    tokenizer.train_from_iterator(TEXT.splitlines(True), trainers.BpeTrainer(vocab_size=600, show_progress=False))
    return open_tokenizer(tokenizer.to_str().encode())


@pytest.mark.parametrize("kind", ["llama3", "sentencepiece", "bpe", "char_bpe"])
def test_parts_have_the_ids_of_the_whole(kind, monkeypatch):
    tokenizer = learned(kind)
    monkeypatch.setattr(corpus, "BLOCK", 2 * 1500)
    parts = list(corpus.encoded(tokenizer, (TEXT[at : at + 900] for at in range(0, len(TEXT), 900)), ""))
    assert len(parts) > 10 and [token for part in parts for token in part] == tokenizer.encode(TEXT, False)


@given(st.lists(st.text("a\n", min_size=1, max_size=12)))
def test_pieces_end_where_released_checkpoints_expect(blocks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(texts, "_PIECE", 5)
        assert list(texts.pieces(blocks)) == re.findall(r"(?s).{1,5}[^\n]*\n*", "".join(blocks))


@pytest.fixture
def lengths(monkeypatch):
    """Of the texts that are tokenised."""
    found = []
    encode = Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda self, text, *rest: found.append(len(text)) or encode(self, text, *rest)
    )
    return found


def test_an_enormous_line_goes_to_the_tokenizer_in_parts(lengths, tmp_path):
    (path := tmp_path / "a.txt").write_text(line := PROSE.replace("\n", " ") * 16)
    model = ternkit.load("default")
    ids = texts.read_windows(Input(path), model, 8).ids
    assert max(lengths) < 0.6 * len(line) and ids.tolist() == [*model.tokenizer.encode(line), 0]

    bites = list(scratch._chunks(Input(path)))
    words = tokenizers.pre_tokenizers.ByteLevel(False).pre_tokenize_str
    assert max(map(len, bites)) <= 1 << 16
    assert [word for chunk in bites[:2] for word, _ in words(chunk)] == [word for word, _ in words("".join(bites[:2]))]


def test_perplexity_reads_no_further_than_it_scores(lengths, tmp_path, run):
    (path := tmp_path / "a.txt").write_bytes(PROSE.encode() * 20 + b"\xff")
    (short := tmp_path / "b.txt").write_text(PROSE[:2000])
    assert len({run("perplexity", "default", text, "--context", 16, "--chunks", 2).out for text in (path, short)}) == 1
    assert sum(lengths) < 100_000
