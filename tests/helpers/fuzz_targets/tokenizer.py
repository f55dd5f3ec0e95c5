"""Tokenizers: `.nnvocab` images, the JSON of files before version 6, SentencePiece's pieces, and `tokenizer.json`.

The first byte tells the last three apart.
"""

import contextlib
import json
import struct

from mutations import EDGES, changed
from ternkit import TernkitError
from ternkit._base.records import Record, sized, write_addressed_record
from ternkit._base.validation import from_json
from ternkit._text import nnvocab, open_tokenizer
from ternkit._text.pieces import frame_tokenizer, sentencepiece_tokenizer
from ternkit._text.tokenizer import TextStream

OLD = b"O"
PIECES = b"P"
JSON = b"J"
TEXTS = ["", "ab aab  it's 12_3\n", "<|user|>你好 é<s>😀[x] "]
BYTES = [bytes([byte]) for byte in range(256)]
BPE = [*BYTES, b"<bos>", b"<eos>", b"ab", b"aab"], [97, 98, 258, 97, 258, 259]
CHAR_BPE = (
    [b"<pad>", b"<unk>", b"<bos>", b"<eos>", *BYTES, *(c.encode() for c in ("你", "好", "你好"))],
    [260, 261, 262],
)
Pieces = tuple[list[tuple[str, float, int]], bool, bool, int | None, int | None]

ADDED = {"id": 0, "content": "<s>", "special": True}
ADDED |= dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"}
FRAME = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
    "pair": [],
    "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
}
VOCABULARY = {token: number for number, token in enumerate(["<s>", "a", "b", "ab", "##b", "Ġ", "▁", "<0xC3>"])}
DOCUMENTS = [
    {
        "added_tokens": [ADDED],
        "pre_tokenizer": BYTE_LEVEL,
        "post_processor": FRAME,
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": VOCABULARY, "merges": [["a", "b"]], "continuing_subword_prefix": None},
    },
    {
        "normalizer": {"type": "Replace", "pattern": {"Regex": " +"}, "content": " "},
        "pre_tokenizer": METASPACE,
        "decoder": {"type": "Strip", "content": "▁", "start": 1, "stop": 0},
        "model": {"type": "Unigram", "unk_id": 0, "vocab": [[token, -1.0] for token in VOCABULARY]},
    },
    {
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "pre_tokenizer": {"type": "Split", "pattern": {"Regex": r"\s"}, "behavior": "Removed", "invert": False},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {"type": "WordPiece", "vocab": VOCABULARY, "unk_token": "<s>", "continuing_subword_prefix": "##"}
        | {"max_input_chars_per_word": 9},
    },
]


def seeds(folder):
    vocabulary = {str(i): token.decode() if i < 4 else token.hex() for i, token in enumerate(CHAR_BPE[0])}
    old = {"type": "char_bpe_tokenizer", "vocab": vocabulary, "merges": [CHAR_BPE[1]]}
    pieces = [["<unk>", 0, 2], ["<s>", 0, 3], ["[x]", 0, 4], ["<0xC3>", 0, 6], ["<0xA9>", 0, 6]]
    pieces += [[piece, -len(piece), 1] for piece in ("▁", "a", "b", "ab", "▁a", "▁aab")]
    return [
        nnvocab.write_image("bpe", *BPE),
        nnvocab.write_image("char_bpe", *CHAR_BPE),
        OLD + json.dumps(old).encode(),
        *(PIECES + json.dumps([pieces, True, unigram, 1, None]).encode() for unigram in (False, True)),
        *(JSON + json.dumps(document).encode() for document in DOCUMENTS),
    ]


def stored(data):
    """As a model file holds it."""
    kind = data[:1]
    rest = data[1:]
    if kind == PIECES:
        rows, dummy_prefix, unigram, first, last = from_json(rest, Pieces)
        columns = ([row[column] for row in rows] for column in range(3))
        built = sentencepiece_tokenizer(*columns, dummy_prefix=dummy_prefix, unigram=unigram)
        frame_tokenizer(built, first, last)
        return built.to_str().encode()
    return nnvocab.image_from_json(rest) if kind == OLD else rest if kind == JSON else data


def check(data, folder):
    tokenizer = open_tokenizer(stored(data))
    tokenizer._conventions(300)
    tokenizer._opening()
    for ids in [*map(tokenizer._prompt, TEXTS), [*range(9), 200, 259, 270, (1 << 32) - 1]]:
        assert all(0 <= token < 1 << 32 for token in ids)
        tokenizer.decode(ids).encode()
        stream = TextStream(tokenizer, ids[:2])
        "".join([*map(stream.push, ids[2:]), stream.rest()]).encode()


def mutate(data, rng):
    with contextlib.suppress(TernkitError, ValueError, RecursionError):
        if nnvocab.is_image(data):
            return with_field(Record(data, 8), rng)
        return data[:1] + json.dumps(changed(json.loads(data[1:]), rng)).encode()
    return data


def with_field(record, rng):
    fields = {"type": record.blob("type"), "vocab": record.blob("vocab")}
    fields |= {key: record.array(key) for key in ("merges", "markers")}
    numbers = [rng.choice([rng.randrange(270), rng.randrange(270), rng.choice(EDGES)]) for _ in range(8)]
    match rng.randrange(4):
        case 0:
            fields["merges"] += rng.choice([numbers[:3], rng.choices([32, 97, 98, 258, 259], k=3)])
        case 1:
            fields["markers"] = [rng.choice([number % 260, (1 << 64) - 1]) for number in numbers[:7]] + numbers[7:]
        case 2:
            token = rng.choice([b"", b"<|system|>", b"<|sep|>", "é".encode(), b"\xff"])
            count = (int.from_bytes(fields["vocab"][:8], "little") + 1) % (1 << 64)
            fields["vocab"] = struct.pack("<Q", count) + fields["vocab"][8:] + sized("Q", token)
        case _:
            fields["type"] = rng.choice(["bpe", "char_bpe"])
    return b"NNVC\1\0\0\0" + write_addressed_record(fields, 8)
