"""Calibration with no text to bring, chats through the template, and the rotation."""

import json
import textwrap

import numpy as np
import pytest

import ternkit
from calibrating import WHOLE_BLOCKS, divergence, write_llama
from ternkit._convert.calibration import openings, steps
from ternkit._convert.calibration.own_text import Author
from ternkit._convert.calibration.sample import Sample
from ternkit._model import runtime_of
from ternkit._networks.transformer import rotation_of
from ternkit._plugins.importing import open_source

QUICK = {"calibrate_tokens": 1024, "threads": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"), **WHOLE_BLOCKS)


def test_the_text_is_seeded_varied_and_apart_from_what_is_held_out(folder):
    one, two = (ternkit.load(folder, threads=threads) for threads in (1, 2))
    author = Author(runtime_of(one), 64)
    windows = author.windows(0, 32)
    assert np.array_equal(windows, Author(runtime_of(two), 64).windows(0, 32))
    held_out = author.held_out(2)
    others = np.concatenate([author.windows(1, 32), held_out["prose"], held_out["code"]])
    assert len({ids.tobytes() for ids in [*windows, *others]}) > 60

    def count(starts):
        return sum(one.tokenizer.decode(ids, False).startswith(tuple(s[:6] for s in starts)) for ids in windows)

    chat = one._chat.template.render([{"role": "user", "content": "x"}])
    assert count(openings.PROSE) >= 12 and count(openings.CODE) >= 6
    assert all(chat[:8] in one.tokenizer.decode(ids) for ids in held_out["chats"])


def test_a_model_that_knows_only_english_writes_no_other_language():
    assert list(Author(runtime_of(ternkit.load("default", threads=1)), 128).held_out(1))[:2] == ["prose", "code"]
    assert not Author(runtime_of(ternkit.load("default", threads=1)), 128)._known_languages()


def test_a_budget_needs_no_text_and_beats_plain_rounding(run, folder, tmp_path):
    ternkit.convert(folder, plain := tmp_path / "plain.nnmodel", precision="i4")
    done = run("convert", folder, path := tmp_path / "m.nnmodel", "--budget", plain.stat().st_size, "--threads", 1)
    assert "the model's own text" in done.err and path.stat().st_size <= plain.stat().st_size
    assert divergence(folder, path) < divergence(folder, plain) / 3
    assert sorted(tmp_path.iterdir()) == [path, plain]
    findings = json.loads(run("verify", path, folder, "--json", "--no-runtime").out)["checks"]
    assert [row["result"] for row in findings if row["check"] in ("architecture", "weights")] == ["same", "close"]


def test_its_own_text_stands_beside_a_users_in_equal_shares(folder, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(
        steps, "round_layers", lambda *args, real=steps.round_layers: seen.append(args[3]) or real(*args)
    )
    (text := tmp_path / "numbers.txt").write_text(" ".join(map(str, range(5000))))
    ternkit.convert(folder, tmp_path / "m.nnmodel", precision="i5", calibrate=["self", text], **QUICK)
    tokenizer = ternkit.load(folder).tokenizer
    is_numbers = [tokenizer.decode(ids, False).replace(" ", "").isdigit() for ids in seen[0]]
    assert is_numbers == [True] * 8 + [False] * 8


def test_a_file_called_self_is_still_a_text(run, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "self").write_text(textwrap.__doc__ * 200)
    done = run("convert", folder, "m.nnmodel", "--precision", "i4", "--calibrate", "self", "--calibrate-tokens", 128)
    assert "Calibrating on self." in done.err


@pytest.mark.parametrize(
    ("name", "options", "rotated"),
    [
        ("m.nnmodel", {"calibrate": "self"}, True),
        ("m.nnmodel", {"calibrate": "self", "rotate": False}, False),
        ("m.safetensors", {"calibrate": "self"}, False),
        ("m.nnmodel", {"calibrate": textwrap.__file__}, False),
        ("m.safetensors", {"calibrate": textwrap.__file__, "rotate": True}, True),
    ],
)
def test_a_rotation_is_added_where_wanted_and_keeps_the_function(name, options, rotated, folder, tmp_path):
    ternkit.convert(folder, tmp_path / name, precision="i6", **options, **QUICK)
    assert bool(rotation_of(open_source(tmp_path / name).spec)) == rotated
    assert divergence(folder, tmp_path / name) < 0.02


def test_a_model_that_takes_no_rotation_says_so(refused, bitnet_file, tmp_path):
    assert "--rotate needs" in refused("convert", bitnet_file, tmp_path / "m.nnmodel", "--budget", "1MB", "--rotate")


def test_chats_go_through_the_template_and_none_is_also_held_out(folder, tmp_path):
    import transformers

    chats = [
        [{"role": "user", "content": f"q{n}?"}, {"role": "assistant", "content": f"a{n}."}] for n in range(1000, 1300)
    ]
    (data := tmp_path / "chats.jsonl").write_text("".join(f"{json.dumps({'messages': chat})}\n" for chat in chats))
    sample = Sample(data, open_source(folder))
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    rendered = [theirs.apply_chat_template(chat, tokenize=False) for chat in chats]
    skipped = len(sample._tokenizer._opening())
    for windows, part in ((sample.windows(512), rendered[:270]), (sample.held_out, rendered[270:])):
        assert len(windows) >= 8 and all(theirs.decode(ids[skipped:]) in "".join(part) for ids in windows)
