"""Training data as people save it, and requests that must be refused."""

import io
import json
import os
import threading
import tracemalloc
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest

import ternkit
from ternkit._text import input as text
from ternkit._text.input import Input
from ternkit._text.template import ChatTemplate
from ternkit._training.data import tables, texts
from ternkit._training.data.chats import read_conversations

CHAT = [("System", "Be brief"), ("user", "one"), ("assistant", "two"), ("user", "three"), ("assistant", "four")]
CHAT_LINE = json.dumps({"messages": [{"role": role, "content": content} for role, content in CHAT]})
CSV = "a,label,b\n1,0,2.5\n3,1,-4\n"
TINY = ["--layers", 1, "--width", 16, "--heads", 1, "--vocabulary", 270, "--context", 8]


def test_only_the_assistant_and_its_stop_token_count(bitnet_file, tmp_path):
    (path := tmp_path / "a.JSONL").write_bytes(f"\ufeff{CHAT_LINE}\r\n\r\n".encode())
    model = ternkit.load(bitnet_file)
    (batch,) = read_conversations(Input(path), model, 160).in_order(1)
    counted = batch.classes[batch.weights > 0].tolist()
    # The space after "Assistant:" shares a token with each reply's first letter.
    assert counted == model.tokenizer.encode(" two<|eot_id|> four<|eot_id|>", special_tokens=False)


def test_conversations_as_people_save_them(bitnet_file, tmp_path):
    (tmp_path / "clean.jsonl").write_text(f"{CHAT_LINE}\n" * 2)
    odd = CHAT_LINE.replace("messages", "Messages").replace("role", "ROLE ").replace("user", "User")
    (tmp_path / "joined.ndjson").write_bytes(f"\ufeff{odd}\r\n \r\n\ufeff{CHAT_LINE}".encode())
    model = ternkit.load(bitnet_file)
    assert len({read_conversations(Input(path), model, 160).digest() for path in tmp_path.iterdir()}) == 1


def test_turns_beyond_the_context_are_not_rendered(bitnet_file, tmp_path, monkeypatch):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"messages": json.loads(CHAT_LINE)["messages"][1:] * 100}))
    calls = []
    render = ChatTemplate.render_many
    monkeypatch.setattr(ChatTemplate, "render_many", lambda self, many: calls.extend(many) or render(self, many))
    read_conversations(Input(path), ternkit.load(bitnet_file), 64)
    assert 0 < len(calls) < 20


def test_texts_as_people_save_them(bitnet_file, tmp_path):
    (tmp_path / "clean.txt").write_bytes(b"one\ntwo\n")
    (folder := tmp_path / "my 笔记/.checkpoints").mkdir(parents=True)
    (folder / "copy.md").write_text("hidden")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "A.TXT").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
    (elsewhere / "._A.TXT").write_bytes(b"\0\5\x16\7\xff")  # macOS leaves these in archives
    (elsewhere / "blank.md").write_text(" \n")
    (elsewhere / "back").symlink_to(folder.parent)
    (folder.parent / "linked").symlink_to(elsewhere)
    model = ternkit.load(bitnet_file)
    assert len({texts.read_windows(Input(p), model, 8).digest() for p in (tmp_path / "clean.txt", folder.parent)}) == 1
    (elsewhere / "gone.txt").symlink_to("nowhere")
    with pytest.raises(ternkit.TernkitError, match=r"gone\.txt is a broken link"):
        texts.read_windows(Input(folder.parent), model, 8)


def test_pipes_give_what_files_give(tmp_path, run):
    (path := tmp_path / "a.txt").write_text(words := json.__doc__)
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[words], daemon=True).start()
    models = [tmp_path / f"{number}.nnmodel" for number in range(3)]
    for data, model in zip([path, pipe, "-"], models, strict=True):
        run("train", "--data", data, "--steps", 1, "--save", model, *TINY, stdin=words.encode())
    assert len({model.read_bytes() for model in models}) == 1
    assert len({run("perplexity", model, p, "--context", 8, stdin=words.encode()).out for p in (path, "-")}) == 1

    (path := tmp_path / "a.csv").write_text(CSV)
    run("train", "--data", path, "--steps", 1, "--save", model)
    assert len({run("predict", model, p, "--json", stdin=CSV.encode()).out for p in (path, "-")}) == 1


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        "\ufeffA, Label ,B\r\n\r\n1, 0, 2.5\r\n,,\r\n3,1,-4",
        '"1","2.5","0"\n3,-4,1.0\n',
        '1,"2,5",0\r3,-4,1',
        "a, in cm;b;class;;\n1;2,5;0;;\n3;-4;1;;\n;;;;\n",
        "a;in cm,b,class\n1,\t2.5,\t0\n3,\t-4,\t1",
        "sep=:\n1:2.5:0\n3:-4:1",
        "1\t2,5\t0\n3\t-4\t1\t\n",
        "1.0e+00 2.5e+00 0\n3  -4  1 \n",
        "label,0,1\n0,1,2.5\n1,3,-4",
    ],
)
def test_tables_as_people_save_them(content, tmp_path):
    (path := tmp_path / "a.TSV").write_bytes(content.encode())
    features, labels = tables.read_table(Input(path)).rows()
    assert features.tolist() == [[1, 2.5], [3, -4]] and labels.tolist() == [0, 1]


@pytest.mark.parametrize(("content", "doubt"), [(",a,label\n0,5,1", "like an index"), ("0,1,2,3\n5,5,5,1", "numbers")])
def test_what_pandas_adds_is_pointed_out(content, doubt, tmp_path, run):
    (path := tmp_path / "a.csv").write_text(content)
    assert run("train", "--data", path, "--steps", 0, "--save", tmp_path / "a.nnmodel").err.count(doubt) == 1


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("a.txt", "", [], "no text"),
        ("a.txt", "words".encode("utf-16"), [], "UTF-16"),
        ("a.jsonl", CHAT_LINE.encode("utf-16-le"), [], "UTF-16"),
        ("a.csv", CSV.encode("utf-16-be"), [], "UTF-16"),
        pytest.param("a.txt", b"word\n" * 20000 + b"caf\xe9", [], "line 20001 is not UTF-8", id="latin-1"),
        ("a.txt", "words", ["--accumulate", 1 << 20], "accumulate"),
        pytest.param("a.txt", "words", ["--freeze", "*.gain"] * 16385, "freeze", id="patterns"),
        ("a.txt", "words", ["--steps", 10**400], "--steps"),
        ("a.txt", "words", ["--freeze", "nothing"], "no tensor matches"),
        ("a.txt", "words", ["--freeze", "*"], "every tensor is frozen"),
        ("a.txt", "words", ["--hidden", 5], "--hidden does not apply"),
        ("a.txt", "words", ["--heads", 5], "do not divide"),
        ("a.txt", "words", ["--lr", "nan"], "lr"),
        ("a.txt", "words", ["--batch", 0], "batch"),
        ("a.txt", "words", ["--batch", 1 << 20], "limit"),
        ("a.txt", "words", ["--width", 24576, "--layers", 100], "GB"),
        ("a.txt", "words", ["--eager-updates", "--clip", 1], "cannot clip"),
        ("a.txt", "words", ["--precision", "f32", "--latent-lr", 1], "needs a ternary weight"),
        ("a.txt", "words", ["--optimizer", "sgd", "--precision-optimizer", "f16"], "f16 as its optimizer precision"),
        ("a.txt", "words", ["--teacher-weight", 1], "needs --teacher"),
        ("a.txt", "words", ["--resume", "default", "--layers", 2], "--layers shapes a new model"),
        ("a.txt", "words", ["--resume", "default", "--context", 9999], "longer than the model's"),
        ("a.txt", "words", ["--resume", "default", "--restart"], "needs a checkpoint"),
        ("a.jsonl", f"{CHAT_LINE}\n{{", [], "line 2"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "?"}]}', [], "assistant"),
        ("a.jsonl", CHAT_LINE.replace("assistant", "gpt", 1), [], "line 1: the role 'gpt'"),
        ("a.jsonl", CHAT_LINE, ["--context", 2], "raise --context"),
        ("a.csv", CSV, ["--resume", "default"], "language model"),
        ("a.csv", CSV, ["--context", 4], "no --context"),
        ("a.csv", "1;2;0\n3;about 4;1", [], "line 2, column 2: 'about 4'"),
        ("a.csv", CSV, ["--label", "c"], "--label 'c' is no column; give one of a, label, b"),
        ("a.txt", "words", ["--label", 1], "--label names a column"),
        ("a.csv", '1,"2,000",0', [], "'2,000' in line 1 may be a decimal or thousands"),
        ("a.csv", "1;2.000;0", [], "may be a decimal or thousands"),
        ("a.csv", "1;2,5;0\n1;2.000;0", [], "different decimal marks"),
        ("a.csv", "label,a,Label\n1,2,0", [], "several columns"),
        ("a.csv", "1,2,0\n1,1e39,0", [], "row 2"),
        ("a.csv", "1,2,0\n3,1", [], "line 2"),
        ("a.csv", "1,inf,0", [], "infinite"),
        ("a.csv", "1,2,0.5", [], "whole numbers"),
        ("a.csv", "a,b\n", [], "no rows"),
        ("a.npz", "words", [], "not a readable .npz"),
    ],
)
def test_refusals(name, content, options, cause, tmp_path, refused):
    (data := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert cause in refused("train", "--data", data, "--steps", 1, "--save", tmp_path / "a.nnmodel", *options)


def test_a_pickle_is_not_opened(tmp_path, refused):
    np.savez(tmp_path / "a.npz", x=np.array([{}]), y=[0])
    assert "allow_pickle" in refused(
        "train", "--data", tmp_path / "a.npz", "--steps", 1, "--save", tmp_path / "a.nnckpt"
    )


def test_narrow_labels_and_other_orders_read_alike(tmp_path):
    np.savez(tmp_path / "a.npz", X=np.asfortranarray([[1, 2.5], [3, -4]], ">f8"), Y=np.float16([[0], [1]]))
    features, labels = tables.read_table(Input(tmp_path / "a.npz")).rows()
    assert features.tolist() == [[1, 2.5], [3, -4]] and labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("shape", "method", "cause"),
    [
        ((1 << 20, 1 << 9), zipfile.ZIP_DEFLATED, "200 times the file's size"),
        ((1 << 62, 1 << 62), zipfile.ZIP_STORED, "200 times the file's size"),
        ((2, 2), zipfile.ZIP_BZIP2, "not packed as numpy packs"),
    ],
)
def test_a_bomb_is_refused_unopened(shape, method, cause, tmp_path, refused):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(start := io.BytesIO(), header)
    with zipfile.ZipFile(path := tmp_path / "a.npz", "w", method) as archive:
        archive.writestr("x.npy", start.getvalue() + bytes(1 << 22))
    tracemalloc.start()
    said = refused("train", "--data", path, "--steps", 1, "--save", tmp_path / "a.nnckpt")
    peak = tracemalloc.get_traced_memory()[1]
    _ = tracemalloc.stop()
    assert cause in said and peak < 1 << 21


def test_endless_lines_and_pipes_are_refused(tmp_path, refused, monkeypatch):
    for name in ("a.jsonl", "a.csv"):
        with (path := tmp_path / name).open("wb") as stream:
            stream.write(b"12")
            stream.truncate(1 << 30)  # sparse
        assert "line 1 is longer than" in refused(
            "train", "--data", path, "--steps", 1, "--save", tmp_path / "a.nnckpt"
        )
    assert "is longer than" in refused("chat", "--template", path)
    (word := tmp_path / "word.txt").write_text("a" * (text.MAX_LINE + 1))
    assert "without the end of a word" in refused("perplexity", "default", word, "--context", 8)
    monkeypatch.setattr(text, "MAX_PIPED", 100)
    train = ["train", "--data", "-", "--steps", 1, "--save", tmp_path / "a.nnckpt"]
    assert "save it as a file" in refused(*train, stdin=b"word " * 21)
    monkeypatch.setattr("ternkit._text.corpus.MAX_LINE", 50_000)
    assert "without the end of a word" in refused(*train, "--data", word)


def test_a_text_larger_than_memory_is_refused_unread(tmp_path, refused, monkeypatch):
    (path := tmp_path / "a.txt").write_bytes(b"\xff" * 2000)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=1000))
    assert "at least 2.0 kB" in refused("train", "--data", path, "--steps", 1, "--save", tmp_path / "a.nnckpt")


def test_a_checkpoint_continues_only_its_own_run(tmp_path, run, refused):
    (data := tmp_path / "a.csv").write_text(CSV)
    (other := tmp_path / "b.csv").write_text(CSV.replace("2.5", "2.6"))
    run("train", "--data", data, "--steps", 3, "--save", path := tmp_path / "a.nnckpt")
    again = ["train", "--resume", path, "--save", path]
    assert "other data" in refused(*again, "--data", other, "--steps", 5)
    assert "--optimizer must be" in refused(*again, "--data", data, "--steps", 5, "--optimizer", "sgd")
    assert "at step 3" in refused(*again, "--data", data, "--steps", 2)
    assert "would replace" in refused("train", "--data", data, "--steps", 1, "--save", tmp_path / "a.nnmodel")
    assert "Step 2/2" in run(*again, "--data", other, "--steps", 2, "--restart", "--optimizer", "sgd").err


def test_an_inference_load_does_not_train(bitnet_file, tmp_path):
    (data := tmp_path / "a.txt").write_text("words")
    with pytest.raises(ternkit.TernkitError, match="intent='trainable'"):
        ternkit.train(data, 1, resume=ternkit.load(bitnet_file))
