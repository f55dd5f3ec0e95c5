"""Damaged and absurd model files."""

import json
import random
import struct
import tracemalloc
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import ternkit
from containers import NOTHING, container, entry, record
from fuzz_targets.model_file import BYTES, GPT, LLAMA, MLP, ROWS, SEAL, TEXT, WORDS, opened, sealed, written
from mutations import flipped, truncated
from ternkit._base.records import MAX_FIELDS, MAX_SECTION, sized
from ternkit._files.checksums import MAX_ENTRIES
from ternkit._files.writer import write_file
from ternkit._networks.architecture import MAX_LAYERS, MAX_WIDTH
from ternkit._plugins.importing import read_file
from ternkit._tensors.precision import Precision
from ternkit._tensors.quantizers import quantize, to_latent
from ternkit._tensors.tensor import Tensor
from ternkit._weights.source import Text

FORMS = {"plain MLP": (MLP, None), "plain GPT": (GPT, BYTES), "ternkit": (LLAMA, TEXT)}


def damage(data, rng):
    """Half of the flips fall on the version and the checksums, which decide whether anything is checked."""
    if rng.random() < 0.3:
        return truncated(data, rng)
    table = len(opened(data)) - len(SEAL) - 8
    data = flipped(data, rng)
    if rng.random() < 0.5:
        start, end = rng.choice([(4, 5), (table, len(data)), (len(data) - 8, len(data))])
        data = data[:start] + flipped(data[start:end], rng) + data[end:]
    return data


def everything(path):
    """All that a file holds."""
    file = read_file(path)
    tensors = [*file.source.weights.values(), *file.moments]
    values = [(t.precision, t.data.tobytes(), t.scales and t.scales.values.tobytes()) for t in tensors]
    return file.source.spec, file.source.profile, file.source.text, values, file.state and vars(file.state)


@pytest.mark.parametrize("copies", [100, pytest.param(10_000, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("suffix", [".nnmodel", ".nnckpt"])
@pytest.mark.parametrize("form", FORMS)
def test_a_damaged_copy_is_refused_or_unchanged(form, suffix, copies, tmp_path):
    spec, text = FORMS[form]
    path = written(tmp_path / "m.nnmodel", spec, text=text)
    if suffix == ".nnckpt":
        (data := tmp_path / ("data.txt" if text else "data.csv")).write_text(WORDS if text else ROWS)
        ternkit.train(data, 1, resume=path, save=(path := path.with_suffix(suffix)), batch=1, backend="cpu", threads=1)
    assert read_file(path).source.origin["form"] == form.split()[0]
    original = path.read_bytes()
    expected = everything(path)
    rng = random.Random(0)
    outcomes = Counter()
    for _ in range(copies):
        path.unlink()
        path.write_bytes(damage(original, rng))
        try:
            assert everything(path) == expected
            outcomes["unchanged"] += 1
        except ternkit.TernkitError:
            outcomes["refused"] += 1
    print(outcomes)
    assert outcomes["refused"] > 0.99 * copies


@pytest.mark.parametrize("also", ["the table's start", "the tokenizer's length"])
def test_a_table_that_lost_its_end_is_still_recognised(also, tmp_path):
    path = written(tmp_path / "m.nnmodel", MLP)
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    data[data.index(b"TKCS") - 8 * ("length" in also)] ^= 1
    path.write_bytes(data)
    with pytest.raises(ternkit.TernkitError, match="checksums are cut off"):
        read_file(path)


def ours(spec):
    config = f'{{"spec":{spec},"profile":{{}},"chat_template":null,"special_tokens":{{}},"stop_ids":[],"derived":[]}}'
    return sealed(container(7, record(type="ternkit", format_version=1, config=config)) + SEAL)


SMALL = record(type=1, layer_dims=[1, 1])
WIDEST = record(type=1, layer_dims=[MAX_WIDTH] * MAX_LAYERS)
ONE = struct.pack("<QQf", 1, 1, 1)
TOO_MANY = b"TKCS" + bytes(12 * (MAX_ENTRIES + 3)) + struct.pack("<I", MAX_ENTRIES + 3) + b"TKCS"
CLAIMS = {
    "widths": container(7, record(type=1, layer_dims=[MAX_WIDTH + 1, 1])),
    "length <= 1024": container(7, record(type=1, layer_dims=[1] * (MAX_LAYERS + 1))),
    "truncated": container(7, WIDEST + entry(0, MAX_WIDTH, b"", b"", rows=MAX_WIDTH)[:-8] + struct.pack("<Q", 1 << 36)),
    "limit is 4,096": container(7, sized("Q", struct.pack("<I", MAX_FIELDS + 1))),
    "262,145 tensors": container(8, SMALL + record(optimizer_blob_count=MAX_ENTRIES + 1)),
    "limit is 262,144": container(7, SMALL) + TOO_MANY,
    "recursion": ours('{"steps":' + "[" * 100_000),
    "most of its ids": container(4, SMALL + 2 * ONE)[:-8] + sized("Q", b'{"type":"bpe","vocab":{"4194303":""}}'),
}


@pytest.mark.parametrize("cause", CLAIMS)
def test_huge_claims_are_refused_in_little_memory(cause, refused, tmp_path):
    (path := tmp_path / "m.nnmodel").write_bytes(CLAIMS[cause])
    tracemalloc.start()
    try:
        assert cause in refused("inspect", path)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_a_section_past_the_limit_is_neither_read_nor_written(refused, tmp_path):
    source = read_file(path := written(tmp_path / "m.nnmodel", LLAMA)).source
    with pytest.raises(ternkit.TernkitError, match="limit is 64 MiB"):
        write_file(path, replace(source, text=Text(bytes(MAX_SECTION + 1))))
    with (tmp_path / "big.nnmodel").open("wb") as stream:
        stream.write(container(7, b"").removesuffix(NOTHING) + struct.pack("<Q", MAX_SECTION + 1))
        stream.truncate(2 * MAX_SECTION)
    assert "limit is 64 MiB" in refused("inspect", stream.name)


def test_only_matrices_may_be_latents(refused, tmp_path):
    """Packed, a vector would be too short for the kernels that read it as floats."""
    source = read_file(path := written(tmp_path / "m.nnmodel", LLAMA)).source
    latent = to_latent(quantize(source.weights["norm.gain"], Precision.T1_58))
    write_file(path, replace(source, weights={**source.weights, "norm.gain": latent}))
    assert "norm.gain: it must hold floats" in refused("convert", path, tmp_path / "out.nnmodel")


def test_a_tied_head_cannot_ask_for_a_norm_that_no_file_holds(refused, tmp_path):
    spec = LLAMA | {"head": "tied", "int8_inputs": True, "input_norm_epsilon": 1e-5, "float_inputs": []}
    (path := tmp_path / "m.nnmodel").write_bytes(ours(json.dumps(spec)))
    assert "no norm of its own" in refused("inspect", path)


def test_stop_ids_that_no_vocabulary_has_are_left_out(tmp_path):
    path = written(tmp_path / "a.nnmodel", LLAMA, text=replace(TEXT, chat_template=" " * 30))
    sound = b'"' + b" " * 30 + b'","special_tokens":{"bos_token":"?"},"stop_ids":[0]'
    absurd = (b'"","special_tokens":{"bos_token":"?"},"stop_ids":[%d,-1,3,2]' % 10**20).ljust(len(sound))
    path.write_bytes(sealed(opened(path.read_bytes()).replace(sound, absurd)))
    assert read_file(path).source.text.stop_ids == (3, 2)


def test_weights_that_overflow_their_scales_are_refused(refused, tmp_path):
    source = read_file(path := written(tmp_path / "m.nnmodel", MLP, Precision.F32)).source
    huge = Tensor.from_floats(np.full((3, 16), 3e38, np.float32))
    write_file(path, replace(source, weights={**source.weights, "layers.0.weight": huge}))
    assert "overflow the scales of i4" in refused("convert", path, tmp_path / "out.nnmodel", "--precision", "i4")
