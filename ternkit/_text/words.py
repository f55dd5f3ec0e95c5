"""Tokenising much text quickly, by tokenising each different word once.

Here a word ends before a space, after a lone line break, or where punctuation or a line break follows an ASCII letter
or digit: `f(x), y` is `f`, `(x`, `),` and ` y`. Most byte-level tokenizers never look across those boundaries, so a
text's ids are those of its words in turn. Text repeats its words, and looking one up is several times faster than
tokenising it.
"""

import re
import string
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

_SPACE_BOUNDARY = re.compile(r"(?<=\S)(?= )|(?<=\S\n)(?=\S)")
_MOST_CHARACTERS = 1 << 20  # of the words that are kept
# In the expressions of GPT-2, Llama 3, Qwen2 and Qwen3.5, a space only leads a match or lies among white space.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_EXPRESSIONS = {_GPT2} | {
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{word}+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    for word, letters in ((r"\p{L}", r"\p{L}"), (r"[\p{L}]", r"\p{L}"), (r"[\p{L}\p{M}]", r"\p{L}\p{M}"))
    for number in (r"\p{N}", r"\p{N}{1,3}")
}

Encoder = Callable[[list[str]], list[list[int]]]


def keeps_words_apart(rules: dict[str, Any]) -> bool:
    """Whether the tokenizer with this `tokenizer.json` is known never to look across the boundary of a word."""
    first = rules["pre_tokenizer"] or {}
    steps = first.get("pretokenizers", [first])
    return (
        rules["normalizer"] in (None, {"type": "NFC"})
        and not rules["model"].get("dropout")
        and not any(map(_reaches_out, rules["added_tokens"]))
        and all(step["type"] != "ByteLevel" for step in steps[:-1])  # after it, a space is a letter
        and any(map(_cuts_words, steps))
        and all(_cuts_words(step) or _is_local(step) for step in steps)
    )


def _reaches_out(token: dict[str, Any]) -> bool:
    """Whether an added token takes in, or depends on, anything beyond its word."""
    holds_boundary = _SPACE_BOUNDARY.search(f"a{token['content']}", 2)  # as it would after a letter
    return bool(holds_boundary or token["lstrip"] or token["rstrip"] or token["single_word"])


def _cuts_words(step: dict[str, Any]) -> bool:
    if step.get("type") == "Split":
        return step["pattern"].get("Regex") in _EXPRESSIONS and step["behavior"] == "Isolated" and not step["invert"]
    return _is_local(step) and step.get("use_regex", False)


def _is_local(step: dict[str, Any]) -> bool:
    """Whether a step of a pre-tokenizer treats the start of a text like any other place."""
    return step.get("type") == "Digits" or (step.get("type") == "ByteLevel" and not step["add_prefix_space"])


def _word_pattern(added_tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches one word. A mark that follows a letter within an added token, as in `<|im_start|>`, ends no word."""
    inside = {mark for token in added_tokens for mark in re.findall("(?s)(?<=[A-Za-z0-9]).", token)}
    ends = re.escape("".join(set(string.punctuation + " \t\r\n") - inside))
    return re.compile(
        rf"""\s*+                        # the white space before it
        (?: [^\sA-Za-z0-9]++             # punctuation, and all that is not ASCII
          | [A-Za-z0-9]++ (?![{ends}])   # letters and digits after which the word goes on
          | (?!\n\S) [^\S ] \s*+         # white space that begins with neither a space nor a lone line break
        )*+
        (?: [A-Za-z0-9]++ | \n )?        # its last letters and digits, or the lone line break
        """,
        re.VERBOSE,
    )


class WordCache:
    """Gives what `encode` gives, for a tokenizer that `keeps_words_apart`."""

    def __init__(self, encode: Encoder, added_tokens: Iterable[str]) -> None:
        self._encode = encode
        self._word = _word_pattern(added_tokens)
        self._known: dict[str, list[int]] = {}
        self._characters = 0

    def __call__(self, texts: list[str]) -> list[list[int]]:
        if self._characters > _MOST_CHARACTERS:
            self._known = {}
            self._characters = 0
        known = self._known
        split = [self._word.findall(text) for text in texts]
        new = list(set(chain.from_iterable(split)).difference(known))
        known.update(zip(new, self._encode(new), strict=True))
        self._characters += sum(map(len, new))
        return [list(chain.from_iterable(map(known.__getitem__, words))) for words in split]
