"""Renders conversations, and finds in the text what the assistant has to write.

A reply is learnt behind the very prompt that a chat would give the model. Most templates only ever append, so one text
holds all of a conversation's replies. Others write a turn differently once a later one follows, as Qwen3's drops its
thought, and then each such reply gets a text of its own.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from ternkit._base import about, shared_length
from ternkit._generate import calls
from ternkit._generate.chat import Chat, Terms
from ternkit._generate.reading import END_OF_THOUGHT, THOUGHT
from ternkit._text.template import Rendering
from ternkit._training.data.forms import Conversation
from ternkit._training.data.records import Fields

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
# Unicode keeps these out of texts, for the inner use of programs.
_OPENS = "\ufdd0\ufdd1"
_CLOSES = "\ufdd0\ufdd2"
_MARKS = re.compile(f"{_OPENS}|{_CLOSES}")
_UNFINISHED_MARKER = re.compile(r"<[^<>\s]*\Z")
_ENDING = 4  # characters by which the end of a prompt is recognised

Span = tuple[int, int]


@dataclass
class Transcript:
    text: str
    spans: list[Span]  # the characters to learn, in order
    lacks_stop: bool = False  # the last span ends the text, and a stop token has to follow


@dataclass
class Rendered:
    transcripts: list[Transcript] = field(default_factory=list)
    is_whole: bool = True  # false if later replies were not rendered
    losses: Counter[str] = field(default_factory=Counter)  # what cannot be learnt, as sentences with a {} for the count


class Renderer:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._template = chat.template
        self._has_tags = bool(_GENERATION_TAG.search(chat.template.source))
        tokenizer = chat.language.tokenizer
        spelt = {stop: tokenizer.decode([stop]) for stop in chat.language.stop_ids}
        stops = [re.escape(text) for stop, text in spelt.items() if stop in tokenizer.encode(text, False)]
        self._stop = re.compile("|".join(stops) or "(?!)")

    def render(self, conversations: list[tuple[str, Conversation]], most: int) -> list[Rendered]:
        """Renders conversations, which come with their places, as far as the first `most` replies to be learnt."""
        shown = [self._as_shown(conversation) for _, conversation in conversations]
        texts = self._template.render_many([one for each in shown for one in self._renderings(each, most)])
        results = []
        for (place, _), conversation in zip(conversations, shown, strict=True):
            with about(place):
                find = self._by_tags if self._has_tags else self._by_prompts
                results.append(find(conversation, most, texts))
        return results

    def _as_shown(self, conversation: Conversation) -> Conversation:
        """As in a chat, a template that has no form for calls gets them and the tools as plain text."""
        messages = conversation.messages
        if not calls.uses_tools(messages, conversation.tools) or self._chat._form(Terms()):
            return conversation
        plain = [dict(message) for message in calls.as_plain_text(messages, conversation.tools)]
        return Conversation(plain, conversation.learnt, [], conversation.variables)

    def _renderings(self, conversation: Conversation, most: int) -> Iterator[Rendering]:
        """What `_by_tags` or `_by_prompts` will need, in their order."""
        messages = conversation.messages
        tools = conversation.tools or None
        if not self._has_tags:
            for turn in _turns_to_learn(conversation)[:most]:
                yield Rendering(messages[:turn], True, tools, conversation.variables)
                yield Rendering(messages[: turn + 1], False, tools, conversation.variables)
            return
        variables = conversation.variables | {"generation_opens": _OPENS, "generation_closes": _CLOSES}
        yield Rendering(messages, False, tools, variables)
        if not all(conversation.learnt):
            yield from (Rendering(messages[: turn + 1], False, tools, variables) for turn in _turns(conversation))

    def _by_tags(self, conversation: Conversation, most: int, texts: Iterator[str]) -> Rendered:
        """The template itself says what to learn, with {% generation %}."""
        marked = next(texts)
        spans = []
        start = 0
        for number, mark in enumerate(_MARKS.finditer(marked)):
            at = mark.start() - number * len(_OPENS)
            if mark[0] == _OPENS:
                start = at
            else:
                spans.append((start, at))
        if not all(conversation.learnt):
            ends = [next(texts).count(_CLOSES) for _ in conversation.learnt]  # of each reply's spans
            replies = zip([0, *ends], ends, conversation.learnt, strict=False)
            spans = [span for first, end, learnt in replies if learnt for span in spans[first:end]]
        text = _MARKS.sub("", marked)
        rendered = Rendered([Transcript(text, spans)] if spans else [])
        if spans and not any(self._stop.search(text, *span) for span in spans):
            rendered.losses["the template's generation tags hold no stop token in {} conversations"] += 1
        return rendered

    def _by_prompts(self, conversation: Conversation, most: int, texts: Iterator[str]) -> Rendered:
        turns = _turns_to_learn(conversation)
        rendered = Rendered(is_whole=len(turns) <= most)
        first = conversation.messages[0]
        if first["role"] == "assistant" and conversation.learnt[0]:
            rendered.losses["{} replies open their conversations, with no prompt to learn them behind"] += 1
        replies = []
        for turn in turns[:most]:
            prompt = next(texts)
            reply = self._reply(conversation, turn, prompt, next(texts))
            replies.append((prompt, reply))
            if not all(part in reply for part in _thought_and_answer(conversation.messages[turn])):
                rendered.losses["the template drops or rewrites the reasoning or the words of {} replies"] += 1
        if replies and first["role"] == "system" and first["content"].strip() not in replies[0][0]:
            rendered.losses["the template drops or rewrites the system message of {} conversations"] += 1

        transcripts = rendered.transcripts
        for prompt, reply in reversed(replies):
            text = prompt + reply
            start = len(prompt)
            stop = self._stop.search(text, start)
            later = transcripts[0].text if transcripts else ""
            # Some turns end only where the next begins, as GLM's do with <|user|>.
            stop_in_later = stop or self._stop.match(later, len(text))
            if stop_in_later and later.startswith(text[: stop_in_later.end()]):
                transcripts[0].spans.insert(0, (start, stop_in_later.end()))
            else:
                transcripts.insert(0, Transcript(text, [(start, stop.end() if stop else len(text))], not stop))
        return rendered

    def _reply(self, conversation: Conversation, turn: int, prompt: str, finished: str) -> str:
        """What has to follow `prompt`, from the text of the conversation that is `finished` by that reply."""
        if finished.startswith(prompt):
            return finished[len(prompt) :]
        opens_thought = prompt.rstrip().endswith(THOUGHT)
        head = prompt.rstrip().removesuffix(THOUGHT)
        if opens_thought and finished.startswith(head):
            reply = finished[len(head) :]
        else:
            reply = finished[self._reply_start(conversation, turn, prompt, finished) :]
        if not opens_thought:
            return reply
        if END_OF_THOUGHT in reply:
            return reply.lstrip().removeprefix(THOUGHT).lstrip()
        thought, _ = _thought_and_answer(conversation.messages[turn])
        return f"{thought}\n{END_OF_THOUGHT}\n\n{reply.lstrip()}"

    def _reply_start(self, conversation: Conversation, turn: int, prompt: str, finished: str) -> int:
        """Where the reply begins in a text that does not begin with its prompt: where another reply would differ."""
        messages = [*conversation.messages[:turn], {"role": "assistant", "content": _OPENS}]
        other = self._template.render(messages, False, conversation.tools or None, conversation.variables)
        before = finished[: shared_length(list(finished), list(other))]
        ending = before.rfind(prompt[-_ENDING:])
        if ending >= 0 and before[ending + _ENDING :].strip() in ("", THOUGHT):
            return ending + _ENDING
        return len(_UNFINISHED_MARKER.sub("", before))


def _turns(conversation: Conversation) -> list[int]:
    """Where the assistant's messages are."""
    return [turn for turn, message in enumerate(conversation.messages) if message["role"] == "assistant"]


def _turns_to_learn(conversation: Conversation) -> list[int]:
    return [turn for turn, learnt in zip(_turns(conversation), conversation.learnt, strict=True) if learnt and turn]


def _thought_and_answer(message: Fields) -> tuple[str, str]:
    """A reply's reasoning, which has a field of its own or begins the content, and the rest."""
    thought, _, answer = message["content"].rpartition(END_OF_THOUGHT)
    thought = message.get("reasoning_content") or thought.strip().removeprefix(THOUGHT)
    return thought.strip(), answer.strip()
