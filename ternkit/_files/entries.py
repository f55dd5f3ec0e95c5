"""Tensors to file entries and back."""

import struct
from dataclasses import replace

import numpy as np

from ternkit._base import Cursor, MappedFile, require, sized
from ternkit._tensors import Precision, Scales, Tensor, absmean_scales, check_scales, packing, row_bytes

DENSE, LATENT, TWO_BIT, BASE3 = range(4)
OUR_DENSE, OUR_LATENT, OUR_PACKED, OUR_BF16_LATENT = range(16, 20)
ALIGNMENT = 64

_HEAD = "BBQQQQ"  # kind, precision, rows, cols, aux bytes, payload bytes
_GRID = "BBQQ"  # the scales' precision, whether they divide, their rows, inputs per group
_TAGS = {Precision.F32: 0, Precision.F16: 2, Precision.BF16: 3, Precision.T1_58: 4, Precision.I4: 16, Precision.I8: 17}
_TAGS |= {Precision.I5: 18, Precision.I6: 19}
_LATENTS = {OUR_LATENT: Precision.F32, OUR_BF16_LATENT: Precision.BF16}
_PRECISIONS = {tag: precision for precision, tag in _TAGS.items()}


def _precision(tag: int, floats_only: bool) -> Precision:
    require(tag in _PRECISIONS and (_PRECISIONS[tag].is_float or not floats_only), f"unsupported precision tag {tag}")
    return _PRECISIONS[tag]


def _payload(
    file: MappedFile, cursor: Cursor, precision: Precision, rows: int, cols: int, scales: Scales | None
) -> Tensor:
    require(rows and cols, "it is empty")
    offset = cursor.position
    data = cursor.take(rows * row_bytes(precision, cols))
    values = np.frombuffer(data, precision.dtype if precision.is_float else np.uint8).reshape(rows, -1)
    return Tensor(precision, (rows, cols), values, scales, file, offset)


def _scales(data: memoryview, precision: Precision, rows: int, group: int, divide: bool = False) -> Scales:
    """Reads and checks scales. They are small, so they are copied, and their pages need not stay resident."""
    scales = Scales(np.frombuffer(data, precision.dtype).reshape(rows, -1).copy(), group, divide)
    check_scales(scales)
    return scales


def _as_latent(tensor: Tensor) -> Tensor:
    return replace(tensor, scales=absmean_scales(tensor))


def read_matrix(file: MappedFile, cursor: Cursor, version: int, latent: bool) -> Tensor:
    """Reads a bare float matrix, which is what versions 4 to 6 hold."""
    precision = _precision(cursor.unpack("B")[0] if version > 4 else 0, floats_only=True)
    rows, cols = cursor.unpack("QQ")
    tensor = _payload(file, cursor, precision, rows, cols, None)
    return _as_latent(tensor) if latent else tensor


def read_plain_entry(file: MappedFile, cursor: Cursor, ternary: bool) -> Tensor:
    kind, tag, rows, cols, aux_bytes, size = cursor.unpack(_HEAD)
    require(kind <= BASE3, f"unknown kind {kind}")
    require((kind != DENSE) == ternary, f"kind {kind} does not fit a {'ternary' if ternary else 'float'} parameter")
    require(rows and cols, "it is empty")
    aux = cursor.take(aux_bytes)
    if kind in (DENSE, LATENT):  # as in neuralnet.cpp, any other tag means f32
        precision = Precision.F16 if tag == _TAGS[Precision.F16] else Precision.F32
        require(size == rows * row_bytes(precision, cols), "its size does not match its shape")
        tensor = _payload(file, cursor, precision, rows, cols, None)
        if kind == LATENT and len(aux) == 4 * rows:
            return replace(tensor, scales=_scales(aux, Precision.F32, rows, cols))
        return _as_latent(tensor) if kind == LATENT else tensor

    require(len(aux) == 4 * rows, "it does not have one scale per row")
    scales = _scales(aux, Precision.F32, rows, cols)
    stride = row_bytes(Precision.T1_58, cols) if kind == BASE3 else -(-cols // 16) * 4
    require(size == rows * stride, "its size does not match its shape")
    if kind == BASE3:
        return _payload(file, cursor, Precision.T1_58, rows, cols, scales)
    words = np.frombuffer(cursor.take(size), np.uint8).reshape(rows, stride)
    return Tensor.from_codes(Precision.T1_58, packing.unpack_two_bit(words, cols), scales)


def read_our_entry(file: MappedFile, cursor: Cursor, name: str) -> Tensor:
    kind, tag, rows, cols, aux_bytes, size = cursor.unpack(_HEAD)
    require(kind in (OUR_DENSE, OUR_PACKED, *_LATENTS), f"unknown kind {kind}")
    declared = _precision(tag, floats_only=False)
    require(declared.is_float == (kind == OUR_DENSE), f"kind {kind} does not fit precision {declared}")
    precision = _LATENTS.get(kind, declared)
    aux = Cursor(cursor.take(aux_bytes))
    require(aux.sized("H") == name.encode(), "another tensor stands in its place")
    scales = None
    if kind != OUR_DENSE:
        tag, divide, grid_rows, group = aux.unpack(_GRID)
        require(grid_rows and group and cols, "its scale grid is empty")
        stored = _precision(tag, floats_only=True)
        grid = aux.take(grid_rows * row_bytes(stored, -(-cols // group)))
        scales = _scales(grid, stored, grid_rows, group, bool(divide))
    require(size == rows * row_bytes(precision, cols), "its size does not match its shape")
    tensor = _payload(file, cursor, precision, rows, cols, scales)
    return replace(tensor, rounds_to=declared) if kind in _LATENTS else tensor


def fits_plain_entry(tensor: Tensor, ternary: bool) -> bool:
    scales = tensor.scales
    if not ternary:
        return tensor.precision in (Precision.F32, Precision.F16) and not scales
    if not scales or scales.divide or scales.values.shape != (tensor.shape[0], 1):
        return False
    trits_or_latents = tensor.effective is Precision.T1_58 and tensor.precision in (Precision.T1_58, Precision.F32)
    return trits_or_latents and Precision.of(scales.values) is Precision.F32


def _head(kind: int, tag: int, tensor: Tensor, aux: bytes) -> bytes:
    return struct.pack(f"<{_HEAD}", kind, tag, *tensor.shape, len(aux), tensor.data.nbytes) + aux


def plain_entry_head(tensor: Tensor) -> bytes:
    """All of an entry but its payload. neuralnet.cpp skips a latent's scales; they make a resumed run exact."""
    if not tensor.scales:
        return _head(DENSE, _TAGS[tensor.precision], tensor, b"")
    return _head(LATENT if tensor.is_latent else BASE3, 0, tensor, tensor.scales.values.tobytes())


def our_entry_head(tensor: Tensor, name: str, position: int) -> bytes:
    """All of an entry but its payload, padded so that the payload is aligned if the entry starts at `position`."""
    kind = OUR_DENSE
    aux = sized("H", name.encode())
    if scales := tensor.scales:
        require(tensor.precision is not Precision.F16, f"tensor {name}: a file holds latents in f32 or bf16, not f16")
        kind = next((kind for kind, held in _LATENTS.items() if held is tensor.precision), OUR_PACKED)
        grid = (_TAGS[Precision.of(scales.values)], scales.divide, len(scales.values), scales.group)
        aux += struct.pack(f"<{_GRID}", *grid) + scales.values.tobytes()
    aux += bytes(-(position + struct.calcsize(f"<{_HEAD}") + len(aux)) % ALIGNMENT)
    return _head(kind, _TAGS[tensor.effective], tensor, aux)
