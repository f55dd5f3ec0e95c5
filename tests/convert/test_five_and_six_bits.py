"""i5 and i6 in files, in other formats, in training, and on backends that lack them."""

import textwrap

import gguf
import numpy as np
import pytest

import ternkit
from calibrating import WHOLE_BLOCKS, divergence, write_llama
from support import error
from ternkit._plugins.importing import open_source
from ternkit._program import compile_on
from ternkit._tensors import to_latent
from ternkit._weights import random_matrix
from ternkit.plugin import Builder, Precision, ReferenceBackend, Scales, Step, Tensor, ops

IDS = list(range(3, 40))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"), **WHOLE_BLOCKS)


@pytest.mark.parametrize("bits", [5, 6])
def test_the_bytes_are_those_of_the_manual(bits):
    half = 1 << bits - 1
    codes = np.random.default_rng(0).integers(-half, half, (1, 70), np.int8)
    expected = bytearray(3 * 4 * bits)
    for at, code in enumerate([*codes[0].tolist(), *[0] * 26]):
        start = at // 32 * 4 * bits + at % 4
        quad = at % 32 // 4
        expected[start + 4 * (quad // 2)] |= (code + half) % 16 << 4 * (quad % 2)
        expected[start + 16 + 4 * (quad * (bits - 4) // 8)] |= (code + half) // 16 << quad * (bits - 4) % 8
    tensor = Tensor.from_codes(Precision(f"i{bits}"), codes, Scales(np.ones((1, 1), np.float32), 70))
    assert tensor.data.tobytes() == expected and np.array_equal(tensor.codes(), codes)


def test_each_bit_takes_off_most_of_the_loss(folder, tmp_path):
    losses = []
    for precision in ("i4", "i5", "i6"):
        ternkit.convert(folder, tmp_path / "m.nnmodel", precision=precision)
        losses.append(divergence(folder, tmp_path / "m.nnmodel"))
    assert losses[2] < losses[1] / 2 < losses[0] / 4


@pytest.mark.parametrize(("precision", "kind"), [("i5", "Q5_0"), ("i6", "Q8_0")])
def test_gguf_holds_the_same_weights(precision, kind, folder, tmp_path):
    ternkit.convert(folder, ours := tmp_path / "m.nnmodel", precision=precision)
    ternkit.convert(ours, tmp_path / "m.gguf")
    (stored,) = (t for t in gguf.GGUFReader(tmp_path / "m.gguf").tensors if t.name == "blk.0.ffn_up.weight")
    expected = open_source(ours).weights["blocks.0.ffn.up.weight"].floats()
    assert stored.tensor_type.name == kind
    assert np.array_equal(gguf.dequantize(stored.data, stored.tensor_type), expected)


@pytest.mark.parametrize("suffix", ["onnx", "safetensors"])
def test_other_formats_lose_nothing(suffix, folder, tmp_path):
    ternkit.convert(folder, ours := tmp_path / "m.nnmodel", precision="i5", embedding="i6")
    assert ternkit.convert(ours, theirs := tmp_path / f"m.{suffix}").lossless
    assert error(*(ternkit.load(path, activations="f32").logits(IDS) for path in (theirs, ours))) < 1e-5


@pytest.mark.parametrize("options", [{}, {"lora": 2, "merge": True}])
def test_training_keeps_the_precision(options, folder, tmp_path):
    ternkit.convert(folder, start := tmp_path / "a.nnmodel", precision="i5")
    ternkit.train(textwrap.__file__, 6, resume=start, save=tmp_path / "b.nnmodel", lr=0.02, batch=2, **options)
    before, after = (open_source(path).weights["blocks.0.ffn.up.weight"] for path in (start, tmp_path / "b.nnmodel"))
    assert after.precision is Precision.I5 and not np.array_equal(before.codes(), after.codes())


def test_a_backend_that_lacks_them_gets_i8_and_refuses_to_train():
    class Older(ReferenceBackend):
        def compile(self, program):
            assert program.weights["w"].precision is Precision.I8
            return super().compile(program)

    def product(weight):
        b = Builder({"w": weight})
        return b.finish(b.emit(ops.MatMul, 3, b.input(40), "w"))

    weight = random_matrix(np.random.default_rng(0), (3, 40), Precision.I6, 16)
    x = np.ones((1, 40), np.float32)
    assert error(compile_on(Older(), product(weight)).run(Step.of_rows(x), None), x @ weight.floats().T) < 1e-6
    with pytest.raises(ternkit.TernkitError, match="cannot train i6"):
        compile_on(Older(), product(to_latent(weight)))
