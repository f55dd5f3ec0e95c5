"""Files that released versions wrote. Add to them, and never write them again."""

import json

import numpy as np
import pytest

import ternkit
from support import GOLDEN, error, unpack
from ternkit._files.writer import write_file
from ternkit._plugins.importing import read_file


@pytest.mark.parametrize(
    "name",
    ["plain-gpt", "v1-bitnet-shortlist", "v1-llama-dividing", "v1-llama-groups", "v1-llama-i4", "v1-transformer"],
)
def test_models_open_whole(name, tmp_path):
    path, expected = unpack(f"{name}.nnmodel", tmp_path)
    model = ternkit.load(path, activations="f32")
    ids = expected["ids"]
    logits = np.array(expected["last_logits"])
    assert model.tokenizer.encode(expected["text"]) == ids
    assert error(model.logits(ids)[-1, : len(logits)], logits) < 1e-4
    text = model._runtime.source.text
    assert [text.chat_template, list(text.stop_ids)] == [expected["chat_template"], expected["stop_ids"]]

    runtime = ternkit.load(path)._runtime
    (generating,) = runtime.extend(runtime.new_cache(len(ids)), np.array(ids), 1, exact=False)
    assert runtime.shortlists == ("shortlist" in name) and error(generating[0, : len(logits)], logits) < 0.2


@pytest.mark.parametrize("name", ["v1-embedding.nnmodel", "v1-minicpm.safetensors"])
def test_later_families_open_whole(name, tmp_path):
    """The vectors are those of transformers."""
    path, expected = unpack(name, tmp_path)
    model = ternkit.load(path, activations="f32")
    assert model.tokenizer.encode(expected["text"]) == expected["ids"]
    assert error(model.embed(expected["text"])[0], np.array(expected["vector"])) < 1e-4


def test_a_transformer_with_every_part_opens_whole(tmp_path):
    """A delta-net, a gate, a window, experts, a rotation, LongRoPE and mean pooling. The values are ternkit_torch's."""
    path, expected = unpack("v1-hybrid.nnmodel", tmp_path)
    ids = expected["ids"]
    model = ternkit.load(path, activations="f32")
    assert error(model.logits(ids)[-1], np.array(expected["last_logits"])) < 1e-4
    assert error(model.embed([ids])[0], np.array(expected["vector"])) < 1e-4
    extended = ternkit.load(path, activations="f32", context=64)
    assert error(extended.logits(ids)[-1], np.array(expected["last_logits_with_long_factors"])) < 1e-4


@pytest.mark.parametrize("name", ["v1-adapted", "v1-llama-i5-i6"])
def test_models_with_an_adapter_or_with_5_and_6_bits_open_whole(name, tmp_path):
    """The values are PEFT's and transformers'."""
    path, expected = unpack(f"{name}.nnmodel", tmp_path)
    logits = ternkit.load(path, activations="f32").logits(expected["ids"])
    assert error(logits[-1], np.array(expected["last_logits"])) < 1e-4


@pytest.mark.parametrize("name", ["v1-run", "plain-run", "v1-adamw8bit-run", "v1-hc8-levels-run"])
def test_checkpoints_continue(name, tmp_path):
    path, expected = unpack(f"{name}.nnckpt", tmp_path)
    (data := tmp_path / expected["file"]).write_text(expected["data"])
    ternkit.train(data, 6, resume=path, log=tmp_path / "log")
    rows = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert [row["loss"] for row in rows if "loss" in row] == pytest.approx(expected["losses"], rel=1e-3)


@pytest.mark.parametrize("name", sorted(path.stem for path in GOLDEN.glob("*.nnmodel.xz")))
def test_models_are_still_written_as_the_same_bytes(name, tmp_path):
    """Earlier releases must open them too, until the format's version changes."""
    path, _ = unpack(name, tmp_path)
    write_file(tmp_path / "again.nnmodel", read_file(path).source)
    assert (tmp_path / "again.nnmodel").read_bytes() == path.read_bytes()
