"""Layouts of bit fields against Python's own integers, and the kernels' layouts against them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ternkit import TernkitError
from ternkit._plugins.backends import open_backend
from ternkit._tensors.bitfields import BitField, Layout, View
from ternkit._tensors.precision import Precision
from ternkit._tensors.tensor import Tensor
from ternkit._weights.synthetic import random_matrix
from ternkit_cpu._native import address, lib
from ternkit_cpu._weights import PanelStore

SHAPE = (21, 100)


def decoded_in_c(layout, words):
    fields = [
        (at, field.bits, field.signed, field.zero) for field, at in zip(layout.fields, layout.offsets, strict=True)
    ]
    size = -(-layout.bits // 8)
    values = np.empty((*words.shape, len(fields)), np.int64)
    data = b"".join(int(word).to_bytes(size, "little") for word in words.ravel())
    lib.tk_decode_bitfields(fields, len(fields), data, size, words.size, address(values))
    return values


def test_the_worked_examples():
    layout = Layout.of([BitField(8), BitField(12, signed=True), BitField(16)], first_highest=True)
    assert layout.offsets == (28, 16, 0)
    assert layout.pack(np.array([0xAB, -2, 0x1234])) == 0xABFFE1234
    assert layout.unpack(np.array(0xABFFE1234)).tolist() == [0xAB, -2, 0x1234]
    assert View(BitField(16), 8).split(np.array(0x1234)).tolist() == [0x34, 0x12]
    assert View(BitField(16), 8).concatenate(np.array([0x34, 0x12])) == 0x1234
    assert View(BitField(16, signed=True), 8).split(np.array(-1234)).tolist() == [46, -5]
    assert View(BitField(8, signed=True), 4).concatenate(np.array([15, -1])) == -1


@st.composite
def fields(draw, most=64):
    bits = draw(st.sampled_from([most, *range(1, most)]))
    signed = draw(st.booleans())
    return BitField(bits, signed, 0 if signed or bits == 64 else draw(st.integers(0, 2**bits - 1)))


def values_of(field):
    return st.sampled_from([field.lowest, field.highest]) | st.integers(field.lowest, field.highest)


@given(st.data(), st.integers(1, 8), st.booleans())
def test_words_are_their_fields_bits_side_by_side(data, count, first_highest):
    chosen = [data.draw(fields(64 // count)) for _ in range(count)]
    layout = Layout.of(chosen, first_highest)
    rows = data.draw(st.lists(st.tuples(*map(values_of, chosen)), min_size=1, max_size=4))
    digits = [[f"{(v + s.zero) % 2**s.bits:0{s.bits}b}" for v, s in zip(row, chosen, strict=True)] for row in rows]
    values = np.array(rows, np.uint64 if chosen == [BitField(64)] else np.int64)
    words = layout.pack(values)
    assert words.tolist() == [int("".join(row if first_highest else row[::-1]), 2) for row in digits]
    assert layout.unpack(words).tolist() == decoded_in_c(layout, words).view(values.dtype).tolist() == values.tolist()


@given(st.data(), fields(), st.integers(1, 64))
def test_split_and_concatenate_are_inverses(data, whole, width):
    view = View(whole, width)
    value = data.draw(values_of(whole))
    pieces = view.split(np.array([value]))
    assert sum(piece << width * i for i, piece in enumerate(pieces[0].tolist())) == value + whole.zero
    assert view.concatenate(pieces).tolist() == [value]
    others = np.array([data.draw(values_of(field)) for field in view.pieces.fields], pieces.dtype)
    assert view.split(view.concatenate(others)).tolist() == others.tolist()


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (
            lambda: Layout.of([BitField(4), BitField(4, True)]).pack(np.array([[0, 0], [15, 8]])),
            "8 does not fit field 1",
        ),
        (lambda: Layout.of([BitField(2, zero=1)]).pack(np.array([-2])), "-2 does not fit field 0: -1 to 2"),
        (lambda: Layout.of([BitField(8)]).pack(np.array([0.5])), "takes 1 integers"),
        (lambda: Layout.of([BitField(4)]).unpack(np.array([16])), "of 4 bits"),
        (lambda: Layout.of([BitField(33), BitField(32)]), "within 64 bits"),
        (lambda: Layout((BitField(4), BitField(4)), (3, 0)), "overlap"),
        (lambda: View(BitField(8, signed=True), 4).split(np.array(128)), "128 does not fit"),
        (lambda: BitField(0), "1 to 64"),
        (lambda: BitField(2, zero=4), "cannot stand for zero"),
    ],
)
def test_what_does_not_fit_is_refused(attempt, cause):
    with pytest.raises(TernkitError, match=cause):
        attempt()


@pytest.fixture(params=[(p, latent) for p in (Precision.T1_58, Precision.I4) for latent in (False, True)], ids=str)
def matrix(request):
    """A tensor, its codes and their width. Stored codes and latents reach the kernels' layouts by different routes."""
    precision, latent = request.param
    tensor = random_matrix(np.random.default_rng(0), SHAPE, precision)
    latents = Tensor(Precision.F32, SHAPE, tensor.floats(), tensor.scales, rounds_to=precision)
    return latents if latent else tensor, tensor.codes(), 2 if precision is Precision.T1_58 else 4


def test_the_cpus_panels(matrix):
    """As tk.h has it: input j of quad q is field q of byte j."""
    tensor, codes, bits = matrix
    offsets = tuple(8 * j + bits * q for q in range(8 // bits) for j in range(4))
    layout = Layout((BitField(bits, zero={2: 1, 4: 8}[bits]),) * len(offsets), offsets)
    store = PanelStore(open_backend("cpu")._engine)
    store.add([tensor])
    words = store[tensor].owners[0].view(np.uint32).reshape(2, -1, 16).transpose(0, 2, 1).reshape(32, -1)
    for values in (layout.unpack(words), decoded_in_c(layout, words)):
        assert np.array_equal(values.reshape(32, -1)[: SHAPE[0], : SHAPE[1]], codes)


def test_the_shaders_words(matrix, vulkan):
    """As codes.glsl has it: two's complement, the first quad in the top bits of each byte, and zeros after a row."""
    from ternkit_vulkan._commands import Copy

    tensor, codes, bits = matrix
    offsets = tuple(8 * j + 8 - bits * (q + 1) for q in range(8 // bits) for j in range(4))
    layout = Layout((BitField(bits, signed=True),) * len(offsets), offsets)
    backend = open_backend("vulkan")
    with backend._device.held():
        (part,) = backend._store.matrix(tensor).parts
        (staging,) = backend._space.staging.place([part.words.size])
        backend._space.copy([Copy(part.words, staging)])
    expected = layout.pack(np.pad(codes, ((0, 0), (0, 28))).reshape(SHAPE[0], -1, len(offsets)))
    assert np.array_equal(staging.view(np.uint32), expected.ravel())
