"""The text side of a model: from texts and conversations to checked ids, and which ids end a reply."""

import copy
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ternkit._base import TernkitError, about, lazy, require
from ternkit._plugins.formats import require_extra
from ternkit._runtime.runtime import Runtime
from ternkit._text import Tokenizer, open_tokenizer
from ternkit._weights import Text

if TYPE_CHECKING:
    from ternkit._generate.grammar import Vocabulary
    from ternkit._text.template import ChatTemplate

# A longer text is refused without being tokenized, which takes a hundred times its size in memory.
CHARACTERS_A_TOKEN = 32  # of the context; no real text averages more
MAX_PROMPT = 1 << 23  # characters, whatever the context

Prompt = str | Sequence[int]


class ContextError(TernkitError):
    """A text is too long for the context."""


class Language:
    """A model's tokenizer, chat template and stop ids. Each is made on first use, so a classifier can have one too."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._text = runtime.source.text
        self._chat_template: str | None = None  # in a chat: the template whose ends of turns also stop a reply

    def for_chat(self, override: str | None) -> "Language":
        """A copy that also stops where a turn ends, in the template `override` or else in the model's own."""
        if (override or self._text.chat_template) == self._chat_template:
            return self
        language = copy.copy(self)
        for derived in ("stop_ids", "vocabulary"):
            vars(language).pop(derived, None)
        language._chat_template = override or self._text.chat_template
        return language

    @lazy
    def tokenizer(self) -> Tokenizer:
        require(self.runtime.network.takes_tokens, "this model is a classifier: it takes features, not text")
        require(
            self._text.tokenizer,
            "this model has no tokenizer, so it takes no text; convert it from a source that has one",
        )
        return open_tokenizer(self._text.tokenizer)

    @lazy
    def _conventions(self) -> Text:
        return self.tokenizer._conventions(self.runtime.language_model.vocabulary)

    @lazy
    def opening(self) -> list[int]:
        """What goes before a prompt: a BOS, or nothing."""
        return self.tokenizer._opening()

    @lazy
    def stop_ids(self) -> list[int]:
        known = [*self._text.stop_ids, *self._conventions.stop_ids]
        ends = self.tokenizer._turn_ends(self._chat_template, self._text.special_tokens)
        return known + [token for token in ends if token not in known]

    @lazy
    def vocabulary(self) -> "Vocabulary":
        return self.spelling(())

    def spelling(self, markers: Collection[int]) -> "Vocabulary":
        """A vocabulary in which a grammar may also spell its text with these special tokens."""
        require_extra("serve", "a JSON schema or a tool", "llguidance")
        from ternkit._generate.grammar import Vocabulary

        size = self.runtime.language_model.vocabulary
        return Vocabulary(self.tokenizer, self._text.tokenizer, size, self.stop_ids, markers)

    @property
    def has_template(self) -> bool:
        return bool(self._text.chat_template or self._conventions.chat_template)

    def template(self, override: str | None = None) -> "ChatTemplate":
        from ternkit._text.template import ChatTemplate  # psutil would slow every start

        require(override is None or override.strip(), "the chat template is empty")
        source = override or self._text.chat_template or self._conventions.chat_template
        if not source:
            raise TernkitError(
                "this model has no chat template; name a chat model, give a --template, or use `ternkit generate`"
            )
        return ChatTemplate(source, self._text.special_tokens)

    def prompt_ids(self, text: str) -> list[int]:
        """The ids of a text that is to be continued."""
        return self.tokenizer._prompt(text)

    def chat_ids(self, rendered: str) -> list[int]:
        """The ids of a template's output. The opening goes first, unless the template has put it there."""
        ids = self.tokenizer.encode(rendered, False)
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids

    def checked(self, prompt: Prompt, encode: Callable[[str], list[int]], context: int | None = None) -> np.ndarray:
        """Ids that the runtime can take, from ids or from a text. `context` may be less than the model's."""
        if isinstance(prompt, bytes | bytearray | memoryview):
            raise TypeError("a text must be a string or token ids, not bytes")
        room = (
            f"the context of {context}" if context else f"the model's context of {self.runtime.language_model.context}"
        )
        context = context or self.runtime.language_model.context
        if isinstance(prompt, str):
            if len(prompt) > min(CHARACTERS_A_TOKEN * context, MAX_PROMPT):
                raise ContextError(f"{len(prompt)} characters do not fit {room} tokens; shorten the input")
            prompt = encode(prompt)
        if len(prompt) > context:
            raise ContextError(f"{len(prompt)} tokens do not fit {room}; shorten the input")
        require(len(prompt), "the text is empty, and this model has no token to start from")
        return self.runtime.checked_ids(prompt)

    def to_embed(self, texts: Iterable[Prompt]) -> list[np.ndarray]:
        """Checked ids for each text, with all that the tokenizer puts around one."""
        sequences = []
        for number, text in enumerate(texts, 1):
            with about(f"text {number}"):
                sequences.append(self.checked(text, lambda words: self.tokenizer.encode(words)))
        return sequences
