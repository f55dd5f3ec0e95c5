"""A stored parameter: what layers, files, converters and backends hand each other."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ternkit._base import MappedFile, require
from ternkit._tensors.precision import PACKED, Precision

GROUP_STEP = 16  # a group of inputs is a whole row or a multiple of this
_BLOCK_VALUES = 1 << 17  # float temporaries of this size stay in cache
_NOT_FINITE = "it holds NaN or infinity"


def row_blocks(rows: int, cols: int) -> Iterator[slice]:
    """Cuts a matrix into runs of rows, so that work on it needs no full-size temporary."""
    step = max(1, _BLOCK_VALUES // cols)
    return (slice(row, min(row + step, rows)) for row in range(0, rows, step))


def in_groups(values: np.ndarray, group: int) -> np.ndarray:
    """(rows, cols) to (rows, groups, group), padded with zeros."""
    padding = -values.shape[1] % group
    return (np.pad(values, ((0, 0), (0, padding))) if padding else values).reshape(len(values), -1, group)


def row_bytes(precision: Precision, cols: int) -> int:
    if precision.is_float:
        return cols * precision.dtype.itemsize
    codes, size = PACKED[precision].bundle
    return -(-cols // codes) * size


@dataclass(frozen=True, eq=False)
class Scales:
    """A matrix's scales: one per tensor, per row, or per `group` of a row's inputs.

    The weights that share a scale are a cell, and the way that a matrix is cut into cells is its grid.
    """

    values: np.ndarray  # (rows or 1, ceil(cols / group)) floats
    group: int
    divide: bool = False  # `values` are divisors, as the source had them: a rounded reciprocal would lose bits

    def factors(self, rows: slice | np.ndarray = slice(None)) -> np.ndarray:
        """The f32 multipliers of some rows: (rows or 1, groups)."""
        values = (self.values if len(self.values) == 1 else self.values[rows]).astype(np.float32)
        return 1 / values if self.divide else values

    def spread(self, rows: slice | np.ndarray, cols: int) -> np.ndarray:
        """`factors` in a shape that broadcasts over (rows, cols)."""
        factors = self.factors(rows)
        return factors if self.group >= cols else factors.repeat(self.group, axis=1)[:, :cols]


@dataclass(frozen=True, eq=False)
class Tensor:
    """A matrix of floats, or of small integers with their scales. A vector has shape (n, 1).

    Floats with scales are latents: they stand for the codes that they round to.
    """

    precision: Precision
    shape: tuple[int, int]
    data: np.ndarray  # floats (rows, cols), or packed bytes (rows, row_bytes)
    scales: Scales | None = None
    file: MappedFile | None = None  # where `data` is mapped from
    offset: int = 0  # of `data` in that file
    rounds_to: Precision = Precision.T1_58  # for latents

    def __post_init__(self) -> None:
        # Native code trusts these sizes.
        rows, cols = self.shape
        require(self.data.flags.c_contiguous, "its values are not contiguous")
        require(self.data.nbytes == rows * row_bytes(self.precision, cols), "its size does not match its shape")
        require(self.precision.is_float or self.scales, "it has no scales")
        if self.scales:
            group = self.scales.group
            grid = self.scales.values
            allowed = group == cols or (0 < group < cols and group % GROUP_STEP == 0)
            require(allowed, f"a group of {group} inputs is neither a row nor a multiple of {GROUP_STEP}")
            require(grid.shape in [(n, -(-cols // group)) for n in (1, rows)], "its scales do not match its shape")
            require(grid.flags.c_contiguous, "its scales are not contiguous")

    @classmethod
    def from_floats(cls, values: np.ndarray) -> "Tensor":
        """A tensor of an array in f32, f16 or bf16. Its first axis becomes the rows, and all others the columns."""
        matrix = np.ascontiguousarray(values).reshape(len(values), -1)
        return cls(Precision.of(matrix), (matrix.shape[0], matrix.shape[1]), matrix)

    @classmethod
    def from_codes(cls, precision: Precision, codes: np.ndarray, scales: Scales) -> "Tensor":
        """Packs int8 codes (rows, cols), which must be within the precision's `code_range`."""
        return cls(precision, (codes.shape[0], codes.shape[1]), PACKED[precision].pack(codes), scales)

    @property
    def is_latent(self) -> bool:
        """Whether it holds latents: floats that round to codes of the precision `rounds_to`."""
        return self.precision.is_float and self.scales is not None

    @property
    def effective(self) -> Precision:
        """The precision that it computes in: `rounds_to` for latents, and else its own."""
        return self.rounds_to if self.is_latent else self.precision

    @property
    def nbytes(self) -> int:
        """The bytes of its data and its scales."""
        return self.data.nbytes + (self.scales.values.nbytes if self.scales else 0)

    def codes(self, rows: slice | np.ndarray = slice(None)) -> np.ndarray:
        """The unpacked int8 codes of some rows, for a precision that is no float."""
        return PACKED[self.precision].unpack(self.data[rows], self.shape[1])

    @np.errstate(over="ignore")
    def floats(self, rows: slice | np.ndarray = slice(None)) -> np.ndarray:
        """The values of some rows as f32."""
        if self.precision.is_float or not self.scales:
            return self.data[rows].astype(np.float32)
        return self.codes(rows) * self.scales.spread(rows, self.shape[1])

    def check_finite(self) -> None:
        """Raises TernkitError if a float or a scale is NaN or infinite."""
        if self.scales:
            check_scales(self.scales)
        if self.precision.is_float:
            # Comparing bits is many times faster than `isfinite` on 16-bit types.
            bits = self.data.view(f"u{self.data.itemsize}")
            infinity = np.array(np.inf, self.data.dtype).view(bits.dtype)
            for block in row_blocks(*self.shape):
                require((bits[block] & infinity).max() < infinity, _NOT_FINITE)

    def release(self) -> None:
        """Drops mapped pages from memory. They come back if `data` is read again."""
        if self.file:
            before = self.scales.values.nbytes if self.scales else 0  # a file has them just ahead of the data
            self.file.release(max(self.offset - before, 0), self.offset + self.data.nbytes)


@np.errstate(all="ignore")
def check_scales(scales: Scales) -> None:
    require(np.isfinite(scales.factors()).all(), "a scale is NaN or infinite")


def finite_weights(values: np.ndarray) -> np.ndarray:
    """Returns `values`, a part of a tensor, or raises TernkitError if one is NaN or infinite."""
    require(np.isfinite(values).all(), _NOT_FINITE)
    return values


def check_result(values: np.ndarray | float) -> None:
    """Raises TernkitError if something that a model computed is NaN or infinite."""
    require(np.isfinite(values).all(), "the model computed NaN or infinity: its weights are broken")


class LazyWeights(Mapping[str, Tensor]):
    """Tensors by name, each made when it is asked for. It keeps none, so that conversion streams."""

    def __init__(self, names: Iterable[str], make: Callable[[str], Tensor]) -> None:
        self._names = dict.fromkeys(names)
        self._make = make

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._make(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
