"""SmolLM2-135M-Instruct, from the hub."""

import json

import huggingface_hub
import pytest
import transformers

import ternkit
from support import need, outside_file
from ternkit._chat import template_of

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRANSFORMERS_PERPLEXITY = 15.64


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    try:
        huggingface_hub.hf_hub_download(NAME, "config.json")
    except Exception as error:
        need(False, f"the hub: {error}")
    path = tmp_path_factory.mktemp("smol") / "smol.nnmodel"
    assert 0 < ternkit.convert(NAME, path).kl_divergence < 0.01
    return path


def test_chat(packed, run):
    replies = run("chat", packed, "--temperature", 0, stdin=b"What is the capital of France?\nAnd of Italy?\n").out
    assert "Paris" in replies and "Rome" in replies and len(replies) < 2000 and "<|im_end|>" not in replies


def test_prompt(packed):
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Hello"},
        {"role": "user", "content": "2+2?"},
    ]
    expected = transformers.AutoTokenizer.from_pretrained(NAME).apply_chat_template(
        messages, add_generation_prompt=True
    )
    model = ternkit.load(packed)
    assert model.tokenizer.encode(template_of(model).render(messages)) == expected["input_ids"]


def test_perplexity(packed, tmp_path, run):
    def score(path, *options):
        text = outside_file("data/wikitext2-valid.txt")
        return json.loads(run("perplexity", path, text, "--chunks", 8, "--json", *options).out)["perplexity"]

    assert score(packed) == pytest.approx(TRANSFORMERS_PERPLEXITY, rel=0.015)
    assert ternkit.convert(NAME, tmp_path / "f32.nnmodel", precision="f32").lossless
    assert score(tmp_path / "f32.nnmodel", "--activations", "f32") == pytest.approx(TRANSFORMERS_PERPLEXITY, rel=0.001)
