"""SmolLM2-135M-Instruct and GPT-2, from the hub."""

import json
import math

import huggingface_hub
import pytest
import torch
import transformers

import ternkit
from support import SMOL, need, outside_file
from ternkit._model import language_of

TRANSFORMERS_PERPLEXITY = 15.64
GPT2 = "openai-community/gpt2"


def test_chat(smol_file, run):
    replies = run("chat", smol_file, "--temperature", 0, stdin=b"What is the capital of France?\nAnd of Italy?\n").out
    assert "Paris" in replies and "Rome" in replies and len(replies) < 2000 and "<|im_end|>" not in replies


def test_prompt(smol_file):
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Hello"},
        {"role": "user", "content": "2+2?"},
    ]
    expected = transformers.AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        messages, add_generation_prompt=True
    )
    model = ternkit.load(smol_file)
    assert model.tokenizer.encode(language_of(model).template().render(messages)) == expected["input_ids"]


@pytest.mark.slow
def test_perplexity(smol_file, tmp_path, run):
    def score(path, *options):
        text = outside_file("data/wikitext2-valid.txt")
        return json.loads(run("perplexity", path, text, "--chunks", 8, "--json", *options).out)["perplexity"]

    assert score(smol_file) == pytest.approx(TRANSFORMERS_PERPLEXITY, rel=0.015)
    assert ternkit.convert(SMOL, tmp_path / "f32.nnmodel", precision="f32").lossless
    assert score(tmp_path / "f32.nnmodel", "--activations", "f32") == pytest.approx(TRANSFORMERS_PERPLEXITY, rel=0.001)


@pytest.mark.slow
def test_gpt2_has_the_perplexity_of_transformers(tmp_path, run):
    text = outside_file("data/wikitext2-valid.txt")
    try:
        huggingface_hub.hf_hub_download(GPT2, "config.json")
    except Exception as error:
        need(False, f"the hub: {error}")
    path = tmp_path / "gpt2.nnmodel"
    assert ternkit.convert(GPT2, path, precision="f32").lossless
    ours = json.loads(run("perplexity", path, text, "--chunks", 1, "--activations", "f32", "--json").out)
    ids = transformers.AutoTokenizer.from_pretrained(GPT2).encode(text.read_text("utf-8")[:9000])
    window = torch.tensor(ids[: ours["context"]])[None]
    with torch.no_grad():
        loss = transformers.AutoModelForCausalLM.from_pretrained(GPT2)(window, labels=window).loss
    assert ours["perplexity"] == pytest.approx(math.exp(loss), rel=0.001)
