"""GGUF's tokenizers in both directions, against llama.cpp, `tokenizers` and SentencePiece."""

import io
import json

import gguf
import pytest
import sentencepiece
import tokenizers
from tokenizers import AddedToken, normalizers
from tokenizers import pre_tokenizers as rules

import ggufs
import small_checkpoints as small
import ternkit
from ggufs import llama_ids, split
from ternkit._plugins.importing import open_source
from ternkit._text import open_tokenizer

ROWS = 512
TEXT = ggufs.HARD_TEXT + "return (w * h)  # 2048\nnamasteWorld नमस्ते a.\n/b"
CODE = "def f(x):\n    if x:\n        return  a\n" + " " * 11 + "b"
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
AS_BYTES = rules.ByteLevel(add_prefix_space=False, use_regex=False)
GPT2 = rules.ByteLevel(add_prefix_space=False)
FALCON3 = rules.Sequence([rules.Punctuation("contiguous"), GPT2, split("[0-9]")])
QWEN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[LETTER]+|\p{N}| ?[^\sLETTER\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
ORIGINALS = {
    "gpt-2": GPT2,
    "smollm": rules.Sequence([rules.Digits(individual_digits=True), GPT2]),
    "smaug-bpe": rules.Sequence(
        [split(QWEN.replace("LETTER", r"\p{L}").replace(r"|\p{N}|", r"|\p{N}{1,3}|")), AS_BYTES]
    ),
    "qwen2": rules.Sequence([split(QWEN.replace("LETTER", r"\p{L}")), AS_BYTES]),
    "qwen35": rules.Sequence([split(QWEN.replace("LETTER", r"\p{L}\p{M}")), AS_BYTES]),
    "tekken": rules.Sequence([split(TEKKEN), AS_BYTES]),
}


def byte_level(splitter, trained_with=AS_BYTES, text=TEXT):
    """By default it is trained without splitting, so that its merges cross every boundary that a rule may set."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = trained_with
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    options = {
        "special_tokens": ["<s>", "</s>"],
        "initial_alphabet": rules.ByteLevel.alphabet(),
        "show_progress": False,
    }
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=ROWS - 16, max_token_length=4, **options)
    tokenizer.train_from_iterator([text], trainer)
    tokenizer.pre_tokenizer = splitter
    return tokenizer


def pieces(dummy_prefix, whole=()):
    """A tokenizer.model that was trained as Llama's was, or without a dummy prefix as Gemma's."""
    data = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([ggufs.TEXT, "def f(x): if x: return a b"]),
        model_writer=data,
        model_type="bpe",
        vocab_size=340,
        byte_fallback=True,
        add_dummy_prefix=dummy_prefix,
        user_defined_symbols=list(whole),
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return data.getvalue()


def piece_keys(dummy_prefix, added):
    """The keys that llama.cpp's converter writes for a SentencePiece model and its `added` tokens, with their types."""
    model = sentencepiece.SentencePieceProcessor(model_proto=pieces(dummy_prefix))
    padding = range(len(model) + len(added), ROWS)
    kinds = [2, 3, 3, *(6 if model.is_byte(index) else 1 for index in range(3, len(model)))]
    keys = {
        "model": "llama",
        "tokens": [*map(model.id_to_piece, range(len(model))), *added, *(f"[PAD{index}]" for index in padding)],
        "scores": [*map(model.get_score, range(len(model))), *[-1000.0] * (len(added) + len(padding))],
        "token_type": [*kinds, *added.values(), *[5] * len(padding)],
        "add_space_prefix": dummy_prefix,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@pytest.fixture
def folder(tmp_path):
    settings = {
        "vocab_size": ROWS,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_theta": 1e4, "rope_type": "default"},
    }
    return small.write(small.checkpoint(storage="float", **settings), tmp_path / "model")


@pytest.fixture
def file_with(folder, tmp_path):
    """Makes a GGUF with the `gguf` library, from a tokenizer's keys."""
    keys, tensors = ggufs.contents(folder, "llama")
    return lambda more: ggufs.write(tmp_path / "source.gguf", keys | more, tensors)


@pytest.fixture
def export(folder, tmp_path):
    """Exports the folder with a tokenizer, or a tokenizer.model and its settings. Gives the file and the report."""

    def convert(tokenizer, **settings):
        if isinstance(tokenizer, bytes):
            (folder / "tokenizer.model").write_bytes(tokenizer)
        else:
            tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        path = tmp_path / "export.gguf"
        return path, ternkit.convert(folder, path)

    return convert


def keys_of(tokenizer, pre):
    keys = ggufs.tokenizer_keys(json.loads(tokenizer.to_str()), ROWS)
    return keys | {"tokenizer.ggml.pre": pre, "tokenizer.ggml.add_bos_token": None}


def read(path):
    return open_tokenizer(open_source(path).text.tokenizer)


def field(path, key):
    return gguf.GGUFReader(path).fields[key].contents()


def printed(path, text):
    """What llama.cpp prints for the tokens of a text, one a line."""
    return ggufs.llama("tokenize", "-m", path, "--no-escape", "--no-bos", "--stdin", stdin=text.encode()).decode()


def test_the_text_tells_all_rules_apart():
    every = [*ORIGINALS.values(), FALCON3]
    assert len({tuple(byte_level(splitter).encode(TEXT).ids) for splitter in every}) == len(every)


@pytest.mark.parametrize("pre", ORIGINALS)
def test_pre_tokenizers_are_read_and_written(pre, file_with, export):
    original = byte_level(ORIGINALS[pre])
    original.model.ignore_merges = pre == "tekken"
    original.normalizer = normalizers.NFC() if "qwen" in pre else None
    text = TEXT.replace("नमस्ते", "") if pre == "tekken" else TEXT  # build 9222 takes its marks for punctuation
    expected = original.encode(text).ids
    bos = [0] * (pre == "tekken")
    path = file_with(keys_of(original, pre))
    assert read(path).encode(TEXT) == bos + original.encode(TEXT).ids and llama_ids(path, text) == bos + expected
    path, report = export(original)
    assert field(path, "tokenizer.ggml.pre") == pre and llama_ids(path, text) == expected
    assert report.lossless == ("qwen" not in pre)


@pytest.mark.parametrize("pre", ["falcon3", "falcon_e"])
def test_falcon_is_split_in_three_passes(pre, file_with):
    original = byte_level(FALCON3)
    tokenizer = read(file_with(keys_of(original, pre)))
    for text in (TEXT, "return (w * h)  # 2048"):
        assert tokenizer.encode(text) == original.encode(text).ids


def test_falcon3_as_llama_cpps_converter_writes_it(file_with):
    """It spells the added token Ċ as a newline, though merges go on using Ċ."""
    original = byte_level(FALCON3)
    keys = keys_of(original, "falcon3")
    newline = original.token_to_id("Ċ")
    keys["tokenizer.ggml.tokens"][newline] = "\n"
    keys["tokenizer.ggml.token_type"][newline] = 4
    tokenizer = read(file_with(keys))
    assert tokenizer.encode(TEXT) == original.encode(TEXT).ids and tokenizer.decode(tokenizer.encode(TEXT)) == TEXT


def test_a_falcon3_export_prints_newlines(export):
    original = byte_level(FALCON3, trained_with=FALCON3)
    original.add_tokens([AddedToken("Ċ", normalized=False)])
    path, report = export(original)
    assert llama_ids(path, TEXT) == original.encode(TEXT).ids
    assert f"{original.token_to_id('Ċ')} -> '\n'" in printed(path, "a\nb")
    # The letter itself is a newline's token in the source alone.
    assert llama_ids(path, "Ċ") != original.encode("Ċ").ids and len(report.token_changes) == 1


@pytest.mark.parametrize(
    ("splitter", "composes", "text", "kind"),
    [
        (FALCON3, False, TEXT, "plain text"),  # llama.cpp has no name for it, if merges join digits
        (ORIGINALS["qwen2"], True, "cafe\u0301", "text that is not in Unicode's normal form"),
        (ORIGINALS["tekken"], False, "ÉCOLE", "plain text"),
    ],
)
def test_an_export_with_other_ids_is_not_lossless(splitter, composes, text, kind, export, folder, run):
    original = byte_level(splitter, text=TEXT + "ÉC" * 9)
    original.normalizer = normalizers.NFC() if composes else None
    original.model.ignore_merges = splitter is ORIGINALS["tekken"]
    path, report = export(original)
    assert llama_ids(path, text) != original.encode(text).ids == read(path).encode(text)
    assert not report.lossless and not report.errors and kind in report.token_changes[0]
    said = run("convert", folder, path).out
    assert "lossless" not in said and report.token_changes[0] in said


def test_verify_says_that_llama_cpp_splits_falcon3_otherwise(file_with, run):
    ggufs.need_llama("tokenize")
    path = file_with(keys_of(byte_level(FALCON3), "falcon3"))
    assert "otherwise than the tokenizer that 'falcon3' stands for" in run("verify", path, path).out


@pytest.mark.parametrize("dummy_prefix", [False, True])
def test_runs_of_spaces_get_llama_cpps_ids(dummy_prefix, file_with, tmp_path):
    path = file_with(piece_keys(dummy_prefix, dict.fromkeys(["  ", "   ", "    ", " " * 8, "\n", "<b>"], 4)))
    text = CODE + "<b>a"
    expected = llama_ids(path, text)
    assert {340, 342, 343} < set(expected) and read(path).encode(text) == expected
    assert dummy_prefix or read(path).decode(expected[1:]) == text
    assert ternkit.convert(path, tmp_path / "again.gguf").lossless
    assert llama_ids(tmp_path / "again.gguf", text) == expected


def test_gemmas_runs_of_spaces_are_written(export):
    model = pieces(dummy_prefix=False, whole=["\n", *("▁" * count for count in range(2, 9))])
    path, report = export(model)
    expected = sentencepiece.SentencePieceProcessor(model_proto=model).encode(CODE, add_bos=True)
    assert llama_ids(path, CODE) == read(path).encode(CODE) == expected and report.lossless
    assert "'    '" in printed(path, CODE)


def test_whole_pieces_after_a_dummy_prefix_are_reported(export):
    """llama.cpp cannot match them whole without putting a space after them."""
    model = pieces(dummy_prefix=True, whole=["▁▁", "▁▁▁▁", "<b>"])
    original = sentencepiece.SentencePieceProcessor(model_proto=model)
    path, report = export(model)
    assert llama_ids(path, "a    b") == original.encode("a    b", add_bos=True) and "▁" not in printed(path, CODE)
    assert llama_ids(path, "a<b>a") != original.encode("a<b>a", add_bos=True) and not report.lossless


def test_mistrals_missing_space_after_a_special_token_is_reported(export, folder):
    added = {"340": {"content": "[INST]", "special": True}}
    path, report = export(pieces(dummy_prefix=True), legacy=False, added_tokens_decoder=added)
    for text in ("[INST]a", " a"):
        assert llama_ids(path, text) != read(folder).encode(text)
    assert "text that begins with a space" in report.token_changes[0]
    assert any("beside an added token" in change for change in report.token_changes)


def test_phi3_drops_white_space_after_its_tokens(file_with, tmp_path):
    keys = piece_keys(True, dict.fromkeys(["<|endoftext|>", "<|user|>", "<|end|>"], 3))
    text = "<|user|>\nreturn a<|end|>\n <|endoftext|> b"
    unnamed = llama_ids(file_with(keys), text)
    path = file_with(keys | {"general.name": "Phi3"})
    assert read(path).encode(text) == llama_ids(path, text) != unnamed
    assert ternkit.convert(path, tmp_path / "again.gguf").lossless
    assert llama_ids(tmp_path / "again.gguf", text) == llama_ids(path, text)


@pytest.mark.parametrize("kind", [1, 3, 4], ids=["ordinary", "control", "user-defined"])
def test_stops_are_the_ends_of_a_turn_and_of_a_text(kind, file_with):
    keys = piece_keys(False, {"<|im_start|>": 3, "<|im_end|>": kind, "<|endoftext|>": 3, "<eos>": 4})
    path = file_with(keys | {"tokenizer.chat_template": CHATML})
    assert open_source(path).text.stop_ids == (2, 341, 342)
    assert read(path).encode("a<|im_end|>") == llama_ids(path, "a<|im_end|>")
