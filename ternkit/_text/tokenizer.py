"""The tokenizer interface, Hugging Face's tokenizers behind it, and streaming in whole characters."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from ternkit._errors import TernkitError, require
from ternkit._source import Text


class Tokenizer(ABC):
    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        """With `special_tokens`, adds what the tokenizer puts around a text, such as a leading BOS."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise TernkitError(f"the text is not valid Unicode at character {error.start}") from None
        return self._encode(text, special_tokens)

    def decode(self, ids: Iterable[int], special_tokens: bool = True) -> str:
        """Without `special_tokens`, leaves those out."""
        numbers = [int(token) for token in ids]
        require(all(0 <= token < 1 << 32 for token in numbers), "token ids must be non-negative 32-bit numbers")
        return self._decode(numbers, special_tokens)

    @abstractmethod
    def _encode(self, text: str, special_tokens: bool) -> list[int]: ...

    @abstractmethod
    def _decode(self, ids: list[int], special_tokens: bool) -> str: ...

    def _prompt(self, text: str) -> list[int]:
        """The ids that generation starts from."""
        return self.encode(text)

    def _opening(self) -> list[int]:
        """What `_prompt` puts before a text: a BOS, or nothing."""
        plain, framed = self.encode("a", False), self._prompt("a")
        return framed[: framed.index(plain[0])] if plain else []

    def _conventions(self, vocabulary: int) -> Text:
        """The chat template and stop ids that go with this kind of tokenizer, whatever the file says."""
        return Text()


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, data: bytes) -> None:
        import tokenizers

        try:
            self._inner = tokenizers.Tokenizer.from_buffer(data)
        except Exception as error:  # the library raises nothing narrower
            raise TernkitError(f"the tokenizer cannot be read: {error}") from None
        self._inner.no_truncation()
        self._inner.no_padding()

    def _encode(self, text: str, special_tokens: bool) -> list[int]:
        return self._inner.encode(text, add_special_tokens=special_tokens).ids

    def _decode(self, ids: list[int], special_tokens: bool) -> str:
        return self._inner.decode(ids, skip_special_tokens=not special_tokens)


class TextStream:
    """Turns tokens into text as they come, holding back the bytes of an unfinished character."""

    _LONGEST_WAIT = 8  # tokens; bytes that make no character by then never will

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        # A token's text can depend on those before it, by a leading space for one.
        self._shown = [int(token) for token in before[-self._LONGEST_WAIT :]]
        self._waiting: list[int] = []

    def push(self, token: int) -> str:
        self._waiting.append(token)
        text = self.rest()
        if not text or (text.endswith("\ufffd") and len(self._waiting) % self._LONGEST_WAIT):
            return ""
        self._shown, self._waiting = self._waiting, []
        return text

    def rest(self) -> str:
        shown, whole = (
            self._tokenizer.decode(ids, special_tokens=False) for ids in (self._shown, self._shown + self._waiting)
        )
        return (
            whole[len(shown) :]
            if whole.startswith(shown)
            else self._tokenizer.decode(self._waiting, special_tokens=False)
        )
