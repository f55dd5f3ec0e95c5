"""Output that follows a JSON schema or another grammar, by llguidance's masks."""

import copy
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import llguidance
import numpy as np

from ternkit._base import TernkitError, require
from ternkit._base.isolated import ask
from ternkit._text import Tokenizer
from ternkit._text.nnvocab import ByteBpe, CharBpe

MAX_CHARACTERS = 500_000
# llguidance's own limits leave these out. On a stack of 8 MB it crashes at 1,600 levels, or before 30,000 properties.
MAX_DEPTH = 800
MAX_PROPERTIES = 5000  # in all
_LONGEST_FORCED = 100  # characters of a name, a constant or a pattern, or items of an array
# With free white space, a weak model may write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# What an error says of the Lark text, which the schema's author has never seen.
_PLACE = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n *\d+ \|.*|\n<non-verbose.*", re.DOTALL)
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class SchemaError(TernkitError):
    """llguidance cannot follow a schema, which may show only in the middle of a reply."""


def json_rule(schema: Mapping[str, Any], strict: bool = True) -> str:
    """A Lark expression for one line of JSON. Unless `strict`, keywords that cannot be enforced are passed over."""
    require(isinstance(schema, Mapping), "a JSON schema must be an object")
    options = _LAYOUT | {"lenient": not strict}
    try:
        text = json.dumps({**schema, "x-guidance": options}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise TernkitError(f"the schema is not JSON: {error}") from None
    require(len(text) <= MAX_CHARACTERS, f"the schema has more than {MAX_CHARACTERS:,} characters")
    _check_size(schema)
    return f"%json {text}"


def _check_size(schema: object) -> None:
    properties = 0
    deepest = dict[tuple[int, str], int]()
    for part, depth, base in _objects(schema):
        properties += len(_names(part))
        if isinstance(target := part.get("$ref"), str):
            deepest[base, target] = max(depth, deepest.get((base, target), 0))
    require(properties <= MAX_PROPERTIES, f"the schema has more than {MAX_PROPERTIES:,} properties")
    # Compiling follows each reference once, and from its deepest use at worst.
    require(sum(deepest.values()) <= MAX_DEPTH, f"the schema's references can nest more than {MAX_DEPTH} deep")


def _can_force_much(schema: object) -> bool:
    """Whether the schema can dictate a long text. llguidance would work it out at once, in up to 50,000 parts."""
    for part, _, _ in _objects(schema):
        literals = [*_names(part), *_patterns(part), *_members(part.get("enum")), str(part.get("const"))]
        if max(map(len, literals)) > _LONGEST_FORCED or any("{" in pattern for pattern in _patterns(part)):
            return True
        if isinstance(count := part.get("minItems"), int | float) and count > _LONGEST_FORCED:
            return True
    return False


def _objects(schema: object) -> Iterator[tuple[Mapping[str, Any], int, int]]:
    """Yields each JSON object in a schema, its depth, and the `id` of the object that its references start from."""
    pending: list[tuple[object, int, int]] = [(schema, 1, 0)]
    while pending:
        value, depth, base = pending.pop()
        if isinstance(value, Mapping):
            if any(isinstance(value.get(name), str) for name in ("$id", "id")):
                base = id(value)
            yield value, depth, base
            pending += [(part, depth + 1, base) for part in value.values()]
        elif isinstance(value, list | tuple):
            pending += [(part, depth, base) for part in value]


def _names(part: Mapping[str, Any]) -> set[str]:
    return {*_members(part.get("properties")), *_members(part.get("required"))}


def _patterns(part: Mapping[str, Any]) -> list[str]:
    own = part.get("pattern")
    return _members(part.get("patternProperties")) + ([own] if isinstance(own, str) else [])


def _members(value: object) -> list[str]:
    """A list's items or an object's keys. The schema may be wrong, which is for llguidance to say."""
    return list(map(str, value)) if isinstance(value, list | tuple | Mapping) else []


class Vocabulary:
    """A model's tokens as bytes, under the attribute names that llguidance expects of a tokenizer."""

    bos_token_id = None

    def __init__(
        self, tokenizer: Tokenizer, data: bytes, size: int, stop_ids: Sequence[int], markers: Collection[int] = ()
    ) -> None:
        self._tokenizer = tokenizer
        pieces = _pieces(tokenizer, data)[:size]
        # llguidance needs an end token, so one without a logit follows, for a model that has none.
        self.tokens = [*pieces, *[b""] * (size - len(pieces)), b"<end>"]
        ends = [token for token in dict.fromkeys(stop_ids) if token < size] or [size]
        self.eos_token_id = ends[0]
        # llguidance's own reading would also bar every added token that looks like a tag, such as <tool_call>.
        # Each is decoded twice over, since a decoder may drop a text's first space.
        silent = [token for token in range(size) if self.tokens[token] and not tokenizer.decode([token] * 2, False)]
        self.special_token_ids = [*(token for token in silent if token not in markers), size]
        self.tree = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), eos_token=ends)

    def __call__(self, text: str) -> list[int]:
        """The tokens of a text that a grammar forces. Some tokenizers would add a space to it, or drop characters."""
        ids = self._tokenizer.encode(text, False)
        spelled = b"".join(self.tokens[token] for token in ids if token < len(self.tokens))
        return ids if spelled == text.encode() else self.tree.greedy_tokenize(text)

    def grammar(self, schema: Mapping[str, Any]) -> "Grammar":
        return Grammar(self, f"start: {json_rule(schema)}", [schema])


def _pieces(tokenizer: Tokenizer, data: bytes) -> list[bytes]:
    if isinstance(tokenizer, ByteBpe | CharBpe):
        return tokenizer._tokens
    try:
        # Unless it begins with a brace, llguidance takes it for a file's name.
        reading = llguidance.LLTokenizer(data.decode().lstrip(), eos_token=0, slices=[])
    except ValueError as error:
        raise TernkitError(f"this tokenizer's tokens cannot be read as bytes: {error}") from None
    return [reading.decode_bytes([token]) for token in range(reading.vocab_size)]


class Grammar:
    """The state of one text in a Lark grammar, which holds the rules of these `schemas`.

    One that is not `binding` lets the text go on freely if llguidance fails in the middle of it.
    """

    def __init__(self, vocabulary: Vocabulary, lark: str, schemas: Sequence[object], binding: bool = True) -> None:
        if _can_force_much(schemas):  # the model then chooses how that text is cut into tokens
            lark = f'%llguidance {{"no_forcing": true}}\n{lark}'
        ask("try_grammar", "the schema", lark=lark)  # a few lines of one can take any time and memory
        self._matcher = llguidance.LLMatcher(vocabulary.tree, lark, log_level=0, limits=_LIMITS)
        self._matcher.compute_bitmask()  # some faults show only now
        self._check()
        self._binding = binding

    def copy(self) -> "Grammar":
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def apply(self, logits: np.ndarray) -> None:
        """Rules out every token that the grammar does not allow next."""
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8, len(logits))
        if self._binding:
            self._check()
        if not self._matcher.is_error():
            np.putmask(logits, allowed == 0, -np.inf)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        if self._binding:
            self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = " ".join(_PLACE.sub("", self._matcher.get_error()).split())[:300]
            raise SchemaError(f"the schema cannot be followed: {cause}")
