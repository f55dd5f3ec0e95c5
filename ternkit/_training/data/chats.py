"""A language model's examples from conversations: their tokens, and which of them count in the loss."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np

from ternkit._base import about, lazy, notes, require
from ternkit._generate.chat import Chat
from ternkit._generate.language import Language
from ternkit._model import Model, language_of
from ternkit._text.input import Input
from ternkit._training.data.documents import contents, reading
from ternkit._training.data.examples import Conversations, Part
from ternkit._training.data.forms import Conversation
from ternkit._training.data.replies import Rendered, Renderer, Span, Transcript
from ternkit._training.data.texts import document_ids

# Conversations go to the template's process and to the tokenizer in groups, up to either of these sizes.
_GROUP = 128
_GROUP_CHARACTERS = 1 << 18
_FIRST_REPLIES = 8  # are rendered, and more only while they fit: the cost grows with the square of their number

_Placed = tuple[str, Conversation]
_Marked = tuple[Rendered, list[Part]]


def read_conversations(data: Input, model: Model, context: int) -> Conversations:
    """Reads conversations. Any texts among them are cut into examples in which every token counts."""
    with reading(data) as (advance, unused), ThreadPoolExecutor(1) as tokenizing:
        reader = _Reader(language_of(model), context, tokenizing)
        for place, content in contents(data, advance, unused):
            if isinstance(content, Conversation):
                reader.add(place, content)
            else:
                reader.add_text(document_ids(language_of(model), [(place, content)], data))
        reader.flush()
    reader.report(data)
    return Conversations([part for parts in reader.kept for part in parts], [len(parts) for parts in reader.kept])


class _Reader:
    def __init__(self, language: Language, context: int, tokenizing: Executor) -> None:
        self._language = language
        self._tokenizing = tokenizing
        self._context = context
        self._group: list[_Placed] = []
        self._characters = 0  # in the group
        self._last: Iterator[_Marked] = iter(())  # the group before, which is tokenised while this one is rendered
        self.kept: list[list[Part]] = []  # each conversation's examples
        self._count = 0
        self._cut = 0
        self._too_long = 0
        self._losses = Counter[str]()

    @lazy
    def _chat(self) -> Chat:
        return Chat(self._language)

    @lazy
    def _renderer(self) -> Renderer:
        return Renderer(self._chat)

    def add(self, place: str, conversation: Conversation) -> None:
        self._group.append((place, conversation))
        self._characters += sum(len(message["content"]) for message in conversation.messages)
        if len(self._group) >= _GROUP or self._characters >= _GROUP_CHARACTERS:
            self._next_group()

    def add_text(self, ids: np.ndarray) -> None:
        self.flush()
        windows = (ids[at : at + self._context + 1] for at in range(0, len(ids) - 1, self._context))
        self.kept += [[(window, np.ones(len(window), bool))] for window in windows]

    def flush(self) -> None:
        self._next_group()
        self._next_group()

    def _next_group(self) -> None:
        """Starts on the group that has been gathered, and keeps the examples of the one before."""
        started = self._marked(self._group, _FIRST_REPLIES) if self._group else iter(())
        for rendered, whole_parts in self._last:
            end = self._context + 1
            parts = [(ids[:end].copy(), counted[:end].copy()) for ids, counted in whole_parts if counted[1:end].any()]
            self._count += 1
            self._losses += rendered.losses
            if parts:
                self.kept.append(parts)
                self._cut += not rendered.is_whole or any(counted[end:].any() for _, counted in whole_parts)
            elif any(counted.any() for _, counted in whole_parts):
                self._too_long += 1
            else:
                self._losses["{} conversations have no assistant's message to learn, and are left out"] += 1
        self._last = started
        self._group = []
        self._characters = 0

    def report(self, data: Input) -> None:
        room = f"its first {self._context} tokens"
        require(self.kept or not self._too_long, f"{data}: the assistant says nothing in {room}; raise --context")
        require(self.kept, f"{data} holds no conversation with an assistant's message to learn, after some other")
        for loss, count in self._losses.items():
            notes.warning(f"Warning: in {data}, {loss.format(f'{count:,}')}.")
        of_all = f"of {self._count:,} conversations"
        if self._cut:
            notes.warning(f"{self._cut:,} {of_all} are cut to {self._context} tokens; --context sets that.")
        if self._too_long:
            reason = f"no reply begins within {self._context} tokens"
            notes.warning(f"{self._too_long:,} {of_all} are left out, as {reason}; --context sets that.")

    def _marked(self, group: list[_Placed], replies: int) -> Iterator[_Marked]:
        """Each conversation's examples, not yet cut, with every reply that may begin within the context."""
        results = self._rendered(group, replies)
        texts = [(transcript.text, transcript.spans) for rendered in results for transcript in rendered.transcripts]
        encoding = self._tokenizing.submit(self._language.tokenizer._encode_spans, texts)

        def finish() -> Iterator[_Marked]:
            encoded = iter(encoding.result())
            for (place, conversation), rendered in zip(group, results, strict=True):
                tokens = [(*next(encoded), transcript.lacks_stop) for transcript in rendered.transcripts]
                if rendered.is_whole or tokens[-1][1][-1][0] > self._context:  # where the last reply begins
                    with about(place):
                        parts = [self._part(*found) for found in tokens]
                    yield rendered, parts
                else:
                    yield from self._marked([(place, conversation)], 2 * replies)

        return finish()

    def _rendered(self, group: list[_Placed], replies: int) -> list[Rendered]:
        if self._language.has_template or not all(conversation.is_completion for _, conversation in group):
            return self._renderer.render(group, replies)
        texts = ([message["content"] for message in conversation.messages] for _, conversation in group)
        return [Rendered([Transcript(a + b, [(len(a), len(a + b))], lacks_stop=True)]) for a, b in texts]

    def _part(self, ids: list[int], spans: list[Span], lacks_stop: bool) -> Part:
        language = self._language
        opening = [] if ids[: len(language.opening)] == language.opening else language.opening  # as in `chat_ids`
        stops = self._chat.language.stop_ids if language.has_template else language.stop_ids
        whole = np.array(opening + ids + (stops[:1] if lacks_stop else []), np.int64)
        counted = np.zeros(len(whole), bool)
        for first, end in spans:
            counted[len(opening) + first : len(opening) + end] = True
        counted[len(opening) + len(ids) :] = True
        return language.runtime.known_ids(whole), counted
