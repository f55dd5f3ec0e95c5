"""The tokenizers and stops of Hugging Face folders, against transformers."""

import shutil
import tomllib

import huggingface_hub
import pytest
import tokenizers
import transformers
from packaging.requirements import Requirement

import checkpoints
import small_checkpoints as small
import ternkit
from support import ROOT, need
from ternkit._plugins.importing import open_source
from ternkit._text import open_tokenizer
from ternkit_hf._folder import Folder
from ternkit_hf._text import read_text_parts

TEXT = "I'LL pay 1234567.89 for cafe\u0301 नमस्ते!!\n\n\tdef f(x):\r\n    return x**2  <|endoftext|> <|im_end|>\n"
CHATML = "{% for m in messages %}{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


def text_of(folder):
    files = Folder(str(folder))
    return read_text_parts(files, files.settings("config.json"))


def unsplit():
    """Trained without splitting, so that its merges cross every boundary that a rule may set."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=328,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=alphabet,
        max_token_length=4,
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT.partition("<")[0]], trainer)
    return tokenizer


def merges_folder(folder, model_type, **settings):
    unsplit().model.save(str(folder))
    files = {"config.json": {"model_type": model_type}, "tokenizer_config.json": settings}
    return small.write({name: small.as_json(content) for name, content in files.items()}, folder)


@pytest.mark.parametrize("names", [["tokenizer.json"], ["vocab.json", "merges.txt"]])
def test_the_real_gpt2(names, tmp_path):
    for name in ("config.json", "tokenizer_config.json", *names):
        try:
            shutil.copy(huggingface_hub.hf_hub_download("openai-community/gpt2", name), tmp_path)
        except Exception as error:
            need(False, f"the hub: {error}")
    text = text_of(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ours = open_tokenizer(text.tokenizer)
    assert ours.encode(TEXT) == theirs.encode(TEXT) and ours.decode(ours.encode(TEXT)) == TEXT
    assert text.stop_ids == (50256,) and text.special_tokens == theirs.special_tokens_map


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt2", {"add_prefix_space": True, "add_bos_token": True}),
        ("llama", {"tokenizer_class": "GPT2Tokenizer"}),
        ("qwen3", {}),
        ("qwen2", {"tokenizer_class": "GPT2Tokenizer"}),  # which transformers overrules
    ],
)
def test_vocab_and_merges(model_type, settings, tmp_path):
    end = unsplit().get_vocab_size()
    added = {str(end): {"content": "<|im_end|>", "special": True}}
    folder = merges_folder(tmp_path, model_type, added_tokens_decoder=added, chat_template=CHATML, **settings)
    text = text_of(folder)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert open_tokenizer(text.tokenizer).encode(TEXT) == theirs.encode(TEXT)
    assert text.stop_ids == (theirs.eos_token_id, end)


def test_vocab_and_merges_of_qwen3_5(tmp_path):
    """Its class finds no such files in a folder, so it is given their contents."""
    ours = open_tokenizer(text_of(merges_folder(tmp_path, "qwen3_5_text")).tokenizer)
    contents = tokenizers.models.BPE.read_file(str(tmp_path / "vocab.json"), str(tmp_path / "merges.txt"))
    assert ours.encode(TEXT) == transformers.Qwen3_5Tokenizer(*contents).encode(TEXT)
    assert ours.encode(TEXT) != transformers.Qwen2Tokenizer(*contents).encode(TEXT)


def test_faulty_vocab_and_merges(tmp_path, refused, run):
    folder = small.write(small.checkpoint(), merges_folder(tmp_path, "llama", tokenizer_class="CodeGenTokenizer"))
    assert "vocab.json is read only for GPT2Tokenizer" in run("convert", folder, folder / "a.nnmodel").err
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    (folder / "merges.txt").write_text("#version: 0.2\nno such\n")
    assert "merges.txt: line 2 is no merge" in refused("convert", folder, folder / "b.nnmodel")
    (folder / "merges.txt").unlink()
    assert "merges.txt is missing" in refused("convert", folder, folder / "b.nnmodel")
    (folder / "vocab.json").write_text('{"a": 4000000000}')
    assert "vocab.json: most ids" in refused("convert", folder, folder / "b.nnmodel")


def test_a_model_that_also_sees_images(tmp_path):
    """As Gemma 3 and Qwen3.5 have them: stops in the text's own config, and the template in the processor's file."""
    files = {"config.json": {"text_config": {"eos_token_id": 5}}, "chat_template.json": {"chat_template": CHATML}}
    tokenizer = unsplit()
    tokenizer.add_special_tokens(["<|im_end|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    text = text_of(small.write({name: small.as_json(content) for name, content in files.items()}, tmp_path))
    assert text.chat_template == CHATML and text.stop_ids == (5, tokenizer.token_to_id("<|im_end|>"))


@pytest.mark.parametrize(
    ("family", "qwens"),
    [("qwen2", True), ("qwen2", False), *((name, False) for name in ("gpt2", "mistral", "phi3", "smollm3"))],
)
def test_an_export_is_lossless_only_if_transformers_gets_its_ids(family, qwens, tmp_path):
    checkpoints.save(tmp_path / "source", family, "float", num_hidden_layers=1, pad_token_id=None)
    original = unsplit()
    if qwens:
        original.pre_tokenizer = transformers.Qwen2Tokenizer().backend_tokenizer.pre_tokenizer
        original.normalizer = tokenizers.normalizers.NFC()
    original.save(str(tmp_path / "source" / "tokenizer.json"))
    assert open_tokenizer(open_source(tmp_path / "source").text.tokenizer).encode(TEXT) == original.encode(TEXT).ids
    report = ternkit.convert(tmp_path / "source", tmp_path / "export", to="hf")
    same = transformers.AutoTokenizer.from_pretrained(tmp_path / "export").encode(TEXT) == original.encode(TEXT).ids
    assert report.lossless == (not report.token_changes) == same == (qwens or family != "qwen2")


def test_protobufs_floor_is_that_of_sentencepieces_generated_code():
    """sentencepiece 0.2.3 declares none, and fails on import with protobuf 7.36.0."""
    dependencies = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    allowed = next(dependency.specifier for dependency in dependencies if dependency.name == "protobuf")
    assert "7.36.1" in allowed and "7.36.0" not in allowed
