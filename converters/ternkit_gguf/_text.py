"""Rebuilds a file's tokenizer, chat template and stop ids."""

import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import msgspec
from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from ternkit.plugin import TernkitError, Text, frame_tokenizer, require, sentencepiece_tokenizer, turn_end_ids
from ternkit_gguf._architectures import LLAMA, Architecture
from ternkit_gguf._container import open_container
from ternkit_gguf._keys import keys_under
from ternkit_gguf._pretokenizers import DEFAULT, KNOWN, in_llama_cpp

PREFIX = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"
STOP_IDS = "ternkit.stop_ids"
ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
BYTE_LEVEL = "gpt2"
SENTENCEPIECE = "llama"
NO_TOKENIZER = "no_vocab"
NAME = "general.name"
SPACE = "\u2581"  # SentencePiece's mark for one
ADDED_SCORE = -1000.0  # llama.cpp's converter gives it to the tokens that were added to a SentencePiece model
# Where the model's name matches, llama.cpp drops the white space after each added token but these.
_PHI3 = re.compile("phi-?3", re.IGNORECASE)
PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")

# GGUF has one EOS, which in a chat model is the end of a turn. llama.cpp knows the end of a text by its name.
_TEXT_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
_MATCHED_FIRST = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
# For a file that does not name its pre-tokenizer: a token, and its id, that only one family has.
_LANDMARKS = {"llama-bpe": ("<|begin_of_text|>", 128000), "qwen2": ("<|endoftext|>", 151643)}
# The published 2B4T file has a template that the model was never trained on.
_WRONG_TEMPLATE = "BITNETAssistant"
_BITNET_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}Assistant: {% endif %}"
)


class _Keys(msgspec.Struct):
    model: str = NO_TOKENIZER
    pre: str = DEFAULT
    tokens: list[str] = []
    token_type: list[int] = []
    merges: list[str] = []
    scores: list[float] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True


class _Chat(msgspec.Struct):
    general_name: str = ""
    tokenizer_chat_template: str | None = None
    ternkit_stop_ids: list[Annotated[int, msgspec.Meta(ge=0)]] = []


class TextReader:
    """Reads the tokenizer's keys. `remarks` fills with what the user should know."""

    def __init__(self, metadata: Mapping[str, Any], architecture: Architecture, vocabulary: int) -> None:
        self._keys = keys_under(metadata, PREFIX, _Keys)
        self._chat = keys_under(metadata, "", _Chat)
        self._architecture = architecture
        self._vocabulary = vocabulary
        self.remarks: list[str] = []

    def text(self) -> Text:
        tokenizer = self.tokenizer()
        template = self._chat.tokenizer_chat_template
        if template and _WRONG_TEMPLATE in template:
            self.remarks.append("The file's chat template is not the one that BitNet was trained on; it is replaced.")
            template = _BITNET_TEMPLATE
        stops = [*self._chat.ternkit_stop_ids, *map(self.token_id, ("eos", "eot", "eom"))]
        special = {}
        if tokenizer:
            ids = {role: self.token_id(key) for role, key in ROLES.items()}
            special = {role: self._keys.tokens[token] for role, token in ids.items() if token is not None}
            added = tokenizer.get_added_tokens_decoder()
            ends = turn_end_ids(tokenizer, template, special)
            # Some files type the end of a turn as ordinary text. llama.cpp overrules that too.
            unmarked = [tokenizer.id_to_token(token) for token in ends if token not in added]
            tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in unmarked])
            stops += ends
            if not self._chat.ternkit_stop_ids:  # which would be all of them
                stops += [number for number, token in added.items() if token.special and token.content in _TEXT_ENDS]
        stop_ids = tuple(dict.fromkeys(token for token in stops if token is not None and token < self._vocabulary))
        return Text(tokenizer.to_str().encode() if tokenizer else b"", template, special, stop_ids)

    def token_id(self, role: str) -> int | None:
        """The id of a special token such as "bos", or None. Converters write -1, unsigned, for one that is absent."""
        token = getattr(self._keys, f"{role}_token_id")
        if token is None and self._keys.model == SENTENCEPIECE:
            token = {"unknown": 0, "bos": 1, "eos": 2}.get(role)
        return token if token is not None and 0 <= token < self._vocabulary else None

    def llama_cpp_departure(self, text: str) -> str | None:
        """Why llama.cpp is known to split `text` otherwise than the original tokenizer, NFC apart; or None."""
        ours, theirs = self._both_tokenizers
        if not (ours and theirs):
            return None
        if isinstance(ours.normalizer, normalizers.NFC):
            text = ours.normalizer.normalize_str(text)
        if ours.encode(text).ids == theirs.encode(text).ids:
            return None
        if self._keys.model == BYTE_LEVEL:
            return f"it splits text otherwise than the tokenizer that {self._keys.pre!r} stands for"
        pieces = zip(self._keys.tokens, self._keys.token_type, strict=False)
        found = (piece for piece, kind in pieces if kind == TokenType.USER_DEFINED and piece in text)
        if self._keys.add_space_prefix and (piece := next(found, None)):
            return f"it puts a space after {piece!r}, which SentencePiece does not"
        return "it matches user-defined pieces otherwise than SentencePiece"

    @cached_property
    def _both_tokenizers(self) -> tuple[Tokenizer | None, Tokenizer | None]:
        return self.tokenizer(), self.tokenizer(as_llama_cpp=True)

    def tokenizer(self, as_llama_cpp: bool = False) -> Tokenizer | None:
        """The tokenizer that the file was made from or, with `as_llama_cpp`, one that splits as llama.cpp does."""
        keys = self._keys
        if keys.model in (NO_TOKENIZER, "none"):
            return None
        if keys.model not in (BYTE_LEVEL, SENTENCEPIECE):
            raise TernkitError(f"tokenizer {keys.model!r} is not supported, only {BYTE_LEVEL} and {SENTENCEPIECE}")
        count = len(keys.tokens)
        require(count == self._vocabulary, f"it has {count} tokens, but an embedding of {self._vocabulary} rows")
        kinds = keys.token_type or [TokenType.NORMAL] * count
        scores = keys.scores or [0.0] * count
        require(len(kinds) == len(scores) == count, "damaged: it has not one type and one score for each token")
        while count and kinds[count - 1] == TokenType.UNUSED:  # padding
            count -= 1
        tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(keys.tokens[:count])]
        kinds = kinds[:count]
        require(0 < len(set(tokens)) == count, "damaged: its vocabulary is empty, or holds a token twice")

        if keys.model == SENTENCEPIECE:
            tokenizer = _sentencepiece(tokens, scores[:count], kinds, keys.add_space_prefix, as_llama_cpp)
            bos_by_default = True
        else:
            rules = KNOWN[self._pre_tokenizer()]
            rules = in_llama_cpp(rules) if as_llama_cpp else rules
            tokenizer = _byte_level(tokens, kinds, keys.merges)
            bos_by_default = rules.adds_bos
            rules.apply_to(tokenizer)
        if _PHI3.search(self._chat.general_name):
            _strip_after_added_tokens(tokenizer, tokens, kinds)
        adds_bos = bos_by_default if keys.add_bos_token is None else keys.add_bos_token
        first = self.token_id("bos") if adds_bos else None
        last = self.token_id("eos") if keys.add_eos_token else None
        require(max(first or 0, last or 0) < count, "damaged: it frames texts with an unused token")
        frame_tokenizer(tokenizer, first, last)
        return tokenizer

    def _pre_tokenizer(self) -> str:
        name = self._keys.pre or DEFAULT
        require(name in KNOWN, f"pre-tokenizer {name!r} is not supported, only {', '.join(KNOWN)}")
        if name != DEFAULT:
            return name
        fallback = "llama-bpe" if self._architecture.sub_norms else DEFAULT
        matches = (pre for pre, (token, at) in _LANDMARKS.items() if self._keys.tokens[at : at + 1] == [token])
        name = next(matches, fallback)
        self.remarks.append(
            f"The file names no pre-tokenizer; its family's is {name}."
            if name != DEFAULT
            else "Warning: the file names no pre-tokenizer, so text may be split otherwise than in training."
        )
        return name


def llama_cpp_tokenizer(path: Path) -> bytes:
    """A tokenizer.json that splits text as llama.cpp does with a file that ternkit wrote. Empty if it has none."""
    metadata = open_container(path).metadata
    tokenizer = TextReader(metadata, LLAMA, len(metadata.get(PREFIX + "tokens", ()))).tokenizer(as_llama_cpp=True)
    return tokenizer.to_str().encode() if tokenizer else b""


def _sentencepiece(
    tokens: list[str], scores: list[float], kinds: list[int], dummy_prefix: bool, as_llama_cpp: bool
) -> Tokenizer:
    """GGUF has one type for two things: SentencePiece's own user-defined pieces, and tokens that were added later.

    An added token is found in the text before spaces become marks, and a dummy prefix follows it. llama.cpp takes all
    as added, which is why its converter spells them with real spaces.
    """
    added = [
        AddedToken(token, normalized=False)
        for token, score, kind in zip(tokens, scores, kinds, strict=True)
        if kind == TokenType.USER_DEFINED and (as_llama_cpp or " " in token or _was_added(token, score))
    ]
    if as_llama_cpp:  # it reaches a piece that is spelled with marks by merging, as any other
        kinds = [TokenType.NORMAL if kind == TokenType.USER_DEFINED else kind for kind in kinds]
    tokenizer = sentencepiece_tokenizer(tokens, scores, kinds, dummy_prefix=dummy_prefix)
    tokenizer.add_tokens(added)
    return tokenizer


def _was_added(token: str, score: float) -> bool:
    return score == ADDED_SCORE and SPACE not in token


def _strip_after_added_tokens(tokenizer: Tokenizer, tokens: list[str], kinds: list[int]) -> None:
    stripping = [
        AddedToken(token, special=kind != TokenType.USER_DEFINED, normalized=False, rstrip=True)
        for token, kind in zip(tokens, kinds, strict=True)
        if kind in _MATCHED_FIRST and token not in PHI3_UNSTRIPPED
    ]
    tokenizer.add_tokens(stripping)


def _byte_level(tokens: list[str], kinds: list[int], merges: list[str]) -> Tokenizer:
    vocabulary = {token: index for index, token in enumerate(tokens)}
    # llama.cpp's converter writes an added token that stands for a byte, as Falcon3's Ċ does, as that byte.
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    lone_bytes = set()
    for token in map(chr, range(128)):
        spelling = as_bytes.pre_tokenize_str(token)[0][0]
        if token in vocabulary and spelling not in vocabulary:
            lone_bytes.add(token)
            vocabulary[spelling] = vocabulary.pop(token)
    pairs = []
    for merge in merges:
        left, _, right = merge.partition(" ")
        known = left in vocabulary and right in vocabulary and left + right in vocabulary
        require(known, "damaged: a merge is not made of the vocabulary's tokens")
        pairs.append((left, right))
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs))
    tokenizer.decoder = decoders.ByteLevel()
    added = [
        AddedToken(token, special=kind != TokenType.USER_DEFINED, normalized=False)
        for token, kind in zip(tokens, kinds, strict=True)
        if kind in _MATCHED_FIRST and token not in lone_bytes
    ]
    tokenizer.add_tokens(added)
    return tokenizer
