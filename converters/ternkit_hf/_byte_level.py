"""Byte-level tokenizers whose rules are not in their files, but in one of transformers' classes."""

from dataclasses import dataclass

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from ternkit.plugin import require

END_OF_TEXT = "<|endoftext|>"
_QWEN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[%s]+|\p{N}| ?[^\s%s\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


@dataclass(frozen=True)
class TokenizerClass:
    name: str
    model_types: tuple[str, ...]  # that have it where no file names a class
    roles: tuple[str, ...]  # the special tokens that are END_OF_TEXT unless a file says otherwise
    letters: str | None = None  # in Qwen's expression, which goes with NFC; None for GPT-2's

    def apply_to(self, tokenizer: Tokenizer, prefix_space: bool) -> None:
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=not self.letters)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.normalizer = normalizers.NFC() if self.letters else None
        tokenizer.pre_tokenizer = as_bytes
        if self.letters:
            words = pre_tokenizers.Split(Regex(_QWEN % (self.letters, self.letters)), "isolated")
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])


_QWEN_ROLES = ("eos_token", "unk_token", "pad_token")
CLASSES = (
    TokenizerClass("GPT2Tokenizer", ("gpt2",), ("bos_token", "eos_token", "unk_token")),
    TokenizerClass("Qwen2Tokenizer", ("qwen2", "qwen3", "qwen3_moe"), _QWEN_ROLES, r"\p{L}"),
    TokenizerClass("Qwen3_5Tokenizer", ("qwen3_5", "qwen3_5_text"), _QWEN_ROLES, r"\p{L}\p{M}"),
)
IMPOSED_ON = ("qwen2", "qwen3_5")  # for these, AutoTokenizer takes the model's class whatever the files say


def class_of(name: str | None, model_type: object) -> TokenizerClass | None:
    if name and model_type not in IMPOSED_ON:
        return next((kind for kind in CLASSES if kind.name == name.removesuffix("Fast")), None)
    return next((kind for kind in CLASSES if model_type in kind.model_types), None)


def byte_pairs(vocabulary: dict[str, int], merges: str) -> Tokenizer:
    """A tokenizer without rules, from the contents of a vocab.json and a merges.txt."""
    pairs = []
    for number, line in enumerate(merges.split("\n"), 1):
        if not line or (number == 1 and line.startswith("#version")):
            continue
        left, _, right = line.partition(" ")
        known = left in vocabulary and right in vocabulary and left + right in vocabulary
        require(known, f"line {number} is no merge of the vocabulary's tokens")
        pairs.append((left, right))
    return Tokenizer(models.BPE(vocabulary, pairs))
