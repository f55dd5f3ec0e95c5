"""Renders chat templates as transformers does, in Jinja's sandbox, which keeps them from files and modules."""

import functools
import json
import time
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import jinja2.utils

_SERIES_SECONDS = 0.5  # after which a series starts no other rendering, so that each has nearly all of the time limit
_DICT_ATTRIBUTES = frozenset(dir(dict))


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's words for trainers, and renders as its body.

    A trainer finds them by setting `generation_opens` and `generation_closes`, which are written around the body.
    """

    tags = {"generation"}  # noqa: RUF012 - as Jinja declares it

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        opens, closes = (
            jinja2.nodes.Output([jinja2.nodes.Name(f"generation_{e}", "load")]) for e in ("opens", "closes")
        )
        return jinja2.nodes.Scope([opens, *body, closes]).set_lineno(parser.stream.current.lineno)


class _Namespace(jinja2.utils.Namespace):
    """A `namespace` that refuses names such as `__call__`, by which a template could pass it off as another object."""

    def __init__(self, /, *pairs: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            _refuse(f"the name {name!r} is unsafe in a namespace")
        super().__setitem__(name, value)


class _Dict:
    """Stands in for `dict`, whose class would allow `dict.clear(x)` where the sandbox forbids `x.clear()`."""

    fromkeys = dict.fromkeys

    def __call__(self, /, *pairs: Any, **named: Any) -> dict[Any, Any]:
        return dict(*pairs, **named)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Finds `message.role` at once. Jinja would first look for an attribute, which takes an exception to fail."""
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    x: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """The `tojson` filter, without the HTML escapes of Jinja's own."""
    return json.dumps(x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.lru_cache(4)
def _compiled(source: str) -> jinja2.Template:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        dict=_Dict(),
        namespace=_Namespace,
        raise_exception=_refuse,
        strftime_now=lambda format: datetime.now().strftime(format),
    )
    return environment.from_string(source)


def answer(source: str, series: list[dict[str, Any]], characters: int) -> dict[str, Any]:
    """Compiles a template, and renders it with each set of variables into at most `characters`.

    It gives the `texts` of as much of the series as is quickly done. One that fails ends them, or else is the first,
    and then the answer is its fault.
    """
    texts: list[str] = []
    size = 0
    deadline = time.monotonic() + _SERIES_SECONDS
    fault = {}
    try:
        template = _compiled(source)
        for variables in series:
            text = template.render(variables)
            if len(text) > characters:
                fault = {"limit": f"writes more than {characters:,} characters"}
                break
            texts.append(text)
            size += len(text)
            if size > characters or time.monotonic() > deadline:
                break
    except RecursionError:
        fault = {"limit": "nests too deeply"}
    except MemoryError:
        fault = {"limit": "takes more memory than there is"}
    except Exception as error:  # a template can provoke any
        fault = {"error": str(error)[:300]}
    return fault if fault and not texts else {"texts": texts}
