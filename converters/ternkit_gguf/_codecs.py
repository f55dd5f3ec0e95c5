"""GGUF's block types, as small integers and scales. Every function works on (blocks, bytes) or (blocks, values)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ternkit.plugin import Precision, require


@dataclass(frozen=True)
class BitFields:
    """Codes in bit fields: value `run * i + j` of a run of bytes is at `shifts[i]` of byte j. `zero` stands for 0."""

    run: int
    shifts: Sequence[int]
    zero: int

    def unpack(self, data: np.ndarray) -> np.ndarray:
        if self.run == 1:  # numpy interleaves single bytes slowly, so each byte's codes are looked up together
            return self._table.take(data).view(np.int8)
        return self._shifted(data)

    @cached_property
    def _table(self) -> np.ndarray:
        """For each byte, an integer whose bytes are its codes."""
        return self._shifted(np.arange(256, dtype=np.uint8)[:, None]).view(f"u{len(self.shifts)}").ravel()

    def _shifted(self, data: np.ndarray) -> np.ndarray:
        runs = data.reshape(len(data), -1, self.run)
        mask = (1 << (8 // len(self.shifts))) - 1
        fields = np.stack([runs >> shift & mask for shift in self.shifts], axis=2)
        return fields.reshape(len(data), -1).view(np.int8) - np.int8(self.zero)

    def pack(self, codes: np.ndarray) -> np.ndarray:
        fields = (codes + np.int8(self.zero)).view(np.uint8).reshape(len(codes), -1, len(self.shifts), self.run)
        data = np.zeros_like(fields[:, :, 0])
        for index, shift in enumerate(self.shifts):
            data |= fields[:, :, index] << shift
        return data.reshape(len(codes), -1)


def _leading_trits(fractions: np.ndarray) -> np.ndarray:
    """The first base-3 digit, less 1, of each byte as a fraction of 256."""
    return (fractions >= 171).view(np.int8) - (fractions < 86).view(np.int8)


@dataclass(frozen=True)
class Fractions:
    """Trits in bytes that are base-3 fractions of 256. Value `size * i + j` of a run is digit i of its byte j."""

    runs: Sequence[tuple[int, int]]  # bytes, and digits in each

    def unpack(self, data: np.ndarray) -> np.ndarray:
        digits = []
        start = 0
        for size, count in self.runs:
            # Multiplying by 3 shifts the leading digit out of the byte.
            digits += [data[:, start : start + size] * np.uint8(3**place) for place in range(count)]
            start += size
        return _leading_trits(np.concatenate(digits, axis=1))

    def pack(self, codes: np.ndarray) -> np.ndarray:
        parts = []
        start = 0
        for size, count in self.runs:
            digits = (codes[:, start : start + size * count] + 1).astype(np.uint16).reshape(-1, count, size)
            number = sum((digits[:, place] * 3 ** (4 - place) for place in range(1, count)), digits[:, 0] * 81)
            parts.append((number * 256 + 242) // 243)
            start += size * count
        return np.concatenate(parts, axis=1).astype(np.uint8)


@dataclass(frozen=True)
class Codec:
    """A block type: `block` weights take `size` bytes, for their codes and one f16 scale before or after them."""

    name: str
    type: int
    block: int
    size: int
    scale_first: bool
    precision: Precision  # that its codes are read as
    unpack: Callable[[np.ndarray], np.ndarray]
    pack: Callable[[np.ndarray], np.ndarray] | None = None

    def row_size(self, cols: int) -> int:
        return cols // self.block * self.size

    def in_rows(self, data: np.ndarray) -> np.ndarray:
        """A tensor's bytes (rows, row_size), with each row's own in its place."""
        return data

    def decode_rows(self, data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Codes (rows, cols) and scales (rows, groups), from some rows of `in_rows`."""
        codes, scales = self.decode(data.reshape(-1, self.size))
        return codes.reshape(len(data), -1), scales.reshape(len(data), -1)

    def decode(self, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Codes (blocks, block) and scales (blocks, the groups in a block)."""
        scales, data = (blocks[:, :2], blocks[:, 2:]) if self.scale_first else (blocks[:, -2:], blocks[:, :-2])
        return self.unpack(data), np.ascontiguousarray(scales).view(np.float16)

    def encode(self, codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
        assert self.pack
        parts = [scales.astype(np.float16).view(np.uint8), self.pack(codes)]
        return np.concatenate(parts if self.scale_first else parts[::-1], axis=1)


class _SubBlocks(Codec):
    """Q6_K: the last bytes before the scale multiply it, one for each 16 weights."""

    def decode(self, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        codes, scales = super().decode(blocks)
        with np.errstate(invalid="ignore"):  # the caller refuses a scale that is not finite
            return codes, scales.astype(np.float32) * blocks[:, -18:-2].view(np.int8)


@dataclass(frozen=True, kw_only=True)
class _ScaledRows(Codec):
    """ik_llama.cpp's types: a row starts with its one scale, and its blocks hold only codes."""

    scale: Precision

    def row_size(self, cols: int) -> int:
        return self.scale.dtype.itemsize + super().row_size(cols)

    def decode_rows(self, data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scales, blocks = np.hsplit(data, [self.scale.dtype.itemsize])
        codes = self.unpack(blocks.reshape(-1, self.size))
        return codes.reshape(len(data), -1), np.ascontiguousarray(scales).view(self.scale.dtype)


class _FourRows(_ScaledRows):
    """IQ2_BN_R4: four rows have their four scales first, and then take turns with four bytes of codes each."""

    def in_rows(self, data: np.ndarray) -> np.ndarray:
        require(len(data) % 4 == 0, f"damaged: its {len(data)} rows are no whole groups of 4")
        turns = data.view(np.uint32).reshape(len(data) // 4, -1, 4)  # (groups, turns, the rows of a group)
        return turns.swapaxes(1, 2).copy().view(np.uint8).reshape(data.shape)


def _iq1_bn(data: np.ndarray) -> np.ndarray:
    """Three bytes hold 15 of each 16 trits, and the last byte every 16th. A byte's first trit is its lowest digit."""
    shifts = np.array([81, 27, 9, 3, 1], np.uint8)
    fifteen = (data[:, :12, None] * shifts).reshape(-1, 4, 15)
    sixteenth = (data[:, 12:] * shifts[:4]).reshape(-1, 4, 1)
    return _leading_trits(np.concatenate([fifteen, sixteenth], axis=2))


def _signs(data: np.ndarray) -> np.ndarray:
    return np.unpackbits(data, axis=1, bitorder="little").view(np.int8) * 2 - 1


def _five_bits(data: np.ndarray) -> np.ndarray:
    return _NIBBLES.unpack(data[:, 4:]) + 8 * _signs(data[:, :4])


def _pack_five_bits(codes: np.ndarray) -> np.ndarray:
    fifth = np.packbits(codes >= 0, axis=1, bitorder="little")
    return np.concatenate([fifth, _NIBBLES.pack((codes & 15) - 8)], axis=1)


def _six_bits(data: np.ndarray) -> np.ndarray:
    return BitFields(64, (0, 4), 0).unpack(data[:, :128]) + 16 * BitFields(32, _RISING, 2).unpack(data[:, 128:192])


_RISING = (0, 2, 4, 6)
_FALLING = (6, 4, 2, 0)
_TQ1 = Fractions([(32, 5), (16, 5), (4, 4)])
_PTQ1 = Fractions([(16, 5), (8, 5), (2, 4)])
_TQ2 = BitFields(32, _RISING, 1)
_Q2 = BitFields(1, _RISING, 1)
_IQ2 = BitFields(16, _RISING, 1)
_IQ2_R4 = BitFields(4, _RISING, 1)
_NIBBLES = BitFields(16, (0, 4), 8)

TQ1_0 = Codec("TQ1_0", 34, 256, 54, False, Precision.T1_58, _TQ1.unpack, _TQ1.pack)
TQ2_0 = Codec("TQ2_0", 35, 256, 66, False, Precision.T1_58, _TQ2.unpack, _TQ2.pack)
Q1_0 = Codec("Q1_0", 41, 128, 18, True, Precision.T1_58, _signs)
Q2_0 = Codec("Q2_0", 42, 64, 18, True, Precision.I4, _Q2.unpack, _Q2.pack)  # its code 3 is +2
Q2_0_G128 = Codec("Q2_0 (128)", 42, 128, 34, True, Precision.I4, _Q2.unpack)  # older Prism files, under the same id
PQ2_0 = Codec("PQ2_0", 142, 128, 34, True, Precision.I4, _Q2.unpack, _Q2.pack)
PTQ1_0 = Codec("PTQ1_0", 143, 128, 28, False, Precision.T1_58, _PTQ1.unpack, _PTQ1.pack)
Q4_0 = Codec("Q4_0", 2, 32, 18, True, Precision.I4, _NIBBLES.unpack, _NIBBLES.pack)
Q5_0 = Codec("Q5_0", 6, 32, 22, True, Precision.I8, _five_bits, _pack_five_bits)
Q8_0 = Codec("Q8_0", 8, 32, 34, True, Precision.I8, lambda x: x.astype(np.int8), lambda codes: codes.view(np.uint8))
Q6_K = _SubBlocks("Q6_K", 14, 256, 210, False, Precision.I8, _six_bits)
IQ1_BN = _ScaledRows("IQ1_BN", 134, 64, 13, True, Precision.T1_58, _iq1_bn, scale=Precision.F16)
IQ2_BN = _ScaledRows("IQ2_BN", 135, 64, 16, True, Precision.T1_58, _IQ2.unpack, scale=Precision.F32)
IQ2_BN_R4 = _FourRows("IQ2_BN_R4", 335, 64, 16, True, Precision.T1_58, _IQ2_R4.unpack, scale=Precision.F32)
CODECS = {
    codec.type: codec
    for codec in (TQ1_0, TQ2_0, Q1_0, Q2_0, PQ2_0, PTQ1_0, Q4_0, Q5_0, Q8_0, Q6_K, IQ1_BN, IQ2_BN, IQ2_BN_R4)
}

FLOATS = {0: Precision.F32, 1: Precision.F16, 30: Precision.BF16}

# I2_S has no blocks: the flattened tensor's trits, then one f32 scale in a tail.
I2_S = 36
I2_S_TAIL = 32
BITNET_TYPES = (I2_S, IQ1_BN.type, IQ2_BN.type, IQ2_BN_R4.type)  # the forks round a product's inputs per token
I2_S_PUBLISHED = BitFields(32, _FALLING, 1)


def i2_s_layouts(cols: int) -> dict[str, BitFields]:
    """I2_S's layouts, by name. bitnet.cpp packs by how it was compiled, and the file does not say which way."""
    return {"x86": I2_S_PUBLISHED, "arm": BitFields(16, _FALLING, 1), "rows": BitFields(cols, _FALLING, 1)}
