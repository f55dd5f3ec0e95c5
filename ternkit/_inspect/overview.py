"""A model in a few lines for people."""

import math
from collections import Counter
from typing import Any

from ternkit._base import amount, file_size
from ternkit._networks import Network, Spec, parameters_of
from ternkit._networks.adapted import base_of
from ternkit._networks.layout import Layout
from ternkit._weights import Source

_MOST_LINES = 5  # under one label
_MOST_NAMES = 40  # of columns or of classes


def overview(source: Source, summary: dict[str, Any]) -> list[tuple[str, str]]:
    """A label and a line for each main fact. `summary` is what `summarize` has found in `source`."""
    spec = base_of(source.spec)
    network = spec.network()
    lines = {
        "format": [_origin(source)],
        "model": [f"{spec.architecture}, {_purpose(network)}"],
        "size": [f"{amount(summary['parameters'])} parameters in {file_size(summary['bytes'])}"],
        **network.outline(),
        "adapter": [summary["adapter"]] if "adapter" in summary else [],
        "weights": _weights(source.spec, summary["tensors"]),
    }
    if network.takes_tokens:
        tokenizer = f"{summary['tokenizer']} tokenizer" if summary["tokenizer"] else "no tokenizer"
        lines["text"] = [f"{tokenizer}, {'a' if summary['chat_template'] else 'no'} chat template"]
    elif layout := network.as_classifier().layout:
        lines |= _names(layout)
    return [row for label, under in lines.items() for row in _labelled(label, under)]


def _origin(source: Source) -> str:
    facts = dict(source.origin)
    words = [str(facts.pop("format", "unknown"))]
    for name, value in facts.items():
        words.append(f"{'with' if value else 'no'} {name}" if isinstance(value, bool) else f"{name} {value}")
    return ", ".join(words)


def _purpose(network: Network) -> str:
    if not network.takes_tokens:
        classifier = network.as_classifier()
        return f"from {classifier.features:,} features to {classifier.classes:,} scores"
    model = network.as_language_model()
    embeds = "" if model.has_head else "for embeddings, "
    return f"{embeds}width {model.width:,}, vocabulary {model.vocabulary:,}, context {model.longest_context:,}"


def _names(layout: Layout) -> dict[str, list[str]]:
    lists = {"columns": [column.name for column in layout.columns], "classes": list(layout.classes)}
    return {
        label: [", ".join(names[:_MOST_NAMES]) + (", ..." if len(names) > _MOST_NAMES else "")]
        for label, names in lists.items()
        if any(names)
    }


def _weights(spec: Spec, tensors: list[dict[str, Any]]) -> list[str]:
    """How the parameters are stored, the commonest way first. Derived tensors, such as a shortlist's, come last."""
    names = {parameter.name for parameter in parameters_of(spec)}
    counts = Counter[str]()
    sizes = Counter[str]()
    for tensor in (tensor for tensor in tensors if tensor["name"] in names):
        kind = f"{tensor['precision']}{' latents' if tensor['latent'] else ''}"
        counts[kind] += math.prod(tensor["shape"])
        sizes[kind] += tensor["bytes"]
    lines = [
        f"{amount(count)} as {kind}, {file_size(sizes[kind])}, {8 * sizes[kind] / count:.3g} bits each"
        for kind, count in counts.most_common()
    ]
    if derived := sum(tensor["bytes"] for tensor in tensors) - sizes.total():
        lines.append(f"the head's shortlist, {file_size(derived)}")
    return lines


def _labelled(label: str, lines: list[str]) -> list[tuple[str, str]]:
    """Rows for a table, of which only the first has the label."""
    if len(lines) > _MOST_LINES:
        lines = [*lines[: _MOST_LINES - 1], f"and {len(lines) - _MOST_LINES + 1} more kinds"]
    return [("" if number else label, line) for number, line in enumerate(lines)]
