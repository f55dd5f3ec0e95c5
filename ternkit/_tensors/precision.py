"""The precision vocabulary, and profiles that assign a precision to each kind of work."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Literal

import ml_dtypes
import numpy as np

from ternkit._base.errors import TernkitError, require


class Precision(StrEnum):
    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"
    T1_58 = "t1_58"
    I4 = "i4"
    I8 = "i8"

    @classmethod
    def parse(cls, name: str) -> "Precision":
        require(name != "f64", "precision f64 is reserved; use f32")
        require(name in list(cls), f"unknown precision {name!r}; choose from {', '.join(cls)}")
        return cls(name)

    @classmethod
    def of(cls, array: np.ndarray) -> "Precision":
        for precision, dtype in _DTYPES.items():
            if array.dtype == dtype:
                return precision
        raise TernkitError(f"values of type {array.dtype} are not supported; use f32, f16 or bf16")

    @property
    def is_float(self) -> bool:
        return self in _DTYPES

    @property
    def dtype(self) -> np.dtype[Any]:
        """The numpy type of a float precision."""
        return _DTYPES[self]

    def holds(self, other: "Precision") -> bool:
        """Whether promotion from `other` to this precision is exact. Only floats have a rank."""
        return self is other or (self is Precision.F32 and other.is_float)


_DTYPES: dict[Precision, np.dtype[Any]] = {
    Precision.F32: np.dtype(np.float32),
    Precision.F16: np.dtype(np.float16),
    Precision.BF16: np.dtype(ml_dtypes.bfloat16),
}
CODE_BITS = {Precision.T1_58: 2, Precision.I4: 4, Precision.I8: 8}  # in memory

Slot = Literal["param", "compute", "stable", "optimizer"]
SLOTS: tuple[Slot, ...] = ("param", "compute", "stable", "optimizer")


@dataclass(frozen=True)
class Profile:
    """Arithmetic in precision P computes and accumulates in f32, then rounds its result to P."""

    param: Precision = Precision.F32  # weights of linear layers
    compute: Precision = Precision.F32
    stable: Precision = Precision.F32  # norms, softmax, loss
    optimizer: Precision = Precision.F32

    def __post_init__(self) -> None:
        for slot in SLOTS[1:]:
            value = getattr(self, slot)
            require(
                value in (Precision.F16, Precision.F32),
                f"{value} is a precision for weights only; slot {slot} takes f16 or f32",
            )

    def overridden(self, changes: dict[Slot, Precision]) -> "Profile":
        return replace(self, **{str(slot): value for slot, value in changes.items()})


PRESETS: dict[str, Profile] = {
    "f16": Profile(Precision.F16, Precision.F16),
    "t1_58": Profile(Precision.T1_58, Precision.F16),
}
