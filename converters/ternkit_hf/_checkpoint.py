"""Reads a spec's parameters from a checkpoint's tensors, and accounts for every one of those."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from ternkit.plugin import Shards, Tensor, TernkitError, about, find_ternary, notes, parameters_of, require
from ternkit_hf import _ternary
from ternkit_hf._layout import Layout
from ternkit_hf._mlx import AffineMatrix
from ternkit_hf._stacking import concatenated, rows_of, stacked

_PROBED_PROJECTIONS = 15
_PROBED_ROWS = 64
_PIECE_VALUES = 1 << 25  # how much of a large tensor is in memory at once, unless it stays in floats


class Checkpoint:
    """Reads parameters from the shards. A `name` is a parameter's; `stored` is a tensor's name in the checkpoint."""

    def __init__(self, layout: Layout, shards: Shards, used: Collection[str]) -> None:
        """`used` are tensors that hold no parameter, and have been read already."""
        self._layout = layout
        self._stored = layout.stored
        self._shards = shards
        self.parameters = {parameter.name: parameter for parameter in parameters_of(layout.spec)}
        self._divides = bool(layout.quantization and layout.quantization.divides)
        latent = layout.quantization and layout.quantization.is_latent

        matrices = [name for name in self.parameters if self._is_matrix(name)]
        self._mlx = {name for name in matrices if self._mlx_names(self._stored(name))[1] in shards.names}
        self._scaled = set() if latent else {f"{layer}.weight" for layer in layout.quantized}  # by a weight_scale
        # AutoBitLinear, whose scale multiplies, also takes its weights as floats.
        self._packed = {name for name in self._scaled if self._divides or not self._holds_floats(name)}
        self._heights = Counter[str]()  # the rows that parameters have in each tensor
        self._check_tensors(used)
        if self._mlx or self._packed:
            self.storage = "mlx" if self._mlx else "packed"
        elif latent:
            self.storage = "latent"
        else:
            self.storage = "baked" if self._looks_baked() else "float"

    def _is_matrix(self, name: str) -> bool:
        return self.parameters[name].role in ("linear", "table", "dense")

    def _holds_floats(self, name: str) -> bool:
        stored = self._stored(name)
        return stored in self._shards.names and self._shards.holds_floats(stored)

    def _mlx_names(self, stored: str) -> list[str]:
        """The tensors of an MLX matrix. Maple's have a scale per row, `row_alpha`, whose negative is the bias."""
        layer = stored.removesuffix(".weight")
        by_row = f"{layer}.row_alpha" in self._shards.names
        return [f"{layer}.{part}" for part in (("weight", "row_alpha") if by_row else ("weight", "scales", "biases"))]

    def _expected_shapes(self) -> dict[str, tuple[int, ...] | None]:
        """The shape of each tensor that must be there, by stored name. None where it is checked on reading."""
        shapes: dict[str, tuple[int, ...] | None] = {}
        for name, parameter in self.parameters.items():
            place = self._layout.place(name)
            rows, cols = parameter.shape
            for stored in place.tensors:
                self._heights[stored] += -(-rows // 4) if name in self._packed else rows // len(place.tensors)
                shape = (self._heights[stored], cols) if self._is_matrix(name) else (self._heights[stored],)
                shapes[stored] = shape[::-1] if place.is_transposed else shape
                if name in self._scaled:
                    shapes[f"{stored}_scale"] = None
                if name in self._mlx:
                    shapes |= dict.fromkeys(self._mlx_names(stored))
        return shapes

    def _check_tensors(self, used: Collection[str]) -> None:
        shapes = self._expected_shapes()
        present = self._shards.names
        _require_none((stored for stored in shapes if stored not in present), "is missing")
        unused = self._layout.unused
        spare = [name for name in present if name not in shapes and name not in used]
        spare = [name for name in spare if not (unused and re.search(unused, name))]
        heads = self._mlx_names(self._stored("head.weight"))
        for head, table in zip(heads, self._mlx_names(self._stored("embedding")), strict=False):
            if head in spare and table in present:  # a tied head may be stored as a copy
                with about(f"tensor {head}"):
                    same = self._are_equal(head, table)
                require(same, f"the config ties {head} to the embedding, but they differ")
                spare.remove(head)
        patterns = self._layout.left_out
        left_out = {name: part for part, pattern in patterns.items() for name in spare if re.search(pattern, name)}
        unknown = (name for name in spare if name not in left_out)
        _require_none(unknown, "would be left unused: the config does not describe it")
        for stored, shape in shapes.items():
            found = self._shards.shape(stored)
            fits = shape in (None, _matrix_shape(found))
            require(fits, f"tensor {stored} has shape {found}, but the config implies {shape}")
        for part, count in Counter(left_out.values()).items():
            notes.info(f"The checkpoint's {part} is left out ({count} of its tensors): ternkit does not run it.")

    def _are_equal(self, first: str, second: str) -> bool:
        if self._shards.shape(first) != self._shards.shape(second):
            return False
        return all(map(np.array_equal, self._row_pieces(first), self._row_pieces(second)))

    def _looks_baked(self) -> bool:
        """Whether the floats are trits times scales. The config does not tell, so a sample of projections decides."""
        names = [name for name, parameter in self.parameters.items() if parameter.role == "linear"]
        sample = names[:: max(1, len(names) // _PROBED_PROJECTIONS) | 1]  # an odd step
        found = 0
        for name in sample:
            with about(f"tensor {self._stored(name)}"), np.errstate(all="ignore"):
                found += find_ternary(next(self._float_pieces(name, in_pieces=True))[:_PROBED_ROWS]) is not None
        return 2 * found > len(sample)

    def _read(self, stored: str) -> np.ndarray:
        values = self._shards.read(stored)
        return values.reshape(_matrix_shape(values.shape))

    def _row_pieces(self, stored: str) -> Iterator[np.ndarray]:
        """A tensor in runs of rows."""
        shape = self._shards.shape(stored)
        if len(shape) != 2 or math.prod(shape) <= _PIECE_VALUES:
            yield self._read(stored)
            return
        step = max(1, _PIECE_VALUES // shape[1])
        for row in range(0, shape[0], step):
            yield self._shards.read(stored, rows=slice(row, min(row + step, shape[0])))

    def _float_pieces(self, name: str, in_pieces: bool) -> Iterator[np.ndarray]:
        """A parameter's floats, in runs of rows. Unless `in_pieces`, each of its tensors is one run."""
        place = self._layout.place(name)
        whole = not in_pieces or place.is_transposed or place.rows is not None
        for stored in place.tensors:
            for values in [self._read(stored)] if whole else self._row_pieces(stored):
                is_float = self._shards.holds_floats(stored)
                require(is_float, "it holds integers, but the config does not say that it is packed")
                values = values.T if place.is_transposed else values
                values = np.ascontiguousarray(values if place.rows is None else values[place.rows])
                yield values.astype(np.float32) + 1 if place.is_offset else self._times_scale(name, values)

    def _times_scale(self, name: str, values: np.ndarray) -> np.ndarray:
        """Applies an AutoBitLinear's scale, which multiplies the bias along with the product."""
        weight = f"{name.rpartition('.')[0]}.weight"
        if weight not in self._scaled or self._divides:
            return values
        scale = _ternary.single_scale(self._shards.read(f"{self._stored(weight)}_scale"))
        return values if scale == 1 else values.astype(np.float32) * scale

    def _from_baked(self, name: str) -> Tensor | None:
        """The trits and scales that a parameter's floats are made of; None if they are not."""
        parts = []
        for values in self._float_pieces(name, in_pieces=True):
            if not (found := find_ternary(values)):
                return None
            parts.append(found)
        return stacked(parts)

    def _from_mlx(self, name: str, stored: str) -> Tensor:
        parameter = self.parameters[name]
        arrays = map(self._shards.read, self._mlx_names(stored))
        words, scales, *biases = (array.reshape(-1, array.shape[2]) if array.ndim == 3 else array for array in arrays)
        if not biases:
            scales = scales.reshape(-1, 1)
        shape = (self._heights[stored], parameter.shape[1])
        matrix = AffineMatrix(words, scales, biases[0] if biases else -scales, shape)
        if parameter.role == "table" and matrix.bits > 2:
            notes.info(f"{stored} has codes of {matrix.bits} bits, and becomes f32; --embedding i8 makes it smaller.")
            return matrix.floats()
        return matrix.ternary() if parameter.is_matrix else matrix.floats()

    def tensor(self, name: str) -> Tensor:
        place = self._layout.place(name)
        stored = place.tensors[0]
        parameter = self.parameters[name]
        with about(f"tensor {stored}"), np.errstate(all="ignore"):  # what is not finite is refused
            if name in self._packed:
                packed = self._read(stored)
                scale = self._shards.read(f"{stored}_scale")
                return _ternary.from_packed(packed, scale, parameter.shape[0], self._divides)
            if self.storage == "baked" and parameter.is_matrix:
                if found := self._from_baked(name):
                    return found
                if parameter.role == "linear":
                    notes.info(f"{stored} is not ternary like the other projections; it keeps its floats.")
            if name in self._mlx:
                tensor = stacked([self._from_mlx(name, part) for part in place.tensors])
                tensor = tensor if place.rows is None else rows_of(tensor, place.rows)
            else:
                values = concatenated(list(self._float_pieces(name, in_pieces=False)))
                if self.storage == "latent" and name.removesuffix(".weight") in self._layout.quantized:
                    return _ternary.from_latent(values)
                tensor = Tensor.from_floats(values)
            tensor.check_finite()
            return tensor


def _matrix_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape as a matrix. Of three axes, a convolution has one of size 1, and joined experts have theirs first."""
    if len(shape) != 3:
        return shape
    return (shape[0], shape[1] * shape[2]) if 1 in shape[1:] else (shape[0] * shape[1], shape[2])


def _require_none(offenders: Iterable[str], complaint: str) -> None:
    if names := list(offenders):
        others = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
        raise TernkitError(f"tensor {names[0]}{others} {complaint}")
