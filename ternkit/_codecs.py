"""Small integers to bytes and back. Each row is packed on its own, first value lowest."""

import numpy as np

from ternkit._errors import require

_BYTES = np.arange(256)[:, None]
_BASE3 = (_BYTES // 3 ** np.arange(5) % 3 - 1).astype(np.int8)
_TWO_BIT = ((_BYTES >> 2 * np.arange(4) & 3) - 2).astype(np.int8)
_NIBBLES = ((_BYTES >> 4 * np.arange(2) & 15) - 8).astype(np.int8)


def _pack(values: np.ndarray, zero: int, base: int, per_byte: int) -> np.ndarray:
    """(rows, K) int8 to (rows, ceil(K / per_byte)) bytes of digits `value + zero`, padded with `zero`."""
    rows, cols = values.shape
    digits = np.full((rows, -(-cols // per_byte) * per_byte), zero, np.uint8)
    np.add(values, zero, out=digits[:, :cols].view(np.int8), casting="unsafe")
    packed = digits[:, per_byte - 1 :: per_byte].copy()
    for place in reversed(range(per_byte - 1)):
        packed *= base
        packed += digits[:, place::per_byte]
    return packed


def _unpack(packed: np.ndarray, table: np.ndarray, cols: int) -> np.ndarray:
    return table.take(packed, axis=0).reshape(len(packed), -1)[:, :cols]


def pack_base3(trits: np.ndarray) -> np.ndarray:
    return _pack(trits, zero=1, base=3, per_byte=5)


def unpack_base3(packed: np.ndarray, cols: int) -> np.ndarray:
    return _unpack(packed, _BASE3, cols)


def unpack_two_bit(packed: np.ndarray, cols: int) -> np.ndarray:
    """neuralnet.cpp's 2-bit code, t + 2."""
    trits = _unpack(packed, _TWO_BIT, cols)
    require(trits.min() >= -1, "holds the 2-bit code 0, which is no trit")
    return trits


def pack_nibbles(values: np.ndarray) -> np.ndarray:
    return _pack(values, zero=8, base=16, per_byte=2)


def unpack_nibbles(packed: np.ndarray, cols: int) -> np.ndarray:
    return _unpack(packed, _NIBBLES, cols)
