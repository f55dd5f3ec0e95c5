"""`model.embed` and `ternkit embed`."""

import json

import numpy as np
import pytest
import tokenizers
import torch

import checkpoints
import families
import ternkit
from support import error

TEXTS = ["JSON is a subset", "你好 🙂", "x" * 150, "a"]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return families.pair("embedding-0.6b", tmp_path_factory)


def test_texts_end_in_eos_and_match_transformers(pair):
    tokenizer = tokenizers.Tokenizer.from_file(str(pair.published / "tokenizer.json"))
    oracle = pair.open_twin().model
    with torch.no_grad():
        states = [oracle(torch.tensor([[*tokenizer.encode(text).ids, 1]]))[0][0, -1] for text in TEXTS]
    expected = torch.nn.functional.normalize(torch.stack(states)).numpy()
    assert error(ternkit.load(pair.published).embed(TEXTS), expected) < 0.05


def test_qwen3_pools_endoftext_and_not_its_eos(tmp_path_factory):
    folder = families.copy_of("embedding-0.6b", tmp_path_factory)
    path = folder / "tokenizer.json"
    path.write_text(path.read_text().replace("<|eot_id|>", "<|endoftext|>"))
    ids = ternkit.load(folder).tokenizer.encode("a")
    assert (ids[0], ids[-1], len(ids)) == (0, 2, 3)


def test_a_vector_does_not_depend_on_its_neighbours(pair):
    model = ternkit.load(pair.published)
    alone = np.concatenate([model.embed(text) for text in TEXTS])
    for model._runtime.backend.chunk in (512, 40):
        assert np.array_equal(model.embed(iter(TEXTS * 3)), np.tile(alone, (3, 1)))
    assert model.embed([]).shape == (0, 72)


def test_a_language_model_embeds_too(bitnet_folder):
    model = ternkit.load(bitnet_folder, activations="f32")
    with torch.no_grad(), checkpoints.unrounded():
        state = checkpoints.open_model(bitnet_folder).model(torch.tensor([model.tokenizer.encode("a b")]))[0][:, -1]
    assert error(model.embed("a b"), torch.nn.functional.normalize(state).numpy()) < 1e-4


def test_mean_pooling_matches_transformers(bitnet_folder, run):
    model = ternkit.load(bitnet_folder, activations="f32", pooling="mean")
    model._runtime.backend.chunk = 40
    oracle = checkpoints.open_model(bitnet_folder).model
    with torch.no_grad(), checkpoints.unrounded():
        means = [oracle(torch.tensor([model.tokenizer.encode(text)]))[0][0].mean(0) for text in TEXTS]
    vectors = model.embed(TEXTS)
    assert error(vectors, torch.nn.functional.normalize(torch.stack(means)).numpy()) < 1e-4
    printed = run("embed", bitnet_folder, *TEXTS, "--json", "--activations", "f32", "--pooling", "mean").out
    assert np.array_equal(json.loads(printed), vectors)


def test_command(pair, run, tmp_path):
    expected = ternkit.load(pair.published).embed(TEXTS)
    model = pair.published
    saved = b"\xef\xbb\xbf" + "\r\n\r\n".join(TEXTS).encode() + b"\r\n"
    (tmp_path / "a.txt").write_bytes(saved)
    assert np.array_equal(np.loadtxt(run("embed", model, *TEXTS).out.splitlines(), np.float32), expected)
    assert np.array_equal(json.loads(run("embed", model, "--json", stdin=saved).out), expected)
    assert not run("embed", model, "--file", tmp_path / "a.txt", "--output", tmp_path / "a.npy").out
    assert np.array_equal(np.load(tmp_path / "a.npy"), expected)


def test_bad_requests(pair, refused, tmp_path):
    model = pair.published
    assert "text 2: 402 tokens do not fit" in refused("embed", model, "a", "~" * 400, "--output", tmp_path / "a.npy")
    assert "stdin holds no text" in refused("embed", model, stdin=b"\n \n")
    assert "not both" in refused("embed", model, "a", "--file", tmp_path / "a.txt")
    assert "must end in .npy" in refused("embed", model, "a", "--output", tmp_path / "a.csv")
    assert "use `ternkit embed`" in refused("generate", model, "-p", "a")
    with pytest.raises(ternkit.TernkitError, match="no output head"):
        ternkit.load(model).logits([1])


def test_a_folder_chooses_its_pooling(tmp_path_factory, refused, tmp_path):
    folder = families.copy_of("embedding-0.6b", tmp_path_factory)
    (folder / "1_Pooling").mkdir()
    settings = folder / "1_Pooling" / "config.json"
    settings.write_text('{"pooling_mode_mean_tokens": true, "pooling_mode_lasttoken": false, "include_prompt": true}')
    ternkit.convert(folder, tmp_path / "mean.nnmodel")
    own, mean, last = (
        ternkit.load(tmp_path / "mean.nnmodel", pooling=how).embed(TEXTS) for how in (None, "mean", "last")
    )
    assert np.array_equal(own, mean) and error(own, last) > 0.1
    checkpoints.edit_json(settings, pooling_mode_mean_tokens=False, pooling_mode_max_tokens=True)
    assert "max_tokens" in refused("embed", folder, "a")
