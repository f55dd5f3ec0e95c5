"""A model's tokenizer, chat template and stop ids as keys. A tokenizer that GGUF cannot describe is refused."""

import json
import re
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer

from ternkit.plugin import TernkitError, Text, require
from ternkit_gguf._architectures import LLAMA
from ternkit_gguf._pretokenizers import WRITTEN, in_llama_cpp
from ternkit_gguf._text import (
    ADDED_SCORE,
    BYTE_LEVEL,
    NAME,
    NO_TOKENIZER,
    PHI3_UNSTRIPPED,
    PREFIX,
    ROLES,
    SENTENCEPIECE,
    SPACE,
    STOP_IDS,
    TEMPLATE,
    TextReader,
)

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_NEVER_MERGED = -1e9
_SAMPLED_TOKENS = 4096
_PROBE = (
    "It's 1234567 o'clock, I'LL say: 3.14159 (or 22/7)...\n\n\tdef f(x):\r\n    return x**2  # `ok`?!\n"
    "   Größe café 東京で2026年 🙂👍🏽 $5+6=11 e-mail_1@x.org'these'days camelCase a.\n/b नमस्ते  \n \nend "
)
_REMEDY = "--to hf and --to onnx keep any tokenizer"


def text_keys(text: Text, vocabulary: int) -> dict[str, Any]:
    keys: dict[str, Any] = {"model": NO_TOKENIZER}
    name = None
    if text.tokenizer:
        try:
            tokenizer = Tokenizer.from_buffer(text.tokenizer)
        except Exception:  # the library raises nothing narrower
            raise TernkitError("GGUF cannot hold neuralnet.cpp's kind of tokenizer") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        keys = _vocabulary_keys(tokenizer, vocabulary) | _special_keys(tokenizer, text, vocabulary)
        keys |= _splitting_keys(tokenizer, keys, vocabulary)
        keys |= _respelled(tokenizer, keys)
        name = _name(tokenizer)
    stops = [token for token in text.stop_ids if token < vocabulary]
    roles = [f"{role}_token_id" for role in ("eos", "eot", "eom") if f"{role}_token_id" not in keys]
    keys |= zip(roles, [token for token in stops if token != keys.get("eos_token_id")], strict=False)
    return _prefixed(keys) | {TEMPLATE: text.chat_template, STOP_IDS: stops} | ({NAME: name} if name else {})


def _prefixed(keys: dict[str, Any]) -> dict[str, Any]:
    return {PREFIX + key: value for key, value in keys.items()}


def _vocabulary_keys(tokenizer: Tokenizer, vocabulary: int) -> dict[str, Any]:
    model = json.loads(tokenizer.to_str())["model"]
    added = tokenizer.get_added_tokens_decoder()
    require(model["type"] == "BPE", f"ternkit writes only BPE tokenizers to GGUF, not {model['type']}; {_REMEDY}")
    is_sentencepiece = model["byte_fallback"]
    tokens = []
    kinds = []
    for index in range(vocabulary):
        token = tokenizer.id_to_token(index)
        kind = TokenType.NORMAL
        if token is None:
            token = f"[PAD{index}]"
            kind = TokenType.UNUSED
        elif is_sentencepiece and token == model["unk_token"]:
            kind = TokenType.UNKNOWN
        elif is_sentencepiece and _BYTE.fullmatch(token):
            kind = TokenType.BYTE
        elif index in added:
            kind = TokenType.CONTROL if added[index].special else TokenType.USER_DEFINED
        tokens.append(token)
        kinds.append(int(kind))
    keys = {"model": SENTENCEPIECE if is_sentencepiece else BYTE_LEVEL, "tokens": tokens, "token_type": kinds}
    if not is_sentencepiece:
        require(model["merges"], f"llama.cpp cannot load a tokenizer without merges; {_REMEDY}")
        return keys | {"merges": [" ".join(pair) for pair in model["merges"]]}
    # SentencePiece merges the pair whose result has the highest score.
    scores = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(model["merges"])))}
    for index, token in enumerate(tokens):  # a user-defined piece is matched whole, and made by no merge
        unmade = kinds[index] == TokenType.NORMAL and len(token) > 1 and token not in scores
        if unmade and index in tokenizer.encode(f"a{token}a").ids:
            kinds[index] = int(TokenType.USER_DEFINED)
        if index in added and kinds[index] == TokenType.USER_DEFINED:
            scores[token] = ADDED_SCORE
    return keys | {"scores": [scores.get(token, _NEVER_MERGED) for token in tokens]}


def _respelled(tokenizer: Tokenizer, keys: dict[str, Any]) -> dict[str, Any]:
    """llama.cpp finds and prints a user-defined token as it is spelled, so each is spelled as it decodes."""
    tokens = list(keys["tokens"])
    kinds = list(keys["token_type"])
    user_defined = [index for index, kind in enumerate(kinds) if kind == TokenType.USER_DEFINED]
    if keys["model"] == BYTE_LEVEL:
        for index in user_defined:  # as Falcon3's Ċ, which is the ordinary token of a newline
            if tokenizer.model.token_to_id(tokens[index]) is not None and tokenizer.decode([index]) != tokens[index]:
                kinds[index] = int(TokenType.NORMAL)
        return {"token_type": kinds}
    scores = list(keys["scores"])
    known = set(tokens)
    for index in user_defined:
        plain = tokens[index].replace(SPACE, " ")
        if plain == tokens[index]:
            continue
        if keys["add_space_prefix"] or plain in known:  # a dummy prefix would follow it, so merges have to make it
            kinds[index] = int(TokenType.NORMAL)
            scores[index] = float(len(plain))  # before all others, whose scores are not positive
        else:
            tokens[index] = plain
    return {"tokens": tokens, "token_type": kinds, "scores": scores}


def _name(tokenizer: Tokenizer) -> str | None:
    """A name for the model, if it needs one: only for a Phi-3 does llama.cpp drop white space after added tokens."""
    added = tokenizer.get_added_tokens_decoder().values()
    strips = [token.rstrip for token in added if token.content not in PHI3_UNSTRIPPED]
    is_whole = all(tokenizer.token_to_id(token) is not None for token in ("</s>", *PHI3_UNSTRIPPED))  # or it fails
    return "Phi-3" if is_whole and 2 * sum(strips) > len(strips) else None


def _special_keys(tokenizer: Tokenizer, text: Text, vocabulary: int) -> dict[str, Any]:
    ids = {key: tokenizer.token_to_id(text.special_tokens.get(role, "")) for role, key in ROLES.items()}
    framed = tokenizer.encode("a")
    inner = [index for index, sequence in enumerate(framed.sequence_ids) if sequence is not None]
    require(inner, f"the tokenizer cannot encode plain text, as llama.cpp needs; {_REMEDY}")
    before = framed.ids[: inner[0]]
    after = framed.ids[inner[-1] + 1 :]
    require(max(len(before), len(after)) <= 1, f"llama.cpp adds one token at most to each end of a text; {_REMEDY}")
    ids |= {key: tokens[0] for key, tokens in (("bos", before), ("eos", after)) if tokens}
    keys = {f"{key}_token_id": token for key, token in ids.items() if token is not None and token < vocabulary}
    return keys | {"add_bos_token": bool(before), "add_eos_token": bool(after)}


def _splitting_keys(tokenizer: Tokenizer, keys: dict[str, Any], vocabulary: int) -> dict[str, Any]:
    """The settings under which the rebuilt tokenizer gives the same ids, on a text that includes its own tokens."""
    ordinary = [index for index, kind in enumerate(keys["token_type"]) if kind == TokenType.NORMAL]
    probe = _PROBE + tokenizer.decode(ordinary[:: 1 + len(ordinary) // _SAMPLED_TOKENS])
    expected = tokenizer.encode(probe).ids

    def rebuilt(settings: dict[str, Any]) -> Tokenizer:
        try:
            found = TextReader(_prefixed(keys | settings), LLAMA, vocabulary).tokenizer()
        except TernkitError:
            raise TernkitError(f"GGUF cannot hold this tokenizer's vocabulary; {_REMEDY}") from None
        assert found
        return found

    if keys["model"] == SENTENCEPIECE:
        prefixes = tokenizer.encode("a", add_special_tokens=False).tokens[0].startswith(SPACE)
        settings = {"pre": "default", "add_space_prefix": prefixes}
        if rebuilt(settings).encode(probe).ids == expected:
            return settings
    else:
        copy = rebuilt({"pre": "gpt-2"})
        composed = tokenizer.normalizer.normalize_str(probe) if tokenizer.normalizer else probe
        agreeing = {}
        for name, rules in WRITTEN.items():
            rules.apply_to(copy)
            if copy.encode(probe).ids == expected:
                distance = _distance(copy, tokenizer)
                in_llama_cpp(rules).apply_to(copy)
                # Where the vocabulary makes two names equal, one that llama.cpp runs rightly goes first.
                agreeing[name] = (copy.encode(composed).ids != expected, distance)
        if agreeing:
            return {"pre": min(agreeing, key=agreeing.__getitem__)}
    raise TernkitError(f"llama.cpp would split text otherwise than this tokenizer does; {_REMEDY}")


def _distance(a: Tokenizer, b: Tokenizer) -> tuple[int, bool, bool]:
    """How far two tokenizers' rules differ, which a small vocabulary can hide: in cuts first, then in settings."""

    def cuts(tokenizer: Tokenizer) -> set[int]:
        words = tokenizer.pre_tokenizer.pre_tokenize_str(_PROBE) if tokenizer.pre_tokenizer else []
        return {end for _, (_, end) in words}

    def composes(tokenizer: Tokenizer) -> bool:
        return bool(tokenizer.normalizer) and len(tokenizer.normalizer.normalize_str("e\u0301")) == 1

    return len(cuts(a) ^ cuts(b)), a.model.ignore_merges != b.model.ignore_merges, composes(a) != composes(b)
