"""The precision vocabulary, and profiles that assign a precision to each kind of work."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Literal

import ml_dtypes
import numpy as np

from ternkit._base import TernkitError, require
from ternkit._tensors import packing


class Precision(StrEnum):
    """How values are stored: as floats, or as integer codes times scales. A t1_58 code is a trit: -1, 0 or 1."""

    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"
    T1_58 = "t1_58"
    I4 = "i4"
    I8 = "i8"
    I5 = "i5"
    I6 = "i6"

    @classmethod
    def parse(cls, name: str) -> "Precision":
        """The precision called `name`, or TernkitError with the choices."""
        require(name != "f64", "precision f64 is reserved; use f32")
        require(name in list(cls), f"unknown precision {name!r}; choose from {', '.join(cls)}")
        return cls(name)

    @classmethod
    def of(cls, array: np.ndarray) -> "Precision":
        """The precision of an array of floats, or TernkitError for any other type."""
        for precision, dtype in _DTYPES.items():
            if array.dtype == dtype:
                return precision
        raise TernkitError(f"values of type {array.dtype} are not supported; use f32, f16 or bf16")

    @property
    def is_float(self) -> bool:
        """Whether it is f32, f16 or bf16, and so needs no scales."""
        return self in _DTYPES

    @property
    def dtype(self) -> np.dtype[Any]:
        """The numpy type of a float precision."""
        return _DTYPES[self]

    @property
    def code_bits(self) -> int:
        """The fewest whole bits that hold a code, for a precision that is no float."""
        return PACKED[self].bits

    @property
    def code_range(self) -> tuple[int, int]:
        """The lowest and the highest code, for a precision that is no float."""
        return PACKED[self].code_range

    def holds(self, other: "Precision") -> bool:
        """Whether promotion from `other` to this precision is exact. Only floats have a rank."""
        return self is other or (self is Precision.F32 and other.is_float)


_DTYPES: dict[Precision, np.dtype[Any]] = {
    Precision.F32: np.dtype(np.float32),
    Precision.F16: np.dtype(np.float16),
    Precision.BF16: np.dtype(ml_dtypes.bfloat16),
}
PACKED = {  # coarsest first
    Precision.T1_58: packing.TRITS,
    Precision.I4: packing.NIBBLES,
    Precision.I5: packing.FIVE_BITS,
    Precision.I6: packing.SIX_BITS,
    Precision.I8: packing.BYTES,
}
CALIBRATED = tuple(PACKED)[:-1]  # those that calibration rounds; i8 loses too little to gain by it
BASIC = frozenset(Precision) - {Precision.I5, Precision.I6}  # those that every backend and exporter takes


def has_wider_codes(precision: Precision, than: Precision) -> bool:
    """Whether both are packed, and `precision` holds every code of `than`."""
    return precision in PACKED and than in PACKED and precision.code_bits >= than.code_bits


ProfileField = Literal["param", "compute", "stable", "optimizer"]
PROFILE_FIELDS: tuple[ProfileField, ...] = ("param", "compute", "stable", "optimizer")


@dataclass(frozen=True)
class Profile:
    """A precision for each kind of work. Arithmetic computes and sums in f32, and then rounds its result to that."""

    param: Precision = Precision.F32  # weights of linear layers
    compute: Precision = Precision.F32
    stable: Precision = Precision.F32  # norms, softmax, loss
    optimizer: Precision = Precision.F32

    def __post_init__(self) -> None:
        for name in PROFILE_FIELDS[1:]:
            value = getattr(self, name)
            computable = value in (Precision.F16, Precision.F32)
            require(computable, f"{value} is a precision for weights only; the {name} precision is f16 or f32")

    def overridden(self, changes: dict[ProfileField, Precision]) -> "Profile":
        """A copy with the fields in `changes` replaced."""
        return replace(self, **{str(name): value for name, value in changes.items()})


PRESETS: dict[str, Profile] = {
    "f16": Profile(Precision.F16, Precision.F16),
    "t1_58": Profile(Precision.T1_58, Precision.F16),
}
