"""Value specs: symmetric integers of any width, and the statistic that their largest code stands for."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from ternkit._base import about, from_json, require, validated
from ternkit._networks import Count
from ternkit._tensors import finite_weights

# Each takes magnitudes (rows, groups, values) to (rows, groups).
STATISTICS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "max": lambda sizes: sizes.max(axis=2),
    "rms": lambda sizes: np.sqrt(np.square(sizes, dtype=np.float64).mean(axis=2)),
    "l2": lambda sizes: np.sqrt(np.square(sizes, dtype=np.float64).sum(axis=2)),
    "p95": lambda sizes: np.percentile(sizes, 95, axis=2),
    "mean": lambda sizes: sizes.mean(axis=2, dtype=np.float64),
}


class ValueSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One way to round a matrix: the bits of a code, the statistic that sets a scale, and what shares one."""

    bits: Annotated[int, msgspec.Meta(ge=2, le=24)] = 16  # 2 is ternary; f32 holds no code beyond 24
    scale: Literal["max", "rms", "l2", "p95", "mean"] = "max"
    per: Literal["tensor", "row"] | Count = "row"  # or the size of a group

    def __str__(self) -> str:
        return f"{self.bits}:{self.scale}:{self.per}"

    @classmethod
    def parse(cls, text: str) -> "ValueSpec":
        """Parses JSON, or BITS[:SCALE[:PER]], where 0..N stands for the bits that hold so many values."""
        with about(f"the value spec {text[:60]!r}"):
            if text.lstrip().startswith("{"):
                return from_json(text, cls)
            parts = [part.strip() for part in text.lower().split(":")]
            require(len(parts) <= 3, "write BITS[:SCALE[:PER]], such as 4:p95:32")
            fields: dict[str, object] = {
                name: int(part) if re.fullmatch("[0-9]{1,18}", part) else part
                for name, part in zip(cls.__struct_fields__, parts, strict=False)
            }
            if found := re.fullmatch(r"0\.\.([0-9]{1,18})", parts[0]):
                fields["bits"] = int(found[1]).bit_length()
            require(fields.get("scale", "max") in STATISTICS, f"its scale must be one of {', '.join(STATISTICS)}")
            return validated(fields, cls)

    @property
    def largest(self) -> int:
        return (1 << (self.bits - 1)) - 1

    def group_size(self, cols: int) -> int:
        return min(self.per, cols) if isinstance(self.per, int) else cols

    def steps(self, values: np.ndarray) -> np.ndarray:
        """The step sizes (rows or 1, groups) for `values` (rows, cols). A row's last group may be short."""
        sizes = np.abs(values).reshape(1, -1) if self.per == "tensor" else np.abs(values)
        rows, cols = sizes.shape
        whole = cols - cols % self.group_size(cols)
        parts = [sizes[:, :whole].reshape(rows, -1, self.group_size(cols)), sizes[:, None, whole:]]
        steps = [STATISTICS[self.scale](part) / self.largest for part in parts if part.size]
        return np.hstack(steps).astype(np.float32)


@dataclass(frozen=True)
class Quantized:
    spec: ValueSpec
    codes: np.ndarray  # int32 (rows, cols)
    steps: np.ndarray  # f32 (rows or 1, groups)

    @classmethod
    def of(cls, values: np.ndarray, spec: ValueSpec, steps: np.ndarray | None = None) -> "Quantized":
        """Rounds `values`. Ties go to the even code, as in the kernels. Under a step of 0 every code is 0."""
        finite_weights(values)
        steps = spec.steps(values) if steps is None else steps
        spread = _spread(steps, spec, values.shape[1])
        ratios = np.divide(values, spread, out=np.zeros(values.shape, np.float32), where=spread > 0)
        return cls(spec, np.clip(np.rint(ratios), -spec.largest, spec.largest).astype(np.int32), steps)

    def floats(self) -> np.ndarray:
        return self.codes.astype(np.float32) * _spread(self.steps, self.spec, self.codes.shape[1])

    def entropy(self) -> float:
        """The codes' entropy, in bits a value."""
        shares = np.unique(self.codes, return_counts=True)[1] / self.codes.size
        return float((shares * np.log2(1 / shares)).sum())

    def as_json(self) -> dict[str, Any]:
        return {"spec": msgspec.to_builtins(self.spec), "steps": self.steps.tolist(), "codes": self.codes.tolist()}


def _spread(steps: np.ndarray, spec: ValueSpec, cols: int) -> np.ndarray:
    return steps.repeat(spec.group_size(cols), axis=1)[:, :cols]
