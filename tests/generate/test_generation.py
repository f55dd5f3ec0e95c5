"""Sampling, streaming, speculation and chat."""

import functools
import inspect
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import checkpoints
import ternkit
from support import COMMAND, python
from ternkit._generate.chat import Terms
from ternkit._generate.continuation import Continuation, Ending
from ternkit._generate.jobs import Writing
from ternkit._generate.language import MAX_PROMPT
from ternkit._generate.sampling import Sampler, Sampling
from ternkit._model import runner_of, runtime_of
from ternkit._runtime.runtime import Runtime


@pytest.fixture(scope="module")
def model(bitnet_file):
    return ternkit.load(bitnet_file)


@pytest.mark.parametrize(
    ("k", "p", "floor"), [(0, 1, 0), (7, 1, 0), (0, 0.6, 0), (0, 0.9999, 0), (0, 1, 0.1), (40, 0.8, 0.05)]
)
def test_filters_give_transformers_distribution(k, p, floor):
    logits = np.random.default_rng(0).standard_normal(1000, np.float32) * 3
    steps = [transformers.TemperatureLogitsWarper(0.8), transformers.TopKLogitsWarper(k or 1000)]
    steps += [transformers.TopPLogitsWarper(p), transformers.MinPLogitsWarper(floor)]
    expected = transformers.LogitsProcessorList(steps)(None, torch.tensor(logits[None]).double()).softmax(1)[0].numpy()
    sampler = Sampler(Sampling(1, 0.8, k, p, floor, seed=0))
    tokens, weights = sampler.candidates(logits, logits.max())
    actual = np.zeros(1000)
    actual[slice(None) if tokens is None else tokens] = weights / weights.sum()
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
    drawn = np.bincount([sampler(logits, np.zeros(0, int)) for _ in range(4000)], minlength=1000) / 4000
    assert np.abs(drawn - expected).max() < 0.03 and not drawn[expected == 0].any()


def test_a_seed_repeats(model):
    texts = ["".join(model.generate("a", 30, 1.0, seed=seed)) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def saying(model, text):
    """Makes the model write `text` and end."""
    return mock.patch.object(Sampler, "__call__", side_effect=[*model.tokenizer.encode(text, False), 1])


@given(st.text("the ", max_size=20), st.text("the ", min_size=1, max_size=4))
def test_text_ends_before_a_stop_string(model, text, stop):
    with saying(model, text):
        assert "".join(model.generate("a", stop=stop)) == text.partition(stop)[0]


def test_text_streams_in_whole_characters(model):
    with saying(model, text := "añ 你好 👩‍👩‍👧 z"):
        pieces = list(model.generate("a"))
    assert "".join(pieces) == text and {"你", "好"} <= set(pieces)


@pytest.mark.parametrize("verb", [["generate", "-p", "a"], ["chat"]])
def test_a_terminal_is_shown_escapes_and_a_pipe_gets_them(verb, model, bitnet_file, run, monkeypatch):
    text = "a\x1b]52;c;eA==\x07\x9b2J\r\n\tb"
    with saying(model, text):
        assert run(*verb, bitnet_file, stdin=b"Hi").out == text + "\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    with saying(model, text):
        assert run(*verb, bitnet_file, stdin=b"Hi").out == "a\\x1b]52;c;eA==\\x07\\x9b2J\n\tb\n"


def test_every_stop_id_stops(bitnet_folder, tmp_path):
    folder = shutil.copytree(bitnet_folder, tmp_path / "copy")
    checkpoints.edit_json(folder / "generation_config.json", eos_token_id=[50, 60])
    ternkit.convert(folder, tmp_path / "m.nnmodel")
    model = ternkit.load(tmp_path / "m.nnmodel")
    for stop in (1, 50, 60, 2):  # the config's, the generation config's, and the template's end of turn
        with mock.patch.object(Sampler, "__call__", side_effect=[*model.tokenizer.encode("ok", False), stop, 70]):
            assert "".join(model.generate("a", 20)) == "ok"


@pytest.mark.parametrize("temperature", [0, 0.15])
def test_speculation_gives_the_same_tokens_in_fewer_steps(temperature, tmp_path):
    checkpoints.save(tmp_path, "llama", "float", tie_word_embeddings=True, num_hidden_layers=1, vocab_size=12)
    model = ternkit.load(tmp_path)
    runtime = runtime_of(model)
    results = []
    language = mock.Mock(stop_ids=[], **{"tokenizer.decode.return_value": ""})
    for speculate in (0, 1, 5):
        with mock.patch.object(runtime, "step", wraps=runtime.step) as step:
            sampler = Sampler(Sampling(temperature=temperature, seed=3))
            prompt = np.array([5, 6, 7], np.int32)
            sequence = Continuation(language, prompt, sampler, Ending(200), 160)
            list(runner_of(model).run([Writing(sequence, speculate=speculate)]))
        results.append((sequence.ids[3:].tolist(), step.call_count))
    assert results[0][0] == results[1][0] == results[2][0] and len(results[0][0]) == 158
    assert results[0][1] > results[1][1] >= results[2][1]


@pytest.mark.parametrize("vocabulary", [20000, 50000])  # the larger is screened
def test_the_shortlist_is_exact_where_it_matters(vocabulary, tmp_path):
    checkpoints.save(tmp_path, "bitnet", "multiplying", vocab_size=vocabulary, tie_word_embeddings=True)
    ternkit.convert(tmp_path, tmp_path / "m.nnmodel")
    model = ternkit.load(tmp_path / "m.nnmodel")
    ids = checkpoints.IDS.astype(np.int32)
    (fast,) = model._runtime.extend(model._runtime.new_cache(70), ids, 70, exact=False)
    exact = model.logits(ids)
    best = np.argsort(exact, axis=1)[:, -100:]
    assert np.array_equal(np.take_along_axis(fast, best, 1), np.take_along_axis(exact, best, 1))
    assert not np.array_equal(fast, exact)
    assert np.array_equal(exact, ternkit.load(tmp_path / "m.nnmodel", exact_head=True).logits(ids))


def test_chat_reuses_its_cache_and_survives_a_full_context(bitnet_file, run):
    alone = ternkit.load(bitnet_file, cache_mb=0)
    messages = [{"role": "system", "content": "Hi"}]
    said = ""
    read = 0
    for turn in range(30):
        messages.append({"role": "user", "content": f"turn {turn}"})
        del messages[1 : 1 + alone._chat.fitted_prompt(messages, Terms(), 160, 6).dropped]
        reply = alone.chat(messages, max_tokens=6, temperature=0)
        messages.append(reply.message)
        said += reply.text + "\n"
        read += reply.usage.prompt_tokens
    lines = "".join(f"turn {turn}\n" for turn in range(30)).encode()
    with mock.patch.object(Runtime, "step", autospec=True, side_effect=Runtime.step) as step:
        outcome = run("chat", bitnet_file, "--system", "Hi", "-n", 6, "--temperature", 0, stdin=lines)
    assert outcome.out == said and "forgetting the oldest" in outcome.err and len(messages) < 20
    assert sum(len(call.args[1].ids) for call in step.call_args_list) < 0.7 * read


def test_forgetting_takes_few_renderings(model):
    messages = [{"role": role, "content": ""} for role in ("user", "assistant") * 500 + ("user",)]
    chat = model._chat
    with mock.patch.object(chat.template, "render", wraps=chat.template.render) as render:
        kept = len(messages) - chat.fitted_prompt(messages, Terms(), 160, 1).dropped
    assert render.call_count <= 12 and 1 < kept < 19 and kept % 2


def test_chat_command(bitnet_file, tmp_path, run, refused):
    options = ["chat", bitnet_file, "--temperature", 0, "-n", 5]
    clean = run(*options, stdin=b"one\ntwo\n").out
    assert run(*options, stdin=b"\xef\xbb\xbfone\r\n\r\ntwo").out == clean
    (tmp_path / "t.jinja").write_text("{{ messages[-1].content }}")
    plain = run("generate", bitnet_file, "--temperature", 0, "-n", 5, "-p", "one").out
    assert run(*options, "--template", tmp_path / "t.jinja", stdin=b"one").out == plain
    assert "shorten the input" in refused(*options, stdin=b"word " * 200)
    assert "not UTF-8" in refused(*options, stdin="one".encode("utf-16"))
    assert "system message is not UTF-8" in refused(*options, "--system", "\udcff")
    assert run(*options, stdin=b"one\ntwo\n\xff", status=1).out == clean
    (tmp_path / "t.jinja").write_text("")
    assert "template is empty" in refused(*options, "--template", tmp_path / "t.jinja")
    (tmp_path / "t.jinja").write_text("{{ messages.__class__.__mro__ }}")
    assert "unsafe" in refused(*options, "--template", tmp_path / "t.jinja", stdin=b"one")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-p", "word " * 200], "do not fit the model's context of 160"),
        (["-p", "\udcff"], "not valid Unicode"),
        (["-n", -1], "0 or more"),
        (["--temperature", "nan"], "temperature"),
        (["--top-p", 0], "top-p"),
        (["--stop", ""], "must not be empty"),
        (["--stop", "\udcff"], "not valid Unicode"),
        (["--speculate", 65], "between 0 and 64"),
        (["--threads", 0], "threads"),
        (["--backend", "cuda"], "no backend 'cuda'"),
        (["--backend", "cpu:sse"], "no kernel 'sse'"),
        (["--activations", "f32", "--kv-cache", "i8"], "keep the KV cache in f32"),
        (["--colour"], "--colour"),
    ],
)
def test_bad_requests(options, cause, bitnet_file, refused):
    assert cause in refused("generate", bitnet_file, "-p", "a", *options)


def test_a_huge_prompt_is_not_tokenized(model, bitnet_file, refused):
    text = "word " * 20_000_000
    with mock.patch.object(type(model.tokenizer), "encode") as encode:
        for ask in (model.generate, model.embed):
            with pytest.raises(ternkit.TernkitError, match="100000000 characters do not fit"):
                ask(text)
        with pytest.raises(ternkit.TernkitError, match="tokens do not fit"):
            model.generate(range(10**12))
        assert "characters do not fit" in refused("generate", bitnet_file, "-p", text)
        assert "shorten it" in refused("chat", bitnet_file, stdin=text.encode())
        assert sys.stdin.buffer.tell() < 2 * MAX_PROMPT
        assert "characters do not fit" in refused("chat", bitnet_file, stdin=text[:6000].encode())
    assert not encode.called


ODD = [None, 0.5, -1, 1e-300, 1e300, np.nan, np.inf, 10**5000, np.uint8(3), b"a", "\ud800", [b"a"], [[]], {}]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", list(inspect.signature(ternkit.Model.generate).parameters)[1:])
def test_an_odd_argument_works_or_is_refused_by_the_call(name, model):
    refusals = 0
    for value in [*ODD, bytearray(b"a")]:
        try:
            pieces = model.generate(**{"prompt": "a", "max_tokens": 3, "seed": 0, name: value})
        except (ternkit.TernkitError, TypeError):
            refusals += 1
            continue
        assert not isinstance(value, bytes | bytearray)
        next(pieces, None)
    assert refusals > 8


@pytest.mark.parametrize("name", ["path", "backend", "threads", "intent", "activations", "kv_cache", "device"])
def test_load_refuses_odd_arguments(name, bitnet_file):
    for value in (1.5, np.nan, b"cpu", ["cpu"], "\ud800"):
        with pytest.raises((ternkit.TernkitError, TypeError)):
            ternkit.load(**{"path": bitnet_file, name: value})


@pytest.mark.parametrize("ids", [[], [-1], [331], [1.5], [[1]], [[1], 2], "text", [2**70], [0] * 161])
def test_bad_ids(ids, model):
    with pytest.raises(ternkit.TernkitError):
        model.logits(ids)


def test_perplexity(bitnet_folder, bitnet_file, tmp_path, run, refused):
    text = json.__doc__
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(bitnet_folder).encode(text, add_special_tokens=False))
    with checkpoints.unrounded():
        loss = checkpoints.open_model(bitnet_folder)(ids[:450].view(3, 150), labels=ids[:450].view(3, 150)).loss
    (tmp_path / "t.txt").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    command = ["perplexity", bitnet_file, tmp_path / "t.txt", "--context", 150]
    result = json.loads(run(*command, "--chunks", 3, "--activations", "f32", "--json").out)
    assert result["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-4)
    assert "not 999" in refused(*command, "--chunks", 999)
    (tmp_path / "t.txt").write_text(text, "utf-16")
    assert "UTF-8" in refused(*command)


def test_threads_share_a_model(model):
    def text(seed):
        return "".join(model.generate("a", 40, 1.0, seed=seed))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(text, range(8))) == [text(seed) for seed in range(8)]


def test_a_step_is_one_native_call_that_lets_python_run(bitnet_file):
    from ternkit_cpu import _executable

    model = ternkit.load(bitnet_file, "cpu:portable", threads=1)
    ticks = []
    during = []
    done = threading.Event()
    native = _executable.lib
    interval = sys.getswitchinterval()

    def watched(*arguments):
        before = len(ticks)
        status = native.tk_run(*arguments)
        during.append(len(ticks) - before)
        return status

    def tick():
        while not done.wait(1e-4):
            ticks.append(None)

    sys.setswitchinterval(1000)  # the other thread now runs only when this one gives way
    threading.Thread(target=tick).start()
    try:
        with mock.patch.object(_executable, "lib", mock.Mock(tk_run=watched)):
            for _ in range(30):
                model.logits([1] * 128)
    finally:
        done.set()
        sys.setswitchinterval(interval)
    assert len(during) == 30 and any(during)


@pytest.mark.parametrize("status", [130, 1], ids=["Ctrl-C", "a closed pipe"])
def test_generation_stops_quietly(status, tmp_path):
    checkpoints.save(tmp_path, "bitnet", "multiplying", max_position_embeddings=100000)
    checkpoints.add_tokenizer(tmp_path)
    command = [*COMMAND, "generate", tmp_path, "-p", "a", "-n", "99000", "--temperature", "0"]
    default = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=default) as process:
        assert os.read(process.stdout.fileno(), 1)
        process.send_signal(signal.SIGINT) if status == 130 else process.stdout.close()
        _, errors = process.communicate()
    assert process.returncode == status and not errors.strip()


def test_a_forked_child_keeps_working_and_nothing_heavy_is_imported(bitnet_file):
    code = """
import os, sys, ternkit, ternkit.cli
model = ternkit.load(sys.argv[1], threads=3)
text = "".join(model.generate("a", 9, 0))
if not os.fork():
    os._exit("".join(model.generate("a", 9, 0)) != text)
print(os.wait()[1], sorted({"torch", "transformers", "huggingface_hub", "jinja2", "rich"} & set(sys.modules)))
"""
    assert python(code, bitnet_file) == "0 []\n"
