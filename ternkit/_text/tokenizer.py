"""The tokenizer interface, Hugging Face's tokenizers behind it, and streaming in whole characters."""

import json
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import TypeVar

from ternkit._base import TernkitError, lazy, require, shared_length
from ternkit._text.turns import turn_end_ids
from ternkit._text.words import Encoder, WordCache, keeps_words_apart
from ternkit._weights import Text

_UNFINISHED = "\ufffd"  # what bytes decode to that are no whole character
_BAD_ID = "token ids must be non-negative 32-bit integers"
_BAD_TEXT = "the model's tokenizer fails on this text"
_T = TypeVar("_T")
_Spans = list[tuple[int, int]]  # starts and ends, in characters or in tokens


class Tokenizer(ABC):
    """Turns text into token ids, and back."""

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        """The ids of `text`. With `special_tokens`, they include what goes around a text, such as a leading BOS."""
        try:
            str.encode(text)  # a TypeError for anything else
        except UnicodeEncodeError as error:
            raise TernkitError(f"the text is not valid Unicode at character {error.start}") from None
        return self._encode(text, special_tokens)

    def decode(self, ids: Iterable[int], special_tokens: bool = True) -> str:
        """The text of `ids`. Without `special_tokens`, those are left out."""
        try:
            numbers = [float(token) for token in ids]  # exact for 32 bits
        except (ValueError, OverflowError):
            raise TernkitError(_BAD_ID) from None
        require(all(number.is_integer() and 0 <= number < 1 << 32 for number in numbers), _BAD_ID)
        return self._decode([int(number) for number in numbers], special_tokens)

    @abstractmethod
    def _encode(self, text: str, special_tokens: bool) -> list[int]: ...

    @abstractmethod
    def _decode(self, ids: list[int], special_tokens: bool) -> str: ...

    def _encode_many(self, texts: list[str]) -> list[list[int]]:
        """The ids of each text, without special tokens."""
        return [self.encode(text, False) for text in texts]

    def _encode_spans(self, texts: list[tuple[str, _Spans]]) -> list[tuple[list[int], _Spans]]:
        """Like `_encode_many`, and for spans of each text's characters, the spans of the tokens that overlap them."""
        results = []
        for text, spans in texts:
            ids = self.encode(text, False)
            starts = [shared_length(ids, self.encode(text[:start], False)) for start, _ in spans]
            ends = [len(self.encode(text[:end], False)) for _, end in spans]
            results.append((ids, list(zip(starts, ends, strict=True))))
        return results

    def _prompt(self, text: str) -> list[int]:
        """The ids that generation starts from."""
        return self.encode(text)

    def _opening(self) -> list[int]:
        """What `_prompt` puts before a text: a BOS, or nothing."""
        plain = self.encode("a", False)
        framed = self._prompt("a")
        return framed[: framed.index(plain[0])] if plain and plain[0] in framed else []

    def _conventions(self, vocabulary: int) -> Text:
        """The chat template and stop ids that go with this kind of tokenizer, whatever the file says."""
        return Text()

    def _turn_ends(self, template: str | None, special_tokens: Mapping[str, str]) -> list[int]:
        """The special tokens with which a chat template ends the assistant's turns."""
        return []

    def _added_tokens(self) -> dict[int, str]:
        """By id, the tokens that are found in a text before it is split."""
        return {}


def from_library(complaint: str, call: Callable[[], _T]) -> _T:
    """Calls `tokenizers`, and makes a TernkitError of its plain Exception or of a Rust panic, whose class it hides."""
    try:
        return call()
    except BaseException as error:
        if type(error) not in (Exception, ValueError) and type(error).__name__ != "PanicException":
            raise
        reason = str(error).partition("\n")[0][:200]
        raise TernkitError(f"{complaint}: {reason}") from None


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, data: bytes) -> None:
        import tokenizers

        self._inner = from_library("the tokenizer cannot be read", lambda: tokenizers.Tokenizer.from_buffer(data))
        self._inner.no_truncation()
        self._inner.no_padding()

    def _encode(self, text: str, special_tokens: bool) -> list[int]:
        return from_library(_BAD_TEXT, lambda: self._inner.encode(text, add_special_tokens=special_tokens).ids)

    def _encode_many(self, texts: list[str]) -> list[list[int]]:
        return self._bulk_encoder(texts)

    @lazy
    def _bulk_encoder(self) -> Encoder:
        by_words = keeps_words_apart(json.loads(self._inner.to_str()))
        return WordCache(self._encode_batch, self._added_tokens().values()) if by_words else self._encode_batch

    def _encode_batch(self, texts: list[str]) -> list[list[int]]:
        encodings = from_library(_BAD_TEXT, lambda: self._inner.encode_batch_fast(texts, add_special_tokens=False))
        return [encoding.ids for encoding in encodings]

    def _encode_spans(self, texts: list[tuple[str, _Spans]]) -> list[tuple[list[int], _Spans]]:
        plain = [text for text, _ in texts]
        encodings = from_library(_BAD_TEXT, lambda: self._inner.encode_batch(plain, add_special_tokens=False))
        results = []
        for encoding, (_, spans) in zip(encodings, texts, strict=True):
            offsets = encoding.offsets
            starts = [bisect_right(offsets, start, key=itemgetter(1)) for start, _ in spans]
            ends = [bisect_left(offsets, end, key=itemgetter(0)) for _, end in spans]
            results.append((encoding.ids, list(zip(starts, ends, strict=True))))
        return results

    def _decode(self, ids: list[int], special_tokens: bool) -> str:
        complaint = "the model's tokenizer fails on these ids"
        return from_library(complaint, lambda: self._inner.decode(ids, skip_special_tokens=not special_tokens))

    def _turn_ends(self, template: str | None, special_tokens: Mapping[str, str]) -> list[int]:
        return turn_end_ids(self._inner, template, special_tokens)

    def _added_tokens(self) -> dict[int, str]:
        return {number: token.content for number, token in sorted(self._inner.get_added_tokens_decoder().items())}


class TextStream:
    """Turns tokens into text as they come, holding back the bytes of an unfinished character."""

    _LONGEST_WAIT = 8  # bytes that are no character, or tokens that give no text; a character has four bytes at most

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        # A token's text can depend on those before it, by a leading space for one.
        self._shown = [int(token) for token in before[-self._LONGEST_WAIT :]]
        self._waiting: list[int] = []
        while self._shown and self._text(self._shown).startswith(_UNFINISHED):
            del self._shown[0]  # the end of a character would spoil all byte tokens after it

    def push(self, token: int) -> str:
        self._waiting.append(token)
        text = self.rest()
        if not text:
            del self._waiting[self._LONGEST_WAIT :]  # or a long run of special tokens would take quadratic time
            return ""
        if text.endswith(_UNFINISHED) and text.count(_UNFINISHED) < self._LONGEST_WAIT:
            return ""
        self._shown = self._waiting
        self._waiting = []
        return text

    def rest(self) -> str:
        """The text of the tokens that are held back."""
        shown = self._text(self._shown)
        whole = self._text(self._shown + self._waiting)
        return whole[len(shown) :] if whole.startswith(shown) else self._text(self._waiting)

    def _text(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, special_tokens=False)
