"""Tensors on the device. Floats lie there as on the host; codes.glsl describes integers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import numpy as np

from ternkit.plugin import Precision, Tensor, require
from ternkit_vulkan._commands import Copy
from ternkit_vulkan._memory import Region, round_up
from ternkit_vulkan._plan import Plan, Temporary, Workspace, flat, groups, spans

FORMATS = {Precision(p): number for number, p in enumerate(["f32", "f16", "bf16", "t1_58", "i4", "i8", "i5", "i6"])}
UNIT = 64  # rows are padded to a multiple of this many codes
_MOST_ROWS = 1 << 17  # of a part, which keeps its grid within any device's
_STAGED_BYTES = 32 << 20
_BUNDLES = {"t1_58": (16, 4), "i4": (8, 4), "i5": (16, 12), "i6": (16, 12), "i8": (4, 4)}  # their codes and bytes


def row_bundles(precision: Precision, cols: int) -> int:
    """The bundles in a row of codes. A shader that writes codes has a thread for each."""
    return round_up(cols, UNIT) // _BUNDLES[precision][0]


@dataclass(frozen=True)
class Part:
    """Some rows of a matrix: as many as one binding holds."""

    first_row: int
    rows: int
    values: Region | None  # floats or latents
    words: Region | None  # integer codes
    scales: Region | None  # f32 multipliers, (rows, groups)


@dataclass(frozen=True)
class Matrix:
    rows: int
    cols: int
    precision: Precision  # that it computes in
    group: int
    parts: list[Part]
    stored: Region | None  # the scales of latents as a file has them, widened to f32

    def operands(self, part: Part) -> dict[str, Any]:
        """The values that give `part` to a shader that includes matrix.glsl or integers.glsl."""
        sizes = {"rows": part.rows, "cols": self.cols, "group": self.group, "first_row": part.first_row}
        return {"words": part.words or part.values, "scales": part.scales, "FORMAT": FORMATS[self.precision], **sizes}


def requantize(plan: Plan, tensor: Tensor, matrix: Matrix) -> Temporary:
    """Rounds latents to codes, and returns floats whose sum is the number that changed."""
    assert tensor.scales
    bundles = [part.rows * row_bundles(matrix.precision, matrix.cols) for part in matrix.parts]
    changes = Temporary(4 * sum(groups(count, 128) for count in bundles))
    done = 0
    for part, count in zip(matrix.parts, bundles, strict=True):
        plan.run(
            "requantize",
            flat(count, 128),
            **matrix.operands(part),
            latents=part.values,
            IS_BF16=tensor.precision is Precision.BF16,
            stored=matrix.stored,
            scale_rows=len(tensor.scales.values),
            divide=tensor.scales.divide,
            changes=changes,
            first_sum=done,
        )
        done += groups(count, 128)
    return changes


class Store:
    """Uploads each tensor once, however many programs use it. After that, only `fetch` moves it."""

    def __init__(self, space: Workspace) -> None:
        self._space = space
        self._matrices = WeakKeyDictionary[Tensor, Matrix]()
        self._widened = WeakKeyDictionary[Tensor, Region]()
        self._stored_codes = WeakKeyDictionary[Tensor, dict[int, Region]]()
        self._gradients = WeakValueDictionary[int, Region]()  # by their address on the host
        self.changed = WeakSet[Tensor]()  # newer on the device than on the host

    def matrix(self, tensor: Tensor, gradient: bool = False) -> Matrix:
        if tensor not in self._matrices:
            self._matrices[tensor] = self._load(tensor, gradient)
            tensor.release()
        return self._matrices[tensor]

    def vector(self, tensor: Tensor) -> Region:
        """A vector as f32. One that is f32 already is used in place, so that training's updates are seen."""
        if tensor.precision is not Precision.F32:
            if tensor not in self._widened:
                self._widened[tensor] = self.constant(tensor.floats())
            return self._widened[tensor]
        first, *others = self.matrix(tensor).parts
        require(not others, f"a vector of {tensor.data.size} values is more than the device can bind")
        assert first.values
        return first.values

    def stored_codes(self, tensor: Tensor) -> dict[int, Region]:
        """A copy of each part's codes from before any Merge changed them, by the part's first row."""
        if tensor not in self._stored_codes:
            words = {part.first_row: part.words for part in self.matrix(tensor).parts if part.words}
            copies = {row: self._space.heap.take(region.size) for row, region in words.items()}
            self._space.copy([Copy(words[row], copies[row]) for row in words])
            self._stored_codes[tensor] = copies
        return self._stored_codes[tensor]

    def constant(self, array: np.ndarray) -> Region:
        return self._upload(np.ascontiguousarray(array, np.float32), self._space.heap.take(4 * array.size))

    def fetch(self, tensors: Iterable[Tensor]) -> None:
        wanted = [tensor for tensor in tensors if tensor in self.changed]
        pairs = []
        scales = []
        for tensor in wanted:
            matrix = self._matrices[tensor]
            pairs += [(p.values, tensor.data[p.first_row : p.first_row + p.rows]) for p in matrix.parts if p.values]
            if matrix.stored and tensor.scales:
                widened = np.empty(tensor.scales.values.shape, np.float32)
                scales.append((tensor.scales.values, widened))
                pairs.append((matrix.stored, widened))
        for batch in self._staged(pairs):
            self._space.copy([Copy(region, staging) for region, staging, _ in batch])
            for _, staging, data in batch:
                data[:] = staging.view()
        for values, widened in scales:
            values[:] = widened
        self.changed.difference_update(wanted)

    def _staged(self, pairs: Iterable[tuple[Region, np.ndarray]]) -> Iterator[list[tuple[Region, Region, np.ndarray]]]:
        """Batches of pieces that fit the staging memory: each piece's region, staging region and host bytes."""
        batches = list[list[tuple[Region, np.ndarray]]]()
        room = 0
        for region, array in pairs:
            data = array.reshape(-1).view(np.uint8)
            for start in range(0, len(data), _STAGED_BYTES):
                piece = data[start : start + _STAGED_BYTES]
                if len(piece) > room:
                    batches.append([])
                    room = _STAGED_BYTES
                batches[-1].append((region.cut(start, len(piece)), piece))
                room -= len(piece)
        for batch in batches:
            places = self._space.staging.place([len(piece) for _, piece in batch])
            yield [(region, staging, piece) for (region, piece), staging in zip(batch, places, strict=True)]

    def _upload(self, array: np.ndarray, region: Region) -> Region:
        for batch in self._staged([(region, array)]):
            for _, staging, data in batch:
                staging.view()[:] = data
            self._space.copy([Copy(staging, target) for target, staging, _ in batch])
        return region

    def _floats(self, data: np.ndarray, gradient: bool) -> Region:
        """Uploads floats. Gradients that share their memory on the host share it on the device too."""
        region = self._gradients.get(data.ctypes.data) if gradient else None
        if not region or region.size < data.nbytes:
            region = self._space.heap.take(data.nbytes)
            if gradient:
                self._gradients[data.ctypes.data] = region
        return self._upload(data, region)

    def _load(self, tensor: Tensor, gradient: bool) -> Matrix:
        """Uploads a tensor in parts. These depend on the shape alone, so a weight, its gradient and moments match."""
        rows, cols = tensor.shape
        scales = tensor.scales
        most = self._space.device.gpu.binding_bytes // (4 * cols)
        most = min(most, _MOST_ROWS) if cols > 1 else most
        parts = [self._part(tensor, first, count, gradient) for first, count in spans(rows, most)]
        stored = self.constant(scales.values) if scales and tensor.is_latent else None
        matrix = Matrix(rows, cols, tensor.effective, scales.group if scales else cols, parts, stored)
        if stored:
            plan = Plan(self._space)
            requantize(plan, tensor, matrix)
            plan.record().submit()
        return matrix

    def _part(self, tensor: Tensor, first: int, count: int, gradient: bool) -> Part:
        rows = slice(first, first + count)
        cols = tensor.shape[1]
        data = tensor.data[rows]
        if not tensor.scales:
            return Part(first, count, self._floats(data, gradient), None, None)
        factors = tensor.scales.factors(rows)
        scales = self.constant(np.broadcast_to(factors, (count, factors.shape[1])))
        bundles = count * row_bundles(tensor.effective, cols)
        words = self._space.heap.take(bundles * _BUNDLES[tensor.effective][1])
        if tensor.is_latent:
            return Part(first, count, self._floats(data, False), words, scales)
        (stored,) = self._space.scratch.place([round_up(data.nbytes, 4)])
        plan = Plan(self._space)
        plan.run(
            "repack",
            flat(bundles, 128),
            stored=self._upload(data, stored),
            words=words,
            rows=count,
            cols=cols,
            row_bytes=data.shape[1],
            FORMAT=FORMATS[tensor.precision],
        )
        plan.record().submit()
        return Part(first, count, None, words, scales)
