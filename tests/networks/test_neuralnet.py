"""The options of neuralnet.cpp's models and tokenizers that its sample files do not cover."""

import json

import numpy as np
import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st

import ternkit
from neuralnet import NETWORKS, Mlp
from support import BACKENDS, error
from ternkit._base.records import write_addressed_record
from ternkit._plugins.importing import open_source
from ternkit._text import nnvocab, open_tokenizer


@pytest.mark.parametrize("name", NETWORKS)
def test_logits(name, tmp_path):
    network = NETWORKS[name]()
    random = np.random.default_rng(0)
    x = random.standard_normal((9, 13), np.float32) if isinstance(network, Mlp) else random.integers(37, size=24)
    expected = network(torch.tensor(x)).detach().numpy()
    (tmp_path / "m.nnckpt").write_bytes(network.file())
    ternkit.convert(tmp_path / "m.nnckpt", tmp_path / "m.nnmodel")
    assert open_source(tmp_path / "m.nnmodel").origin["form"] == "plain"
    for backend in BACKENDS:
        for activations, tolerance in (("f32", 1e-4), (None, 0.05)):
            model = ternkit.load(tmp_path / "m.nnmodel", backend, activations=activations)
            assert error(model.predict(x) if isinstance(network, Mlp) else model.logits(x), expected) < tolerance


def test_f16_compute_rounds_results(tmp_path, run):
    network = NETWORKS["mlp-rmsnorm"]()
    x = np.eye(13, dtype=np.float32)
    expected = network(torch.tensor(x)).detach().numpy()
    (tmp_path / "m.nnckpt").write_bytes(network.file())
    run("convert", tmp_path / "m.nnckpt", tmp_path / "m.nnmodel", "--f16")
    actual = ternkit.load(tmp_path / "m.nnmodel").predict(x)
    assert np.array_equal(actual, actual.astype(np.float16)) and error(actual, expected) < 3e-3


BYTES = [bytes([byte]) for byte in range(256)]
MERGES = [(b"a", b"a"), (b"a", b"b"), (b"aa", b"a"), (b"b", b"ab"), (b"ab", b"aa"), (b"b", b"b"), (b" ", b"a")]
TOKENS = [*BYTES, b"<bos>", b"<eos>", *(left + right for left, right in MERGES)]
TRIPLES = [TOKENS.index(token) for left, right in MERGES for token in (left, right, left + right)]
BPE = open_tokenizer(nnvocab.write_image("bpe", TOKENS, TRIPLES))


@given(st.text("ab", max_size=30))
def test_merges_agree_with_hugging_face(word):
    vocabulary = {token.decode("latin1"): index for index, token in enumerate(TOKENS)}
    theirs = tokenizers.models.BPE(vocabulary, [(left.decode(), right.decode()) for left, right in MERGES])
    assert BPE.encode(word) == [token.id for token in theirs.tokenize(word)]


def test_bpe_chunks():
    assert BPE.split("it's  a_b 12.5!? é") == ["it", "'s", "  ", "a", "b", " 12", ".", "5", "!?", " ", "é"]
    assert BPE.encode("a<|user|>") == [97, len(TOKENS) + 2]
    assert BPE.decode([97, 10**6]) == "a\ufffd"


def test_char_bpe():
    tokens = [b"<pad>", b"<unk>", b"<bos>", b"<eos>", *BYTES, "你".encode(), "好".encode(), "你好".encode()]
    old = {"type": "char_bpe_tokenizer", "merges": [[260, 261, 262]]}
    old["vocab"] = {str(i): token.decode() if i < 4 else token.hex() for i, token in enumerate(tokens)}
    image = nnvocab.image_from_json(json.dumps(old).encode())
    assert image == nnvocab.write_image("char_bpe", tokens, [260, 261, 262])
    assert open_tokenizer(image).encode("你好a 世 <|user|> \n") == [262, 101, 36, 1, 265]
    assert open_tokenizer(image).decode([2, 262, 1, 101, 3]) == "你好a"


def test_the_first_address_of_a_four_key_image_is_116():
    image = write_addressed_record({"type": "bpe", "vocab": b"", "merges": [], "markers": []}, 8)
    assert image[116 - 8 : 116 + 3] == (3).to_bytes(8, "little") + b"bpe"
