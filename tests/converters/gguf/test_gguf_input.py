"""GGUF files as the specification and llama.cpp's loader allow them, as people keep them, and past the limits."""

import json
import lzma
import os
import subprocess
import tracemalloc

import numpy as np
import pytest

import mock_hub
import ternkit
from fuzz_targets.gguf_file import BETWEEN_PARTS, FAMILIES, PIECES, file_of, filled, model, seeds
from support import COMMAND, ROOT, error
from ternkit._plugins.importing import open_source
from ternkit_gguf._container import MAX_ENTRIES, MAX_HEADER, MAX_ITEMS, MAX_NAME
from ternkit_gguf._tensors import MAX_VECTOR


@pytest.fixture
def written(tmp_path):
    """A tiny Llama with other keys or tensors."""

    def write(keys=None, tensors=None, name="model.gguf", family=("llama", {}, PIECES, {})):
        found = model(*family)
        path = tmp_path / name
        path.write_bytes(file_of(found[0] | (keys or {}), found[1] | (tensors or {})))
        return path

    return write


def logits(path):
    return ternkit.load(path).logits([1, 4, 5])


def number(value, size=8):
    return value.to_bytes(size, "little")


ONE_KEY = b"GGUF" + number(3, 4) + number(0) + number(1) + number(1) + b"k"


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"GGUF\0\0\0\3", "big-endian"),
        (b"GGUF" + number(4, 4), "version 4"),
        (b"GGUF" + number(3, 4) + number(1 << 62) + number(0), "claims"),
        (ONE_KEY + number(8, 4) + number(1 << 63), "truncated"),
        (ONE_KEY + number(9, 4) + number(8, 4) + number(1 << 60), "more than"),
        (ONE_KEY + number(9, 4) + (number(9, 4) + number(1)) * 5000, "array of arrays"),
        (ONE_KEY + number(13, 4), "type 13"),
        (ONE_KEY[:16] + number(2) + (number(1) + b"k" + bytes(5)) * 2, "key k twice"),
        (file_of({"k" * (MAX_NAME + 1): 0}, {}), "no readable name"),
        (file_of({"general.alignment": 24}, {}), "no power of two"),
        (file_of({"general.alignment": 64}, {"a": filled((8,), 0), "b": filled((80,), 0)}), "b is misaligned"),
        (file_of({}, {"a": filled((1,) * 5, 0)}), "5 dimensions"),
        (file_of({}, {"a": filled((0, 8), 0)}), "a is empty"),
        (file_of({}, {"a": filled((8,), 0), "b": filled((8,), 0)}).replace(b"\0b", b"\0a"), "tensor a twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_not_a_model(refused, tmp_path, data, words):
    (tmp_path / "model.gguf").write_bytes(data)
    assert words in refused("inspect", tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("start", "words"),
    [
        (ONE_KEY[:8] + number(MAX_ENTRIES + 1) + number(0), "the limit is 65,536"),
        (ONE_KEY + number(9, 4) + number(0, 4) + number(MAX_ITEMS + 1), "more than 4,194,304 items"),
        (ONE_KEY + number(8, 4) + number(MAX_HEADER), "larger than 256 MiB"),
    ],
    ids=["entries", "items", "header"],
)
def test_limits_come_before_the_memory(refused, tmp_path, start, words):
    (path := tmp_path / "model.gguf").write_bytes(start)
    refused("inspect", path)  # imports what is lazy
    os.truncate(path, 2 * MAX_HEADER)  # so that the file holds what it claims
    tracemalloc.start()
    message = refused("inspect", path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert words in message and peak < 1 << 20


@pytest.mark.parametrize(
    ("key", "neutral", "other"),
    [
        ("attention.max_alibi_bias", 0.0, 8.0),
        ("attention.clamp_kqv", 0.0, 8.0),
        ("attention.causal", True, False),
        ("attention.scale", 0.5, 0.25),
        ("attention.value_length", 4, 8),
        ("attn_logit_softcapping", 0.0, 50.0),
        ("final_logit_softcapping", 0.0, 30.0),
        ("use_parallel_residual", False, True),
        ("logit_scale", 1.0, 8.0),
        ("rope.dimension_count_swa", 4, 2),
        ("rope.scaling.yarn_log_multiplier", 0.0, "0.1"),
    ],
)
def test_no_key_that_changes_the_result_is_ignored(written, refused, key, neutral, other):
    assert open_source(written({f"llama.{key}": neutral})).spec == open_source(written()).spec
    assert f"llama.{key} is {other}" in refused("inspect", written({f"llama.{key}": other}))


def test_a_sliding_window_leaves_the_context_whole(written, refused):
    spec = open_source(written({"llama.attention.sliding_window": 5})).spec
    assert (spec.context, spec.local_layers, spec.local_window) == (16, (0,), 5)
    pattern = "gemma3.attention.sliding_window_pattern"
    for slides, expected in (([1], (16, (0,), 8)), ([0], (16, (), None))):
        spec = open_source(written({pattern: slides}, family=FAMILIES[3])).spec
        assert (spec.context, spec.local_layers, spec.local_window) == expected
    assert "one entry for each layer" in refused("inspect", written({pattern: [True] * 2}, family=FAMILIES[3]))


def test_two_kinds_of_rope_factors_are_refused(written, refused):
    path = written(tensors={"rope_freqs.weight": filled((2,), 1)}, family=FAMILIES[2])
    assert "two kinds of RoPE factors" in refused("inspect", path)


def test_a_vector_has_a_limit(written, refused):
    assert "no vector of up to" in refused(
        "inspect", written(tensors={"rope_freqs.weight": filled((2 * MAX_VECTOR,), 41)})
    )


def test_other_spellings_of_one_model(written):
    """Sizes for each layer, and dimensions of length 1, more or fewer."""
    expected = logits(written(tensors={"blk.0.attn_v.scale": filled((1,), 1)}))
    keys = {"llama.attention.head_count": [2], "llama.feed_forward_length": [256]}
    tensors = {"output_norm.weight": filled((1, 8), 1), "token_embd.weight": filled((1, 1, 12, 8), 1)}
    assert np.array_equal(logits(written(keys, tensors | {"blk.0.attn_v.scale": filled((), 1)})), expected)


def test_parts_must_be_of_one_model(tmp_path, refused):
    keys, tensors = model("llama", {}, PIECES, {})
    first, second, third = (tmp_path / f"m-0000{number}-of-00002.gguf" for number in (1, 2, 3))
    last = dict([tensors.popitem()])
    first.write_bytes(file_of(keys | {"split.count": 2, "split.tensors.count": len(tensors) + 1}, tensors))
    for more, held, words in (
        ({"split.no": 0}, last, "different places"),
        ({"split.count": 3}, last, "different places"),
        ({}, last | tensors, "an earlier part holds"),
        ({}, {}, "not of one model"),
    ):
        second.write_bytes(file_of({"split.count": 2} | more, held))
        assert words in refused("inspect", first)
    second.write_bytes(file_of({"split.count": 2, "split.no": 1}, last))
    assert np.array_equal(logits(first), logits(second))
    third.write_bytes(second.read_bytes())
    assert "its name does not say which" in refused("inspect", third)


def test_a_file_replaced_while_it_is_read(written):
    source = open_source(path := written())
    written(name="other.gguf").replace(path)
    with pytest.raises(ternkit.TernkitError, match="changed while it was read"):
        source.weights["embedding"]


def test_a_linked_model_among_other_files(written, tmp_path):
    (folder := tmp_path / "我的 models [1]").mkdir()
    (folder / "模型 Q2.GGUF").symlink_to(blob := written(name="5af571cb"))
    for name in ("._模型 Q2.GGUF", "mmproj-F16.gguf", "mtp-m.gguf", "imatrix.gguf", "m.imatrix.gguf"):
        (folder / name).write_bytes(b"other")
    assert np.array_equal(logits(folder), logits(blob))


def test_a_split_model_on_a_hub_that_then_fails(tmp_path):
    *_, split = seeds(tmp_path)
    files = dict(zip(["Q4/m-00001-of-00002.gguf", "Q4/m-00002-of-00002.gguf"], split.split(BETWEEN_PARTS), strict=True))
    with mock_hub.running() as hub:

        def inspect(location):
            environment = hub.environment(tmp_path) | {"HF_HUB_DOWNLOAD_TIMEOUT": "1"}
            return subprocess.run([*COMMAND, "inspect", location], env=environment, capture_output=True, text=True)

        hub.models["a/b-GGUF"] = files | {"mmproj.gguf": b"other"}
        assert not inspect("a/b-GGUF").returncode and [name for _, name in hub.downloads] == list(files)
        hub.faults |= {"a/b-GGUF": "silent", "a/other": (403, {})}
        cached = inspect("a/b-GGUF")
        refusal = inspect("a/other:Q4_0")
    assert not cached.returncode and "Using the cached copy" in cached.stderr
    assert refusal.returncode and refusal.stderr.count("\n") == 1 and "refused access (403)" in refusal.stderr


def test_an_export_of_the_first_release_opens(tmp_path):
    golden = ROOT / "tests" / "golden"
    (path := tmp_path / "m.gguf").write_bytes(lzma.decompress((golden / "v1-export.gguf.xz").read_bytes()))
    expected = json.loads((golden / "v1-llama-dividing.json").read_text())
    source = open_source(path)
    loaded = ternkit.load(path, activations="f32")
    last = np.array(expected["last_logits"])
    assert loaded.tokenizer.encode(expected["text"]) == expected["ids"]
    assert error(loaded.logits(expected["ids"])[-1, : len(last)], last) < 2e-3  # its scales were rounded to f16
    assert [source.text.chat_template, list(source.text.stop_ids)] == [expected["chat_template"], expected["stop_ids"]]
    assert source.spec.int8_inputs
