"""Says on which texts an export's runtime will get other token ids than the source's tokenizer."""

import unicodedata
from collections.abc import Iterator

import numpy as np

from ternkit._base import shared_length
from ternkit._text import Tokenizer, open_tokenizer

_SAMPLED_TOKENS = 4096
_SHOWN = 4  # tokens
_QUOTED = 60  # characters; of a longer text, the message quotes the tokens that differ
_PLAIN = "It's 2026, and I'LL pay $1234567.89 (or 22/7) for camelCase/path.txt: return (w * h)  # 2048\r\n\nend "
_SCRIPTS = "Größe GRÖSSE ÉCOLE приветМир 東京で2026年 한국어 مرحبا नमस्ते 🙂👍🏽 ①²"
_INDENTED = "".join(f"if x:\n{' ' * width}y\n{chr(9) * (width // 8)}z" for width in range(1, 41))


def token_changes(source: bytes, exported: bytes, vocabulary: int) -> list[str]:
    """A sentence for each kind of text on which two tokenizers differ, with an example. b"" stands for no tokenizer."""
    if source == exported:
        return []
    if not exported:
        return ["the tokenizer is left out"]
    ours = open_tokenizer(source)
    theirs = open_tokenizer(exported)
    changes = []
    for kind, texts in _probes(ours, vocabulary):
        for text in texts:
            expected = ours.encode(text)
            actual = theirs.encode(text)
            if actual != expected:
                at = shared_length(actual, expected)
                place = text if len(text) <= _QUOTED else ours.decode(expected[max(at - 1, 0) : at + _SHOWN])
                ids = f"{actual[at : at + _SHOWN]}, not {expected[at : at + _SHOWN]}"
                changes.append(f"other ids for {kind}: in {place!r} the runtime gets {ids}")
                break
    return changes


def _probes(tokenizer: Tokenizer, vocabulary: int) -> Iterator[tuple[str, list[str]]]:
    """Kinds of text, each with its examples."""
    yield "plain text", [_PLAIN, _SCRIPTS]
    yield "text that begins with a space", [" a", "  a"]
    yield "indented text", [_INDENTED]
    yield "text that is not in Unicode's normal form", ["cafe\u0301", "\ufb01n"]
    added = {number: token for number, token in tokenizer._added_tokens().items() if number < vocabulary}
    yield "text beside an added token", [form % token for token in added.values() for form in ("a%sa", "a %s \na")]
    sample = np.random.default_rng(0).permutation(vocabulary)[:_SAMPLED_TOKENS].tolist()
    words = tokenizer.decode(number for number in sample if number not in added)
    yield "a sample of the vocabulary", [unicodedata.normalize("NFKC", words)]
