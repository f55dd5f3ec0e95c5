"""Rebuilds a file's tokenizer, chat template and stop ids."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models

from ternkit.plugin import TernkitError, Text, frame_tokenizer, require, sentencepiece_tokenizer
from ternkit_gguf._architectures import Architecture
from ternkit_gguf._pretokenizers import DEFAULT, KNOWN, WRITTEN
from ternkit_gguf._spec import keys_under

PREFIX = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"
STOP_IDS = "ternkit.stop_ids"
ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
BYTE_LEVEL = "gpt2"
SENTENCEPIECE = "llama"
NO_TOKENIZER = "no_vocab"

_TURN_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>")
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
            stops += [tokenizer.token_to_id(end) for end in _TURN_ENDS if end in (template or "")]
            ids = {role: self.token_id(key) for role, key in ROLES.items()}
            special = {role: self._keys.tokens[token] for role, token in ids.items() if token is not None}
        stop_ids = tuple(dict.fromkeys(token for token in stops if token is not None and token < self._vocabulary))
        return Text(tokenizer.to_str().encode() if tokenizer else b"", template, special, stop_ids)

    def token_id(self, role: str) -> int | None:
        """The id of a special token such as "bos", or None. Converters write -1, unsigned, for one that is absent."""
        token = getattr(self._keys, f"{role}_token_id")
        if token is None and self._keys.model == SENTENCEPIECE:
            token = {"unknown": 0, "bos": 1, "eos": 2}.get(role)
        return token if token is not None and 0 <= token < self._vocabulary else None

    def spaced_pieces(self) -> list[str]:
        """The user-defined pieces, if llama.cpp would start a new word after each."""
        keys = self._keys
        pieces = zip(keys.tokens, keys.token_type, strict=False)
        spaced = keys.model == SENTENCEPIECE and keys.add_space_prefix
        return [piece for piece, kind in pieces if spaced and kind == TokenType.USER_DEFINED]

    def tokenizer(self) -> Tokenizer | None:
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
            tokenizer = sentencepiece_tokenizer(tokens, scores[:count], kinds, dummy_prefix=keys.add_space_prefix)
            bos_by_default = True
        else:
            pre = self._pre_tokenizer()
            tokenizer = _byte_level(tokens, kinds, keys.merges)
            bos_by_default = KNOWN[pre] is WRITTEN["llama-bpe"]
            KNOWN[pre].apply_to(tokenizer)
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


def _byte_level(tokens: list[str], kinds: list[int], merges: list[str]) -> Tokenizer:
    vocabulary = {token: index for index, token in enumerate(tokens)}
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
        if kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    ]
    tokenizer.add_tokens(added)
    return tokenizer
