"""Compares two models' architectures. Two formats may describe one model in different words."""

import math
from collections.abc import Iterator
from typing import Any

import msgspec

from ternkit._networks import Spec
from ternkit._networks.decoder import in_parts
from ternkit._networks.transformer import spelled_out
from ternkit._program import Builder, ops
from ternkit._verify.findings import Finding, and_more

_INPUT_ROUNDING = ("int8_inputs", "float_inputs")  # most other runtimes round in a way of their own
_SCALINGS = ("rope_scaling", ".rope.scaling")
_LONGEST_VALUE = 80  # characters that a finding shows of one


def compare_architectures(model: Spec, source: Spec) -> Finding:
    ignored = _SCALINGS if _equal(_rope_frequencies(model), _rope_frequencies(source)) else ()
    found = list(_differences(spelled_out(in_parts(model)), spelled_out(in_parts(source)), ignored))
    if not found:
        return Finding("architecture", "same", "")
    if model.architecture == source.architecture != in_parts(model).architecture:  # in the fields of `inspect`
        found = list(_differences(model, source, ignored))
    name, ours, theirs = min(found, key=lambda difference: difference[0].startswith(_INPUT_ROUNDING))  # a grave one
    detail = and_more(f"{name} is {_shown(ours)}, but {_shown(theirs)} in the source", len(found))
    return Finding("architecture", "close" if name.startswith(_INPUT_ROUNDING) else "differs", detail)


def _rope_frequencies(spec: Spec) -> list[list[float]]:
    """What each RoPE of a model is given, in its usual context and in its longest, since LongRoPE's differ."""
    network = spec.network()
    if not network.takes_tokens:
        return []
    model = network.as_language_model()
    found = []
    for context in (model.context, model.longest_context):
        model.set_context(context)
        b = Builder({}, rounding=False)
        model(b)
        tables = {op.out: [op.amplitude, *op.frequencies.tolist()] for op in b.ops if isinstance(op, ops.Waves)}
        found += [[context, *tables[x]] for op in b.ops for x in op.reads if x in tables]
    return found


def _differences(a: Any, b: Any, ignored: tuple[str, ...], name: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The innermost fields that differ, each as its dotted name and its two values."""
    if name.endswith(ignored):
        return
    parts = _parts(a), _parts(b)
    if parts[0] and parts[0].keys() == parts[1].keys():
        for key, value in parts[0].items():
            yield from _differences(value, parts[1][key], ignored, f"{name}.{key}" if name else key)
    elif "type" in parts[0] and "type" in parts[1]:
        yield f"{name}.type" if name else "type", parts[0]["type"], parts[1]["type"]
    elif not _equal(a, b):
        yield name, a, b


def _parts(value: Any) -> dict[str, Any]:
    """A spec's fields, or a tuple's items, by name. Other values have none."""
    if isinstance(value, msgspec.Struct):
        return {"type": value.__struct_config__.tag, **msgspec.structs.asdict(value)}
    return {str(index): item for index, item in enumerate(value)} if isinstance(value, tuple) else {}


def _equal(a: Any, b: Any) -> bool:
    """Equality that allows for numbers having passed through f32."""
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_equal, a, b))
    numbers = isinstance(a, int | float) and isinstance(b, int | float) and float in (type(a), type(b))
    return math.isclose(a, b, rel_tol=1e-6) if numbers else a == b


def _shown(value: Any) -> str:
    text = str(msgspec.to_builtins(value))
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
