"""A byte-level tokenizer's rules for cutting text into words. GGUF stores only llama.cpp's name for them."""

from dataclasses import dataclass, replace

from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3 = _QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_QWEN35 = _QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_PUNCTUATION = r"[\p{P}$+<=>^~|%s]+"
_THREE_DIGITS = "[0-9][0-9][0-9]"


def _tekken(upper: str, lower: str) -> str:
    """Mistral's expression, which also cuts where a capital follows a small letter."""
    lead = r"[^\r\n\p{L}\p{N}]?"
    rest = r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    return f"{lead}{upper}*{lower}+|{lead}{upper}+{lower}*|{rest}"


@dataclass(frozen=True)
class Rules:
    patterns: tuple[str, ...]  # each cuts the pieces of the one before
    whole_words: bool = False  # a word in the vocabulary is one token, whatever the merges say
    composes: bool = False  # NFC, as the original tokenizers do and llama.cpp does not
    adds_bos: bool = False  # unless the file says otherwise

    def apply_to(self, tokenizer: Tokenizer) -> None:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
        tokenizer.normalizer = normalizers.NFC() if self.composes else None
        tokenizer.model.ignore_merges = self.whole_words


DEFAULT = "default"  # what llama.cpp falls back on; no tokenizer was trained so
WRITTEN = {
    "gpt-2": Rules((_GPT2,)),
    "olmo": Rules((_GPT2,), composes=True),
    "smollm": Rules((r"\p{N}", _GPT2)),
    "llama-bpe": Rules((_LLAMA3,), whole_words=True, adds_bos=True),
    "smaug-bpe": Rules((_LLAMA3,)),
    "qwen2": Rules((_QWEN2,), composes=True),
    "stablelm2": Rules((_QWEN2,)),
    "qwen35": Rules((_QWEN35,), composes=True),
    "tekken": Rules(
        (_tekken(r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"),), whole_words=True, adds_bos=True
    ),
    "falcon": Rules((_PUNCTUATION % "`", _GPT2, _THREE_DIGITS)),
    # The second pass is unconfirmed: by another account Falcon-E has Tekken's expression there.
    "falcon3": Rules((_PUNCTUATION % "`", _GPT2, "[0-9]")),
}
_ALIASES = {
    "gpt-2": ["phi-2"],
    "olmo": ["mpt"],
    "smollm": ["starcoder", "refact"],
    "llama-bpe": ["llama3", "llama-v3"],
    "smaug-bpe": ["dbrx"],
    "qwen2": ["deepseek-r1-qwen"],
    "tekken": ["pixtral"],
    "falcon3": ["falcon_e"],
}
KNOWN = {
    **WRITTEN,
    **{alias: WRITTEN[name] for name, aliases in _ALIASES.items() for alias in aliases},
    DEFAULT: Rules((_PUNCTUATION % "", _GPT2, r"\p{N}+", _THREE_DIGITS)),
}
# Where llama.cpp cuts otherwise than the original tokenizer. It knows the case of ASCII's letters alone.
_IN_LLAMA_CPP = {
    WRITTEN["falcon3"]: WRITTEN["llama-bpe"],
    WRITTEN["tekken"]: replace(
        WRITTEN["tekken"], patterns=(_tekken(r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"),)
    ),
}


def in_llama_cpp(rules: Rules) -> Rules:
    """The rules that llama.cpp applies in the place of `rules`."""
    return replace(_IN_LLAMA_CPP.get(rules, rules), composes=False)
