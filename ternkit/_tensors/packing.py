"""The packed formats: which codes each holds, and how those go into bytes.

A code is a weight's small integer, which its scale multiplies. Each row is packed on its own, first code lowest.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ternkit._base import require
from ternkit._tensors.bitfields import BitField, View

_ALL_BYTES = np.arange(256)
_BASE3 = (_ALL_BYTES[:, None] // 3 ** np.arange(5) % 3 - 1).astype(np.int8)
_TWO_BIT = View(BitField(8), 2, zero=2).split(_ALL_BYTES)
_NIBBLE_PAIR = View(BitField(8), 4, zero=8)


def _unpack(table: np.ndarray, packed: np.ndarray, cols: int) -> np.ndarray:
    """Looks each byte up in `table` (256, codes in a byte), and drops the padding."""
    return table.take(packed, axis=0).reshape(len(packed), -1)[:, :cols]


unpack_base3 = partial(_unpack, _BASE3)
unpack_nibbles = partial(_unpack, _NIBBLE_PAIR.split(_ALL_BYTES))


def pack_base3(trits: np.ndarray) -> np.ndarray:
    """(rows, K) int8 to (rows, ceil(K / 5)) bytes of digits `trit + 1`, padded with 1."""
    rows, cols = trits.shape
    digits = np.ones((rows, -(-cols // 5) * 5), np.uint8)
    np.add(trits, 1, out=digits[:, :cols].view(np.int8), casting="unsafe")
    packed = digits[:, 4::5].copy()
    for place in reversed(range(4)):
        packed *= 3
        packed += digits[:, place::5]
    return packed


def unpack_two_bit(packed: np.ndarray, cols: int) -> np.ndarray:
    """Trits from neuralnet.cpp's 2-bit code, which is trit + 2."""
    trits = _unpack(_TWO_BIT, packed, cols)
    require(trits.min() >= -1, "holds the 2-bit code 0, which is no trit")
    return trits


def pack_nibbles(values: np.ndarray) -> np.ndarray:
    even = np.pad(values, ((0, 0), (0, 1))) if values.shape[1] % 2 else values
    return _NIBBLE_PAIR.concatenate(even.reshape(len(even), even.shape[1] // 2, 2))


def pack_bytes(codes: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(codes, np.int8).view(np.uint8)


@dataclass(frozen=True)
class PackedFormat:
    code_range: tuple[int, int]  # the lowest and the highest
    bits: int  # of a code in a backend's memory
    per_byte: int  # codes in a stored byte
    group: int  # inputs that share a scale where ternkit chooses: calibrated weights, and inputs rounded to int8
    pack: Callable[[np.ndarray], np.ndarray]  # int8 (rows, cols) to bytes
    unpack: Callable[[np.ndarray, int], np.ndarray]  # bytes and the number of columns to int8 (rows, cols)


TRITS = PackedFormat((-1, 1), bits=2, per_byte=5, group=128, pack=pack_base3, unpack=unpack_base3)
NIBBLES = PackedFormat((-8, 7), bits=4, per_byte=2, group=32, pack=pack_nibbles, unpack=unpack_nibbles)
BYTES = PackedFormat((-127, 127), bits=8, per_byte=1, group=32, pack=pack_bytes, unpack=lambda x, _: x.view(np.int8))
