"""`public_api.txt` holds each fact that a user's program may rely on, one to a line. No line may go or change,
unless a signature widens and every old call means the same.

After adding to the API, `python tests/test_public_api.py` adds the new lines.
"""

import dataclasses
import enum
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import click
import msgspec

from ternkit import cli
from ternkit._networks import architecture, blocks
from ternkit._networks.positions import RopeSpec
from ternkit._plugins.hooks import Hooks
from ternkit._training.options import Options

PINNED = Path(__file__).with_name("public_api.txt")
PACKAGES = ["ternkit", "ternkit_cpu", "ternkit_gguf", "ternkit_hf", "ternkit_onnx", "ternkit_torch", "ternkit_vulkan"]
LIBRARY = "ternkit_cpu.tk"  # C, which only looks like a module
EMPTY = inspect.Parameter.empty


def shown(default):
    if default is EMPTY:
        return "required"
    plain = default is None or isinstance(default, int | float | str | bytes | tuple)
    return f"default {default!r}" if plain else "optional"


def arguments(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{name}({'*' if parameter.kind is parameter.VAR_POSITIONAL else '**'})"
        elif parameter.name != "self":
            where = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"place {place}"
            yield f"{name}({parameter.name}): {where}, {shown(parameter.default)}"


def members(name, kind):
    """Those that our own classes define, with the constructor unless only ternkit calls it."""
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in kind)
    elif not issubclass(kind, Exception) and not name.endswith(("Model", "Reply", "()")):
        yield from arguments(name, kind)
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind) if not field.name.startswith("_"))
    for base in (base for base in kind.__mro__ if base.__module__.startswith("ternkit")):
        for member in (member for member in vars(base) if not member.startswith("_")):
            yield f"{name}.{member}" + ": abstract" * (member in getattr(kind, "__abstractmethods__", ()))
            if inspect.isfunction(found := getattr(kind, member, None)) or inspect.ismethod(found):
                yield from arguments(f"{name}.{member}", found)


def facts(name, value):
    yield name
    if inspect.ismodule(value):
        home = re.compile(re.escape(value.__name__) + r"(\.[a-z]+)?")  # the module, or a public one within it
        own = (key for key, item in vars(value).items() if home.fullmatch(getattr(item, "__module__", "")))
        for key in getattr(value, "__all__", None) or [key for key in own if not key.startswith("_")]:
            yield from facts(f"{name}.{key}", getattr(value, key))
    elif inspect.isclass(value):
        yield from members(name, value)
    elif inspect.isfunction(value):
        yield from arguments(name, value)


def flags(verb, command):
    yield f"$ ternkit {verb}"
    for place, argument in enumerate(p for p in command.params if isinstance(p, click.Argument)):
        yield f"$ ternkit {verb}: argument {place}, {'required' if argument.required else 'optional'}"
    for option in (p for p in command.params if isinstance(p, click.Option)):
        default = option.to_info_dict()["default"]
        kind = "flag" if option.is_flag or option.count else shown(EMPTY if option.required else default)
        for flag in option.opts + option.secondary_opts:
            yield f"$ ternkit {verb} {flag}: {kind}"
            yield from (f"$ ternkit {verb} {flag} {choice}" for choice in getattr(option.type, "choices", ()))


def routes():
    from ternkit._serve import app, requests
    from ternkit._serve.responses_input import ResponsesRequest

    yield from (
        f"{verb.upper()} {path}" for verb, path in re.findall(r'\.(get|post)\("(/.*)"\)', inspect.getsource(app))
    )
    for kind in (requests.ChatRequest, requests.CompletionRequest, requests.EmbeddingRequest, ResponsesRequest):
        for name, field in kind.model_fields.items():
            yield f"{kind.__name__} {name}: {'required' if field.is_required() else 'optional'}"


def current():
    from ternkit._convert.convert import Report
    from ternkit._generate.jobs import Score
    from ternkit._generate.reply import Usage
    from ternkit_torch._model import Classifier, Decoder

    lines = set(routes())
    for package in map(importlib.import_module, PACKAGES):
        inner = (module.name for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."))
        for name in [package.__name__, *(name for name in inner if "._" not in name and name != LIBRARY)]:
            lines.update(facts(name, importlib.import_module(name)))
    # What public functions return or take without naming it.
    lines.update(members("ternkit.convert()", Report))
    lines.update(members("ternkit.Reply.usage()", Usage))
    lines.update(f"ternkit.Reply.logprobs: {field.name}" for field in dataclasses.fields(Score))
    lines.update(members("ternkit_torch.load(classifier)()", Classifier), members("ternkit_torch.load()", Decoder))
    # What `train` takes for an option that is left out, where its signature says None.
    lines.update(f"ternkit.train({f.name}): keyword, {shown(f.default)}" for f in msgspec.structs.fields(Options))
    for kind in (architecture.LanguageModel, architecture.Classifier):
        lines.update(f"ternkit.plugin.Spec.network(): {kind.__name__}.{name}" for name in kind.__annotations__)
    for kind in (*vars(blocks).values(), RopeSpec):  # which plugins give as plain data
        if inspect.isclass(kind) and issubclass(kind, architecture.Stored):
            lines.update(arguments(f"part {kind.__struct_config__.tag}", kind))
    lines.update(f"hook {name}" for name in vars(Hooks) if name.startswith("ternkit_"))
    for verb, command in cli._group().commands.items():
        lines.update(flags(verb, command))
    return lines


def test_nothing_released_has_gone_or_changed():
    assert sorted(set(PINNED.read_text().splitlines()) - current()) == []


def test_nothing_is_public_by_accident():
    assert sorted(current() - set(PINNED.read_text().splitlines())) == []


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(current() | set(PINNED.read_text().splitlines()))))
