"""What a model holds, as plain data."""

import math
from collections import Counter
from dataclasses import asdict
from typing import Any

from ternkit._networks import parameters_of, spec_fields
from ternkit._networks.adapted import AdaptedSpec, base_of, has_adapter
from ternkit._tensors import Tensor
from ternkit._text import nnvocab
from ternkit._weights import Source


def summarize(source: Source) -> dict[str, Any]:
    text = source.text
    tokenizer = "nnvocab" if text.tokenizer and nnvocab.is_image(text.tokenizer) else "huggingface"
    tensors = [_describe(name, tensor) for name, tensor in source.weights.items()]
    return {
        **source.origin,
        "parameters": sum(math.prod(parameter.shape) for parameter in parameters_of(source.spec)),
        "bytes": sum(tensor["bytes"] for tensor in tensors),
        "tokenizer": tokenizer if text.tokenizer else None,
        "chat_template": bool(text.chat_template),
        "stop_ids": list(text.stop_ids),
        "profile": asdict(source.profile),
        **({"adapter": _describe_adapter(source.spec)} if has_adapter(source.spec) else {}),
        "spec": spec_fields(base_of(source.spec)),
        "tensors": tensors,
    }


def spec_rows(spec: dict[str, Any]) -> list[tuple[str, object]]:
    """A summary's spec for a table: a row for each block, and a rotation without its thousands of signs."""
    if spec["type"] != "transformer":
        layout = spec.get("layout") or {}
        names = [column.get("name", "") for column in layout.get("columns", ())]
        lists = {"columns": names if any(names) else [], "classes": layout.get("classes")}
        named = [(name, ", ".join(words)) for name, words in lists.items() if words]
        return [*(row for row in spec.items() if row[0] != "layout"), *named]
    rows: list[tuple[str, object]] = []
    for name, value in spec.items():
        if name == "blocks":
            rows += [(f"blocks.{index}", block) for index, block in enumerate(value)]
        elif name == "rotation" and value:
            rows.append((name, f"{len(value['layers'])} layers, in blocks of {value['block']}"))
        else:
            rows.append((name, value))
    return rows


def _describe_adapter(spec: AdaptedSpec) -> str:
    kinds = Counter(f"rank {update.rank} and alpha {update.alpha:g}" for update in spec.adapter)
    return ", ".join(f"{kind} on {count} weights" for kind, count in kinds.items())


def _describe(name: str, tensor: Tensor) -> dict[str, Any]:
    return {
        "name": name,
        "shape": list(tensor.shape),
        "precision": tensor.precision,
        "latent": tensor.is_latent,
        "scales": _scale_granularity(tensor),
        "bytes": tensor.nbytes,
    }


def _scale_granularity(tensor: Tensor) -> str | None:
    if not tensor.scales:
        return None
    if tensor.scales.group < tensor.shape[1]:
        return f"group {tensor.scales.group}"
    return "row" if len(tensor.scales.values) > 1 else "tensor"
