"""Small integers to bytes and back. Each row is packed on its own, first value lowest."""

import numpy as np

from ternkit._base.errors import require
from ternkit._tensors.bitfields import Slot, View

_BYTES = np.arange(256)
_BASE3 = (_BYTES[:, None] // 3 ** np.arange(5) % 3 - 1).astype(np.int8)
_TWO_BIT = View(Slot(8), 2, zero=2).split(_BYTES)
_NIBBLE_PAIR = View(Slot(8), 4, zero=8)
_NIBBLES = _NIBBLE_PAIR.split(_BYTES)


def _unpack(packed: np.ndarray, table: np.ndarray, cols: int) -> np.ndarray:
    return table.take(packed, axis=0).reshape(len(packed), -1)[:, :cols]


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


def unpack_base3(packed: np.ndarray, cols: int) -> np.ndarray:
    return _unpack(packed, _BASE3, cols)


def unpack_two_bit(packed: np.ndarray, cols: int) -> np.ndarray:
    """neuralnet.cpp's 2-bit code, t + 2."""
    trits = _unpack(packed, _TWO_BIT, cols)
    require(trits.min() >= -1, "holds the 2-bit code 0, which is no trit")
    return trits


def pack_nibbles(values: np.ndarray) -> np.ndarray:
    even = np.pad(values, ((0, 0), (0, 1))) if values.shape[1] % 2 else values
    return _NIBBLE_PAIR.concatenate(even.reshape(len(even), even.shape[1] // 2, 2))


def unpack_nibbles(packed: np.ndarray, cols: int) -> np.ndarray:
    return _unpack(packed, _NIBBLES, cols)
