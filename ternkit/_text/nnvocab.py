"""neuralnet.cpp's two tokenizers, `bpe` and `char_bpe`, and the `.nnvocab` image that stores them."""

import heapq
import re
import struct
from collections.abc import Iterator, Sequence
from typing import Annotated

import msgspec

from ternkit._base import Cursor, Field, Record, TernkitError, about, from_json, require, sized, write_addressed_record
from ternkit._text.tokenizer import Tokenizer
from ternkit._weights import Text

_MAGIC = b"NNVC" + struct.pack("<I", 1)
_ABSENT = 2**64 - 1
MAX_TOKENS = 1 << 22
_ROLES = ("system", "user", "assistant")
_MARKERS = [*(f"<|{end}{role}|>" for role in _ROLES for end in ("", "end_of_")), "<think>", "</think>"]
_RESERVED = [f"<|{name}|>" for name in ("end_of_turn", "sep", "tool", "tool_result", "image", "audio", "video", "file")]
_CHAT_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end_of_{{ m.role }}|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_REPLACEMENT = "\ufffd".encode()


def is_image(data: bytes) -> bool:
    return data.startswith(_MAGIC[:4])


def write_image(kind: str, tokens: Sequence[bytes], merges: Sequence[int]) -> bytes:
    """The bytes of a .nnvocab. `merges` are flat triples of left, right and result."""
    vocabulary = struct.pack("<Q", len(tokens)) + b"".join(sized("Q", token) for token in tokens)
    fields: dict[str, Field] = {"type": kind, "vocab": vocabulary, "merges": merges}
    return _MAGIC + write_addressed_record(fields, len(_MAGIC))


def open_image(image: bytes) -> Tokenizer:
    require(image.startswith(_MAGIC), "the tokenizer's version is not supported")
    record = Record(image, len(_MAGIC))
    kind = record.string("type")
    require(kind in _KINDS, f"tokenizers of type {kind!r} are not supported, only bpe and char_bpe")
    cursor = Cursor(record.blob("vocab"))
    (count,) = cursor.unpack("Q")
    require(count <= MAX_TOKENS, f"the tokenizer claims {count:,} tokens, and the limit is {MAX_TOKENS:,}")
    tokens = [bytes(cursor.sized("Q")) for _ in range(count)]
    return _KINDS[kind](tokens, record.array("merges"), record.array("markers"))


_Id = Annotated[int, msgspec.Meta(ge=0, lt=MAX_TOKENS)]


class _Json(msgspec.Struct):
    type: str
    vocab: dict[_Id, str] = {}
    merges: list[tuple[_Id, _Id, _Id]] = []


def image_from_json(data: bytes) -> bytes:
    """Converts a tokenizer from the JSON of file versions 4 and 5 to a .nnvocab image."""
    with about("the tokenizer cannot be read"):
        old = from_json(data, _Json)
        kind = old.type.removesuffix("_tokenizer")
        require(kind in _KINDS, f"type {old.type[:80]!r} is not supported, only bpe and char_bpe")
        count = max(old.vocab, default=-1) + 1
        require(count <= 2 * len(old.vocab), "most of its ids have no token")
        plain = len(CharBpe.silent) if kind == "char_bpe" else 0  # the others are in hexadecimal
        texts = (old.vocab.get(token, "") for token in range(count))
        try:
            tokens = [text.encode() if token < plain else bytes.fromhex(text) for token, text in enumerate(texts)]
        except ValueError as error:
            raise TernkitError(str(error)) from None
    return write_image(kind, tokens, [token for merge in old.merges for token in merge])


class _Bpe(Tokenizer):
    chunks: re.Pattern[str]  # the runs of text that no merge crosses
    first_byte: int  # the id of byte 0
    bos: int
    silent: Sequence[int] = ()  # tokens that decode to nothing

    def __init__(self, tokens: list[bytes], merges: list[int], markers: list[int]) -> None:
        require(len(tokens) >= max(self.first_byte + 256, self.bos + 2), "damaged: the tokenizer lacks its byte tokens")
        require(len(merges) % 3 == 0 and max(merges, default=0) < len(tokens), "damaged: a merge names no token")
        require(all(m < len(tokens) or m == _ABSENT for m in markers), "damaged: a marker names no token")
        self._tokens = tokens
        self._ids = {token: index for index, token in reversed(list(enumerate(tokens)))}
        self._merges: dict[tuple[int, int], tuple[int, int]] = {}  # pair to rank and result
        for rank in range(0, len(merges), 3):
            self._merges.setdefault((merges[rank], merges[rank + 1]), (rank, merges[rank + 2]))

        # As on loading in neuralnet.cpp, special tokens that it lacks are appended.
        self._special = {name: token for name, token in zip(_MARKERS, markers, strict=False) if token != _ABSENT}
        for name in _RESERVED if markers else _MARKERS + _RESERVED:
            self._special[name] = self._ids.get(name.encode(), len(tokens))
            if self._special[name] == len(tokens):
                tokens.append(name.encode())
        if _MARKERS[0] not in self._special:
            self._special = {}
        whole = "|".join(map(re.escape, self._special or self.whole_chunks()))
        self._cuts = re.compile(f"({whole or '(?!)'})")  # with no such strings, it matches nowhere

    def whole_chunks(self) -> list[str]:
        """Strings that are chunks of their own even where they are no single tokens."""
        return []

    def symbols(self, chunk: str) -> list[int]:
        return [self.first_byte + byte for byte in chunk.encode()]

    def _encode(self, text: str, special_tokens: bool) -> list[int]:
        ids: list[int] = []
        known = {name: [token] for name, token in self._special.items()}
        for index, piece in enumerate(self._cuts.split(text)):
            for chunk in [piece] if index % 2 else self.split(piece):  # the odd pieces are what `_cuts` matched
                if chunk not in known:
                    known[chunk] = list(self._merged(self.symbols(chunk)))
                ids += known[chunk]
        return ids

    def split(self, text: str) -> list[str]:
        return self.chunks.findall(text)

    def _merged(self, symbols: list[int]) -> Iterator[int]:
        """Merges the lowest-ranked pair, leftmost first, until none is left. A heap keeps long runs quick."""
        count = len(symbols)
        after = list(range(1, count + 1))  # with `before`, a linked list of the symbols that are left
        before = list(range(-1, count - 1))

        def merge_at(i: int) -> tuple[int, int] | None:
            return self._merges.get((symbols[i], symbols[after[i]])) if i >= 0 and after[i] < count else None

        heap = [(merge, i) for i in range(count) if (merge := merge_at(i))]
        heapq.heapify(heap)
        while heap:
            merge, i = heapq.heappop(heap)
            if merge != merge_at(i):
                continue
            symbols[i] = merge[1]
            symbols[after[i]] = -1
            after[i] = after[after[i]]
            if after[i] < count:
                before[after[i]] = i
            for neighbour in (before[i], i):
                if merge := merge_at(neighbour):
                    heapq.heappush(heap, (merge, neighbour))
        return (symbol for symbol in symbols if symbol >= 0)

    def _decode(self, ids: list[int], special_tokens: bool) -> str:
        skipped = {*self.silent} if special_tokens else {*self.silent, self.bos, self.bos + 1, *self._special.values()}
        kept = (token for token in ids if token not in skipped)
        pieces = (self._tokens[token] if token < len(self._tokens) else _REPLACEMENT for token in kept)
        return b"".join(pieces).decode(errors="replace")

    def _prompt(self, text: str) -> list[int]:
        return [self.bos, *self.encode(text)]

    def _conventions(self, vocabulary: int) -> Text:
        markers = [self._special.get(name, vocabulary) for name in _MARKERS[: 2 * len(_ROLES)]]
        if max(markers) >= vocabulary:  # appended on loading, so the model has never seen them
            return Text(stop_ids=(self.bos + 1,))
        return Text(chat_template=_CHAT_TEMPLATE, stop_ids=(self.bos + 1, markers[-1]))


class ByteBpe(_Bpe):
    # Underscores match nothing, and neuralnet.cpp drops them.
    chunks = re.compile(r"'(?:s|t|re|ve|m|ll|d)| ?[A-Za-z]+| ?[0-9]+|[^\s\w]+|\s+", re.ASCII)
    first_byte = 0
    bos = 256

    def whole_chunks(self) -> list[str]:
        return [name for name in _MARKERS + _RESERVED if name.startswith("<|")]


class CharBpe(_Bpe):
    chunks = re.compile(r"\s*(?:[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff]+|[A-Za-z0-9]+|\S)", re.ASCII)
    first_byte = 4
    bos = 2
    silent = range(4)  # pad, unk, BOS, EOS
    _UNKNOWN = 1

    def split(self, text: str) -> list[str]:
        return super().split(text.rstrip(" \t\n\r\f\v"))  # it matches nothing, slowly

    def symbols(self, chunk: str) -> list[int]:
        return [self.first_byte + ord(c) if c.isascii() else self._ids.get(c.encode(), self._UNKNOWN) for c in chunk]


_KINDS: dict[str, type[_Bpe]] = {"bpe": ByteBpe, "char_bpe": CharBpe}
