"""Tokenizers and chat templates."""

from ternkit._text import nnvocab
from ternkit._text.tokenizer import HuggingFaceTokenizer, Tokenizer

__all__ = ["Tokenizer", "open_tokenizer"]


def open_tokenizer(data: bytes) -> Tokenizer:
    """The tokenizer that the bytes of a tokenizer.json or of a .nnvocab describe."""
    return nnvocab.open_image(data) if nnvocab.is_image(data) else HuggingFaceTokenizer(data)
