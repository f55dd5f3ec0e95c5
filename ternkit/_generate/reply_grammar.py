"""The Lark grammar of a chat reply: free reasoning, and then tool calls or an answer that follows a schema."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from ternkit._base import TernkitError, require
from ternkit._base.isolated import LimitError
from ternkit._generate import parameters
from ternkit._generate.calls import Form, Function, Offer, Tags
from ternkit._generate.grammar import Grammar, Vocabulary, json_rule
from ternkit._generate.parameters import Schema
from ternkit._generate.reading import END_OF_THOUGHT, THOUGHT, Thinking

_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment"}  # keywords that allow anything
_PYTHON_WORDS = {"boolean": ["True", "False"], "null": ["None"]}  # as Jinja prints these values
_FOREIGN_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def reply_grammar(
    vocabulary: Vocabulary, thinking: Thinking, form: Form, offer: Offer, schema: Schema | None
) -> Grammar:
    """The grammar of a reply. A function that is not `strict` is held to as much of its schema as can be followed."""

    def compiled(functions: Sequence[Function], schema: Schema | None = schema) -> Grammar:
        lark = _Rules(form).reply(thinking, replace(offer, functions=functions), schema)
        binding = schema is not None or any(function.strict for function in functions)
        return Grammar(vocabulary, lark, [schema, *(function.parameters for function in functions)], binding)

    def loosened_if_faulty(function: Function) -> Function:
        try:
            compiled([function], None)
        except LimitError:  # which every other function could take as long to reach
            raise
        except TernkitError:
            return _outlined(function)
        return function

    functions = [_outlined(each) if parameters.is_too_wide(each.parameters) else each for each in offer.functions]
    if all(function.strict for function in functions):
        return compiled(functions)
    with suppress(TernkitError):
        try:
            return compiled(functions)
        except LimitError:
            raise
        except TernkitError:
            return compiled([loosened_if_faulty(function) for function in functions])
    with suppress(TernkitError):
        return compiled([_outlined(function) for function in functions])
    return compiled([each if each.strict else replace(each, parameters={"type": "object"}) for each in functions])


def _outlined(function: Function) -> Function:
    if function.strict or not function.parameters:
        return function
    outline = parameters.outline({**function.parameters, "enum": None})
    return replace(function, parameters=outline | {"type": "object"})


class _Rules:
    """Collects the rules of one grammar. Its methods return Lark expressions."""

    def __init__(self, form: Form) -> None:
        self._form = form
        self._lines = [r"TEXT: /(.|\n)*/"]

    def _define(self, stem: str, body: str, lazy: bool = False) -> str:
        """Names an expression. A `lazy` one ends at its first chance, and a `stem` in capitals makes one lexeme."""
        name = f"{stem}_{len(self._lines)}"
        self._lines.append(f"{name}{'[lazy]' * lazy}: {body}")
        return name

    def reply(self, thinking: Thinking, offer: Offer, schema: Schema | None) -> str:
        calls = self._calls(offer) if offer.functions else None
        if calls and not offer.required and schema is None:
            answer = self._text_or(calls, "TEXT")
            unreasoned = self._text_or(calls, self._define("FIRST", f"TEXT & ~({_literal(THOUGHT)} TEXT)"))
        else:
            choices = [f"{_literal(self._form.opening)} {calls}"] if calls else []
            if schema is not None and not offer.required:
                choices.append(json_rule(schema))
            unreasoned = self._define("answer", " | ".join(choices))
            answer = rf"/\n{{1,2}}/? {unreasoned}"
        if thinking == "never":
            start = unreasoned
        else:
            start = f"{self._define('thought', f'TEXT {_literal(END_OF_THOUGHT)}', lazy=True)} {answer}"
        if thinking == "maybe":
            start = f"{_literal(THOUGHT)} {start} | {unreasoned}"
        return "\n".join([f"start: {start}", *self._lines])

    def _text_or(self, calls: str, text: str) -> str:
        """The lexeme `text`, in which the form's opening begins `calls`."""
        opening = _literal(self._form.opening)
        if self._form.marked:
            return f"({text} | {self._define('preface', f'{text} {opening}', lazy=True)} {calls})"
        opening = self._define("OPENING", rf"/\n{{0,2}}/ {opening}")
        return f"({self._define('OTHER', f'{text} & ~({opening} TEXT)')} | {opening} {calls})"

    def _calls(self, offer: Offer) -> str:
        """All that follows the form's opening."""
        form = self._form
        options = [f"{_literal(each.name + form.after_name)} {self._arguments(each)}" for each in offer.functions]
        call = self._define("call", f"({' | '.join(options)}) {_literal(form.call_end)}")
        parts = [_literal(form.before_name.removeprefix(form.opening)), call]
        if offer.several and form.between:
            parts.append(f"({_literal(form.between.removeprefix(form.call_end))} {call})*")
        return self._define("calls", " ".join([*parts, _literal(form.closing.removeprefix(form.call_end))]))

    def _arguments(self, function: Function) -> str:
        schema = parameters.arguments_schema(function.parameters)
        strict = bool(function.strict)
        require(strict or schema["type"] == "object", "the parameters are no object")
        whole = json_rule(schema, strict)  # which also checks its size
        tags = self._form.tags
        if not tags:
            return whole
        known = {"type", "properties", "required", "additionalProperties", "$defs", "definitions", "$schema"}
        _require_only(known, schema, strict)
        require(not _FOREIGN_REFERENCE.search(whole), "in this model's calls, a $ref must point into $defs")
        parts = []
        for name, part in parameters.properties_of(schema).items():
            key = _literal(tags.before_key + name + tags.after_key)
            optional = name not in parameters.required_of(schema)
            parts.append(f"({key} {self._value(part, schema, tags, strict)}){'?' * optional}")
        if not parts and schema.get("additionalProperties", True):
            key = self._define("KEY", rf"{_literal(tags.before_key)} /[A-Za-z0-9_.\-]+/ {_literal(tags.after_key)}")
            parts.append(f"({key} {self._value(schema.get('additionalProperties'), schema, tags, strict)})*")
        return " ".join(parts)

    def _value(self, schema: object, root: Schema, tags: Tags, strict: bool) -> str:
        """One argument and the tag after it. A string stands there as it is, and any other value as JSON."""
        end = _literal(tags.after_value)
        options = []
        for variant in parameters.variants(schema, root):
            if (values := parameters.listed_values(variant)) is not None:
                require(values, "an enum is empty")
                texts = [value if isinstance(value, str) else json.dumps(value) for value in values]
                options += [_literal(text + tags.after_value) for text in texts]
            elif variant.get("type", "string") == "string":
                _require_only({"type", "minLength", "maxLength", "pattern"}, variant, strict)
                text = self._define("STRING", " & ".join(["TEXT", f"~(TEXT {end} TEXT)", *_string_limits(variant)]))
                options.append(self._define("string", f"{text} {end}", lazy=True))
            else:
                shared = {name: root[name] for name in ("$defs", "definitions") if name in root}
                refers = '"$ref"' in json.dumps(variant)
                words = map(_literal, _PYTHON_WORDS.get(str(variant["type"]), []))
                rule = json_rule({**variant, **shared} if refers else variant, strict)
                options.append(f"({' | '.join([rule, *words])}) {end}")
        return f"({' | '.join(options)})"


def _require_only(keywords: set[str], schema: Schema, strict: bool) -> None:
    others = sorted(schema.keys() - keywords - _NOTES)
    require(not (strict and others), f"{', '.join(others)[:200]} cannot be enforced in this model's form of a call")


def _string_limits(schema: Schema) -> Iterator[str]:
    """Regular expressions that the whole of a string must match."""
    if schema.keys() & {"minLength", "maxLength"}:
        least = schema.get("minLength", 0)
        most = schema.get("maxLength")
        require(isinstance(least, int) and isinstance(most, int | None), "a string's length must be an integer")
        yield rf"/(.|\n){{{least},{'' if most is None else most}}}/"
    if "pattern" in schema:
        pattern = str(schema["pattern"])
        require(pattern.isprintable(), "a pattern holds a control character")
        escaped = re.sub(r"\\.|/", lambda part: r"\/" if part[0] == "/" else part[0], pattern)
        before = "" if pattern.startswith("^") else "TEXT"
        after = "" if pattern.endswith("$") and not pattern.endswith(r"\$") else "TEXT"
        yield f"({before} /{escaped.removeprefix('^').removesuffix('' if after else '$')}/ {after})"
