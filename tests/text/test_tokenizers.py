"""Faulty tokenizers, and streaming across characters."""

import json
import struct

import pytest

from fuzz_targets.tokenizer import BPE, DOCUMENTS, FRAME
from ternkit import TernkitError
from ternkit._base.records import write_addressed_record
from ternkit._text import nnvocab, open_tokenizer, pieces
from ternkit._text.tokenizer import TextStream


def streamed(tokenizer, ids, before=()):
    stream = TextStream(tokenizer, before)
    return "".join([*map(stream.push, ids), stream.rest()])


@pytest.mark.parametrize(
    "change",
    [
        {"post_processor": FRAME | {"special_tokens": {}}},  # Rust panics on encoding
        {"decoder": {"type": "Strip", "content": "a", "start": 0, "stop": 9}},  # and on decoding
        {"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "?"}},
    ],
)
def test_faults_that_show_only_in_use(change):
    tokenizer = open_tokenizer(json.dumps(DOCUMENTS[0] | change).encode())
    with pytest.raises(TernkitError, match="tokenizer fails on"):
        tokenizer.decode(tokenizer.encode("a b"))


def test_a_prompt_that_ends_in_byte_tokens_does_not_garble_the_next_character():
    bytes_ = [f"<0x{byte:02X}>" for byte in range(256)]
    built = pieces.sentencepiece_tokenizer(["<unk>", "▁", *bytes_], [0.0] * 258, [2, 1, *[6] * 256])
    tokenizer = open_tokenizer(built.to_str().encode())
    ids = tokenizer.encode("龘龘龘好")
    assert len(ids) == 13 and streamed(tokenizer, ids[10:], ids[:10]) == "好"


def test_a_long_run_of_tokens_that_straddle_characters():
    first, *rest = "好".encode()
    tokenizer = open_tokenizer(nnvocab.write_image("bpe", [*BPE[0], bytes([*rest, first])], []))
    assert streamed(tokenizer, [first, *[len(BPE[0])] * 20, *rest]) == "好" * 21


def test_bytes_that_make_no_character_are_not_held_back_for_ever():
    stream = TextStream(open_tokenizer(nnvocab.write_image("bpe", *BPE)))
    assert "".join(stream.push(0xFF) for _ in range(16)) == "\ufffd" * 16


def test_limits():
    fields = {"type": "bpe", "vocab": struct.pack("<Q", nnvocab.MAX_TOKENS + 1)}
    with pytest.raises(TernkitError, match="limit is 4,194,304"):
        open_tokenizer(b"NNVC\1\0\0\0" + write_addressed_record(fields, 8))
    with pytest.raises(TernkitError, match="limit of 1,024 characters"):
        pieces.sentencepiece_tokenizer(["a" * (pieces.MAX_PIECE + 1)], [0.0], [1])
    runs = ["a" * length for length in range(1, pieces.MAX_PIECE)]  # 0.5 MB, with 360 MB of merges
    with pytest.raises(TernkitError, match="merges pass the limit"):
        pieces.sentencepiece_tokenizer(runs, list(map(len, runs)), [1] * len(runs))
