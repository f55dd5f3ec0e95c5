"""What value specs would make of a model's matrices."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from ternkit._base import about, progress_bar, require
from ternkit._inspect.values import STATISTICS, Quantized, ValueSpec
from ternkit._networks import parameters_of
from ternkit._tensors import Tensor
from ternkit._weights import Conversion, Source

DEFAULT_SPECS = [f"{bits}:{scale}" for bits in (2, 4, 8) for scale in STATISTICS] + ["2:mean:128", "4:max:32"]
FIGURES = ("zero_share", "error", "entropy")
_SAMPLE = 1 << 16  # values of each matrix, in whole rows spread over it
_MOST_CODES = 1 << 22  # printed


def compare(source: Source, specs: Sequence[ValueSpec], pattern: str, codes: bool) -> dict[str, list[dict[str, Any]]]:
    """The figures of each spec on each matrix whose name matches, and their means weighted by size."""
    chosen = [p for p in parameters_of(source.spec) if p.is_matrix and fnmatchcase(p.name, pattern)]
    require(chosen, f"no matrix matches {pattern!r}; see `ternkit inspect`")
    sizes = [p.shape[0] * p.shape[1] for p in chosen]
    weights = Conversion(source).before().weights
    require(
        not codes or sum(sizes) * len(specs) <= _MOST_CODES,
        f"--codes prints at most {_MOST_CODES:,} codes; choose fewer with --tensor and --spec",
    )
    records: list[dict[str, Any]] = []
    with progress_bar("Comparing", len(chosen)) as advance:
        for parameter in chosen:
            tensor = weights[parameter.name]
            with about(f"tensor {parameter.name}"):
                records += [{"name": parameter.name, **record} for record in _records(tensor, specs, codes)]
            tensor.release()
            advance(1)
    means = []
    for i, spec in enumerate(specs):
        own = records[i :: len(specs)]
        figures = {key: float(np.average([record[key] for record in own], weights=sizes)) for key in FIGURES}
        means.append({"spec": str(spec), **figures})
    return {"specs": means, "tensors": records}


def _records(tensor: Tensor, specs: Sequence[ValueSpec], whole: bool) -> Iterator[dict[str, Any]]:
    rows, cols = tensor.shape
    values = tensor.floats(slice(None, None, 1 if whole else -(-rows * cols // _SAMPLE)))
    for spec in specs:
        result = Quantized.of(values, spec, spec.steps(tensor.floats()) if spec.per == "tensor" else None)
        error = np.square(result.floats() - values, dtype=np.float64).sum()
        total = np.square(values, dtype=np.float64).sum()
        figures = (np.mean(result.codes == 0), np.sqrt(error / (total or 1)), result.entropy())
        record = {"spec": str(spec), **dict(zip(FIGURES, map(float, figures), strict=True))}
        yield record | {"array": result.as_json()} if whole else record
