"""A byte-level tokenizer's rules for cutting text into words. GGUF stores only llama.cpp's name for them."""

from dataclasses import dataclass

from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3 = _QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_PUNCTUATION = r"[\p{P}$+<=>^~|%s]+"
_THREE_DIGITS = "[0-9][0-9][0-9]"


@dataclass(frozen=True)
class Rules:
    patterns: tuple[str, ...]  # each cuts the pieces of the one before
    whole_words: bool = False  # a word in the vocabulary is one token, whatever the merges say
    composes: bool = False  # NFC, as the original tokenizers do and llama.cpp does not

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
    "llama-bpe": Rules((_LLAMA3,), whole_words=True),
    "smaug-bpe": Rules((_LLAMA3,)),
    "qwen2": Rules((_QWEN2,), composes=True),
    "stablelm2": Rules((_QWEN2,)),
    "falcon": Rules((_PUNCTUATION % "`", _GPT2, _THREE_DIGITS)),
}
_ALIASES = {
    "gpt-2": ["phi-2"],
    "olmo": ["mpt"],
    "smollm": ["starcoder", "refact"],
    "llama-bpe": ["llama3", "llama-v3", "falcon3", "falcon_e"],
    "smaug-bpe": ["dbrx"],
    "qwen2": ["deepseek-r1-qwen"],
}
KNOWN = {
    **WRITTEN,
    **{alias: WRITTEN[name] for name, aliases in _ALIASES.items() for alias in aliases},
    DEFAULT: Rules((_PUNCTUATION % "", _GPT2, r"\p{N}+", _THREE_DIGITS)),
}
