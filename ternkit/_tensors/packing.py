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
_BUNDLE = 32  # codes of 5 or 6 bits that are packed together
_LOW_NIBBLES = 0x0F0F0F0F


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


def pack_split(bits: int, codes: np.ndarray) -> np.ndarray:
    """Packs codes of 5 or 6 bits, plus half their range. Each 32 take `bits` words: 4 of low nibbles, then the rest.

    Four neighbours, a quad, lie in the four bytes of a word, and the quads of a word go from its low bits up.
    """
    digits = np.pad(codes, ((0, 0), (0, -codes.shape[1] % _BUNDLE))) + np.int8(1 << bits - 1)
    quads = np.ascontiguousarray(digits, np.int8).view("<u4").reshape(len(codes), -1, _BUNDLE // 4)
    words = np.zeros((*quads.shape[:2], bits), "<u4")
    for quad in range(_BUNDLE // 4):
        word, shift = divmod(quad * (bits - 4), 8)
        words[..., quad // 2] |= (quads[..., quad] & _LOW_NIBBLES) << quad % 2 * 4
        words[..., 4 + word] |= (quads[..., quad] >> 4 & _LOW_NIBBLES) << shift
    return words.reshape(len(codes), -1).view(np.uint8)


def unpack_split(bits: int, packed: np.ndarray, cols: int) -> np.ndarray:
    words = packed.view("<u4").reshape(len(packed), packed.shape[1] // (4 * bits), bits)
    quads = np.empty((*words.shape[:2], _BUNDLE // 4), "<u4")
    upper_mask = ((1 << bits - 4) - 1) * 0x01010101
    for quad in range(_BUNDLE // 4):
        word, shift = divmod(quad * (bits - 4), 8)
        low = words[..., quad // 2] >> quad % 2 * 4 & _LOW_NIBBLES
        quads[..., quad] = low | (words[..., 4 + word] >> shift & upper_mask) << 4
    digits = quads.view(np.int8).reshape(len(packed), words.shape[1] * _BUNDLE)
    return digits[:, :cols] - np.int8(1 << bits - 1)


@dataclass(frozen=True)
class PackedFormat:
    code_range: tuple[int, int]  # the lowest and the highest
    bits: int  # of a code in a backend's memory
    bundle: tuple[int, int]  # so many codes are stored in so many bytes, and a row is whole bundles
    group: int  # inputs that share a scale where ternkit chooses: calibrated weights, and inputs rounded to int8
    pack: Callable[[np.ndarray], np.ndarray]  # int8 (rows, cols) to bytes
    unpack: Callable[[np.ndarray, int], np.ndarray]  # bytes and the number of columns to int8 (rows, cols)


def _split_format(bits: int) -> PackedFormat:
    half = 1 << bits - 1
    pack = partial(pack_split, bits)
    unpack = partial(unpack_split, bits)
    return PackedFormat((-half, half - 1), bits=bits, bundle=(_BUNDLE, 4 * bits), group=64, pack=pack, unpack=unpack)


TRITS = PackedFormat((-1, 1), bits=2, bundle=(5, 1), group=128, pack=pack_base3, unpack=unpack_base3)
NIBBLES = PackedFormat((-8, 7), bits=4, bundle=(2, 1), group=32, pack=pack_nibbles, unpack=unpack_nibbles)
FIVE_BITS = _split_format(5)
SIX_BITS = _split_format(6)
BYTES = PackedFormat((-127, 127), bits=8, bundle=(1, 1), group=32, pack=pack_bytes, unpack=lambda x, _: x.view(np.int8))
