"""Training data as people save it, and requests that must be refused."""

import json

import numpy as np
import pytest

import ternkit
from ternkit._training import tables, texts

CHAT = [("System", "Be brief"), ("user", "one"), ("assistant", "two"), ("user", "three"), ("assistant", "four")]
CHAT_LINE = json.dumps({"messages": [{"role": role, "content": content} for role, content in CHAT]})
CSV = "a,label,b\n1,0,2.5\n3,1,-4\n"


def test_only_the_assistant_and_its_stop_token_count(bitnet_file, tmp_path):
    (path := tmp_path / "a.JSONL").write_bytes(f"\ufeff{CHAT_LINE}\r\n\r\n".encode())
    model = ternkit.load(bitnet_file)
    (batch,) = texts.read_examples(path, model, 160).in_order(1)
    counted = batch.classes[batch.weights > 0].tolist()
    # The space after "Assistant:" shares a token with each reply's first letter.
    assert counted == model.tokenizer.encode(" two<|eot_id|> four<|eot_id|>", special_tokens=False)


def test_texts_as_people_save_them(bitnet_file, tmp_path):
    (tmp_path / "clean.txt").write_bytes(b"one\ntwo\n")
    (tmp_path / "my notes/inner").mkdir(parents=True)
    (tmp_path / "my notes/inner/A.TXT").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
    (tmp_path / "my notes/empty.md").touch()
    model = ternkit.load(bitnet_file)
    assert len({texts.read_examples(tmp_path / name, model, 8).digest() for name in ("clean.txt", "my notes")}) == 1


@pytest.mark.parametrize(
    "content", [CSV, "\ufeffA, Label ,B\r\n\r\n1, 0, 2.5\r\n,,\r\n3,1,-4", '"1","2.5","0"\n3,-4,1.0\n']
)
def test_tables_as_people_save_them(content, tmp_path):
    (path := tmp_path / "a.CSV").write_bytes(content.encode())
    features, labels = tables.read_table(path)
    assert features.tolist() == [[1, 2.5], [3, -4]] and labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("a.txt", "", [], "no text"),
        ("a.txt", b"\xff\xfe\0", [], "UTF-8"),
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
        ("a.txt", "words", ["--optimizer", "sgd", "--precision-optimizer", "f16"], "slot optimizer"),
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
        ("a.csv", "1;2;0\n3;4;1", [], "line 2"),
        ("a.csv", "1,2,0\n3,1", [], "line 2"),
        ("a.csv", "1,nan,0", [], "NaN"),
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
