"""The file format, against neuralnet.cpp's own files and bytes laid out by hand."""

import hashlib
import json
import struct
import threading
import zlib
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

import ternkit
from containers import NOTHING, container, entry, record
from support import BACKENDS, outside_file
from ternkit._plugins.importing import open_source
from ternkit._tensors import packing
from ternkit.plugin import Precision, Shards

ROW = np.array([1.5, -1, 0, 0.25, -2, 0.5, 1.75, -1], np.float32)
TRITS = np.array([1, -1, 0, 0, -1, 0, 1, -1])
ONE = struct.pack("<f", 1)
HALF = struct.pack("<f", 0.5)


SPEC = record(type=1, layer_dims=[8, 1], weight_quant=1)
BIAS = entry(0, 1, b"", HALF)
PACKED = entry(3, 8, ONE, bytes.fromhex("2673")) + BIAS
EXAMPLE = container(7, SPEC + PACKED)
HALVES = b"\2" + struct.pack("<QQ", 1, 8) + ROW.astype("<f2").tobytes() + b"\0" + struct.pack("<QQ", 1, 1) + HALF
FORMS = {
    "v4": container(4, SPEC + struct.pack("<QQ", 1, 8) + ROW.tobytes() + struct.pack("<QQ", 1, 1) + HALF),
    "v5": container(5, SPEC + HALVES),
    "v6": container(6, SPEC + HALVES),
    "v7": EXAMPLE,
    "v7 two-bit": container(7, SPEC + entry(2, 8, ONE, bytes.fromhex("a779aaaa")) + BIAS),
    "v7 checkpoint": container(7, SPEC + entry(1, 8, b"", ROW.tobytes()) + BIAS, role=1),
    "v7 with more": container(7, record(type=1, layer_dims=[8, 1], weight_quant=1, note="x") + PACKED) + b"extra",
    "v8": container(8, SPEC + NOTHING + PACKED),
    "v8 named type": container(8, record(type="MLP", layer_dims=[8, 1], weight_quant=1) + NOTHING + PACKED),
    "v8 with state": container(
        8, SPEC + record(optimizer_blob_count=1) + BIAS + entry(1, 8, b"", ROW.tobytes()) + BIAS, 1
    ),
}


def test_the_hand_made_files_are_those_of_the_specification():
    assert hashlib.sha256(EXAMPLE).hexdigest() == "eed1294ec97960d004dc8b675ceed950f62021bcd8f516abaa63622b018e7b74"
    assert FORMS["v8"][-37:-5].hex() == "7df13ad226fccc08c739e53fab028fc1641b60fb7483ae67ef951489c804d2c0"


@pytest.mark.parametrize("form", FORMS)
def test_every_version_is_read_and_written_as_the_193_bytes(form, tmp_path):
    (tmp_path / "in.bin").write_bytes(FORMS[form])
    model = ternkit.load(tmp_path / "in.bin", activations="f32")
    assert np.array_equal(model.predict(np.eye(8))[:, 0], TRITS + 0.5)
    model.save(tmp_path / "out.nnmodel")
    written = (tmp_path / "out.nnmodel").read_bytes()
    assert written[:193] == EXAMPLE
    ends = [0, 107, 147, 185, 193]
    table = b"".join(struct.pack("<QI", end, zlib.crc32(EXAMPLE[start:end])) for start, end in pairwise(ends))
    assert written[193:] == b"TKCS" + table + struct.pack("<I", 4) + b"TKCS"


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["gpt_learned_ln_gelu", "gpt_rope_rms_swiglu", "gpt_sin_rms_gelu", "mlp_layernorm"])
def test_neuralnet_cpp_logits(name, backend, tmp_path):
    expected = json.loads(outside_file(f"data/upstream-v4/{name}.json").read_text())
    original = outside_file(f"data/upstream-v4/{expected['model']}")
    assert ternkit.convert(original, tmp_path / "m.nnmodel").lossless
    assert open_source(tmp_path / "m.nnmodel").origin["form"] == "plain"
    for path in (original, tmp_path / "m.nnmodel"):
        model = ternkit.load(path, backend, activations="f32")
        actual = (
            model.predict(expected["inputs"])
            if "inputs" in expected
            else [model.logits(ids) for ids in expected["tokens"]]
        )
        np.testing.assert_allclose(actual, expected["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"GGUF" + EXAMPLE[4:], "does not begin with NNNN"),
        (container(9, SPEC + PACKED), "version 9"),
        (container(7, SPEC + PACKED, role=2), "role 2"),
        (container(7, record(type=5)), "'CNN'"),
        (container(7, record(type="RAPT")), "'RAPT'"),
        (container(7, record(type=1, layer_dims=[8, 1], norm_type=7)), "unknown norm_type 7"),
        (container(7, record(type=1, layer_dims=[8, 2**40])), "widths"),
        (container(7, record(type="ternkit", format_version=99)), "upgrade"),
        (container(7, SPEC + entry(4, 8, ONE, bytes(8)) + BIAS), "unknown kind 4"),
        (container(7, SPEC + entry(0, 8, b"", ROW.tobytes()) + BIAS), "does not fit a ternary"),
        (container(7, SPEC + entry(3, 8, b"", b"yy") + BIAS), "one scale per row"),
        (container(7, SPEC + entry(3, 9, ONE, b"yy") + BIAS), "its shape is (1, 9)"),
        (container(7, SPEC + entry(2, 8, ONE, bytes(4)) + BIAS), "code 0"),
        (container(7, SPEC + entry(0, 2**40, b"", b"", rows=2**40)), "does not fit"),
        (FORMS["v8"].replace(b"\x26\x73", b"\x26\x74"), "SHA-256"),
        (FORMS["v8"][:-1], "footer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(data, cause, tmp_path, refused):
    (tmp_path / "m.nnmodel").write_bytes(data)
    assert cause in refused("convert", tmp_path / "m.nnmodel", tmp_path / "out.nnmodel")


def test_any_cut_or_flipped_bit_of_our_form_is_found(bitnet_file, tmp_path):
    data = bitnet_file.read_bytes()
    path = tmp_path / "m.nnmodel"
    for at in [*range(40), *range(40, len(data), 1999), *range(len(data) - 40, len(data))]:
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(ternkit.TernkitError):
                ternkit.load(path)


@given(st.integers(0, len(EXAMPLE) - 1), st.integers(0, 255))
def test_a_file_without_checksums_loads_or_is_refused(tmp_path_factory, at, byte):
    path = tmp_path_factory.mktemp("fuzz") / "m.nnmodel"
    path.write_bytes(EXAMPLE[:at] + bytes([byte]) + EXAMPLE[at + 1 :])
    try:
        assert ternkit.load(path).predict(np.eye(8)).shape == (8, 1)
    except ternkit.TernkitError as refusal:
        assert str(refusal).startswith(str(path))


def test_a_system_that_allows_no_more_threads(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert open_source("default", threads=1).origin["checksums"]
    with pytest.raises(ternkit.TernkitError, match="cannot start 2 threads"):
        open_source("default", threads=2)


def test_our_form_is_aligned_and_foreign_to_neuralnet_cpp(bitnet_file):
    assert record(type="ternkit")[12:] in bitnet_file.read_bytes()[:100]
    assert {tensor.offset % 64 for tensor in open_source(bitnet_file).weights.values()} == {0}


def test_inference_holds_no_latents_and_writes_no_checkpoint(tmp_path):
    (tmp_path / "in.nnckpt").write_bytes(FORMS["v7 checkpoint"])
    model = ternkit.load(tmp_path / "in.nnckpt")
    assert not any(tensor.is_latent for tensor in model._runtime.source.weights.values())
    with pytest.raises(ternkit.TernkitError, match="no latents"):
        model.save(tmp_path / "out.nnckpt")


@given(st.lists(st.integers(-1, 1), min_size=1, max_size=40))
def test_base3_is_the_sum_of_digits(trits):
    digits = [trit + 1 for trit in trits] + [1] * (-len(trits) % 5)
    expected = [sum(d * 3**i for i, d in enumerate(digits[at : at + 5])) for at in range(0, len(digits), 5)]
    assert packing.pack_base3(np.array([trits], np.int8)).tolist() == [expected]
    assert packing.unpack_base3(np.array([expected], np.uint8), len(trits)).tolist() == [trits]


def test_some_rows_of_a_safetensors_tensor_can_be_read(tmp_path):
    values = np.arange(30).reshape(5, 2, 3).astype(Precision.BF16.dtype)
    save_file({"a": values}, tmp_path / "a.safetensors")
    shards = Shards([tmp_path / "a.safetensors"])
    assert np.array_equal(shards.read("a"), values)
    for rows in (slice(1, 3), slice(4, 9)):
        assert np.array_equal(shards.read("a", rows=rows), values[rows])
