"""`chat`, `chat_many` and `generate_many`, the cache that calls share, and draft models."""

import inspect
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from unittest import mock

import numpy as np
import pytest
import transformers

import checkpoints
import ternkit
from chats import wishing
from serving import serving
from ternkit._generate.guesses import Draft
from ternkit._model import runner_of, runtime_of
from ternkit._runtime.cache import slot_bytes
from ternkit._tensors import log_softmax

PREAMBLE = {"role": "system", "content": "You answer in JSON, which is a subset of JavaScript."}
CONVERSATIONS = [[PREAMBLE, {"role": "user", "content": f"{number} or more"}] for number in range(50)]


@pytest.fixture
def model(bitnet_file):
    return ternkit.load(bitnet_file, threads=1)


def steps_of(runtime):
    return mock.patch.object(runtime, "step", wraps=runtime.step)


def tokens_in(steps):
    return sum(len(call.args[0].ids) for call in steps.call_args_list)


def test_a_reply_continues_the_prompt_that_transformers_renders(model, bitnet_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bitnet_folder)
    text = tokenizer.apply_chat_template(CONVERSATIONS[0], add_generation_prompt=True, tokenize=False)
    ids = tokenizer.encode(text.removeprefix("<s>"))
    reply = model.chat(CONVERSATIONS[0], max_tokens=12, seed=1, logprobs=True, top_logprobs=3)
    pieces = iter(reply)
    first = next(pieces)
    assert "unfinished" in repr(reply)
    assert reply.text == "".join(model.generate(ids, 12, seed=1)) == first + "".join(pieces) == "".join(reply)
    assert (reply.finish_reason, reply.reasoning, reply.tool_calls) == ("length", "", [])
    assert (reply.usage.prompt_tokens, reply.usage.cached_tokens, reply.usage.completion_tokens) == (len(ids), 0, 12)
    assert reply.message == {"role": "assistant", "content": reply.text}
    rows = model.logits(ids + [score.token for score in reply.logprobs])[len(ids) - 1 : -1]
    for score, row in zip(reply.logprobs, rows, strict=True):
        assert score.logprob == log_softmax(row)[score.token] and list(score.best) == np.argsort(-row)[:3].tolist()
    assert model.chat("Hi", max_tokens=0).logprobs is None


def test_fifty_prompts_cost_no_more_than_through_the_server(model, bitnet_file):
    options = {"max_tokens": 6, "temperature": 0.8, "seed": 3}
    fresh = ternkit.load(bitnet_file, threads=1, cache_mb=0)
    alone = [fresh.chat(messages, **options) for messages in CONVERSATIONS]
    assert not any(reply.usage.cached_tokens for reply in alone) and len({reply.text for reply in alone}) > 1
    with steps_of(runtime_of(model)) as together:
        many = model.chat_many(CONVERSATIONS, **options)
    with steps_of(runtime_of(fresh)) as served, serving(fresh) as live, ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda messages: live.chat(messages, **options), CONVERSATIONS))
    in_turn = [model.chat(messages, **options) for messages in CONVERSATIONS]
    for texts in ([x.text for x in many], [x.text for x in in_turn], [x.choices[0].message.content for x in answers]):
        assert texts == [reply.text for reply in alone]
    assert tokens_in(together) <= 1.02 * tokens_in(served) and together.call_count <= served.call_count
    assert all(reply.usage.cached_tokens > 30 for reply in [*many[1:], *in_turn])


def test_generate_many_is_generate(model):
    prompts = ["a", [5, 6, 7], "the " * 30]
    schema = {"type": "array", "items": {"type": "boolean"}, "maxItems": 3}
    for options in ({"stop": "e"}, {"json_schema": schema, "speculate": 3}):
        replies = model.generate_many(iter(prompts), max_tokens=40, seed=2, **options)
        assert [x.text for x in replies] == ["".join(model.generate(x, 40, seed=2, **options)) for x in prompts]
    assert all(isinstance(json.loads(reply.text), list) for reply in replies)
    assert model.generate_many([]) == model.chat_many([]) == []
    with pytest.raises(ternkit.TernkitError, match="prompt 2: 161 tokens do not fit"):
        model.generate_many(["a", [5] * 161])
    with pytest.raises(TypeError, match="a list of prompts"):
        model.generate_many("one")


def test_replies_may_be_read_in_any_order_or_dropped(model):
    expected = [reply.text for reply in model.chat_many(CONVERSATIONS[:3], max_tokens=20, temperature=0)]
    replies = [model.chat(messages, max_tokens=20, temperature=0) for messages in CONVERSATIONS[:3]]
    for reply in replies:
        next(iter(reply))
    next(iter(model.chat("dropped")))
    assert [reply.text for reply in replies[::-1]] == expected[::-1]


def test_the_kept_cache_stays_within_its_memory(tmp_path):
    checkpoints.save(tmp_path, "bitnet", "multiplying", max_position_embeddings=100_000)
    checkpoints.add_tokenizer(tmp_path)
    model = ternkit.load(tmp_path, threads=1, cache_mb=1)
    shapes = []
    for lengths in ([5], [5] * 20, [900], [4000]):
        model.generate_many([[7] * length for length in lengths], max_tokens=2)
        (kept,) = runner_of(model)._kept
        shapes.append(kept.cache.shape)
    assert all(shape.slots * slot_bytes(shape) <= 1e6 for shape in shapes[:3])
    assert [shape.slots for shape in shapes] == [3, 8, 3, 1]
    assert model.generate_many([[7] * 4097], max_tokens=0)[0].finish_reason == "length"


def test_a_model_that_trains_keeps_no_prefix(bitnet_file, tmp_path):
    model = ternkit.load(bitnet_file, threads=1, intent="trainable")
    before = model.chat(CONVERSATIONS[0], max_tokens=9, temperature=0).text
    (tmp_path / "text.txt").write_text(json.__doc__)
    ternkit.train(tmp_path / "text.txt", 3, resume=model, batch=1, context=16, lr=0.05)
    after = model.chat(CONVERSATIONS[0], max_tokens=9, temperature=0)
    assert after.text != before and not after.usage.cached_tokens


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_moment_spoils_no_later_reply(model):
    def interrupt(frame, event, argument):
        nonlocal left
        if event in ("call", "c_return") and (left := left - 1) == 0:
            raise KeyboardInterrupt

    prompts = [[5] * 20 + [end] for end in (6, 7)]
    expected = [reply.text for reply in model.generate_many(prompts, max_tokens=3, temperature=0)]
    for moment in count(1, 7):
        left = moment
        try:
            sys.setprofile(interrupt)
            model.generate_many([[5] * 9 + [moment % 300]], max_tokens=2, temperature=0, speculate=2)
            if left > 0:  # or else a finalizer has swallowed the interrupt
                break
        except KeyboardInterrupt:
            assert [reply.text for reply in model.generate_many(prompts, max_tokens=3, temperature=0)] == expected
        finally:
            sys.setprofile(None)
    assert moment > 300


def test_a_reply_tells_how_it_broke_off(model):
    interrupted, failed = model.chat("Hi"), model.chat("Hi")
    first = next(iter(interrupted))
    with mock.patch.object(runtime_of(model), "step", side_effect=[KeyboardInterrupt, ternkit.TernkitError("no room")]):
        with pytest.raises(KeyboardInterrupt):
            list(interrupted)
        for _ in range(2):
            with pytest.raises(ternkit.TernkitError, match="no room"):
                list(failed)
    assert (interrupted.text, interrupted.finish_reason) == (first, "interrupted")


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "no messages"),
        ([{"content": "a"}], "message 1: it has no role"),
        ([{"role": "user"}], "no content"),
        ([{"role": "user", "content": 5}], "must be text"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "must be text"),
        ([{"role": "user", "content": "a", "name": object()}], "only what JSON can hold"),
        ([{"role": "assistant", "tool_calls": [{}]}], "function with a name"),
        ("word " * 200, "do not fit"),
    ],
)
def test_bad_messages(messages, cause, model):
    with pytest.raises(ternkit.TernkitError, match=cause):
        model.chat(messages)


ODD = [None, 0.5, -1, np.nan, 10**5000, b"a", "\ud800", [b"a"], [[]], {1: 2}, np.zeros(2)]


@pytest.mark.filterwarnings("error")
def test_an_odd_argument_works_or_is_refused_by_the_call(model):
    names = list(inspect.signature(model.chat).parameters)
    assert names[1:] == list(inspect.signature(model.chat_many).parameters)[1:]
    for name in names:
        refusals = 0
        for value in ODD:
            try:
                reply = model.chat(**{"messages": "a", "max_tokens": 2, name: value})
            except (ternkit.TernkitError, TypeError):
                refusals += 1
                continue
            assert reply.finish_reason
        assert refusals > 6, name


def test_generate_tells_of_chat_when_a_chat_model_stops_at_once(model, bitnet_file, run):
    for text in ("", "a"):
        with wishing(model, text):
            assert ("`chat`" in run("generate", bitnet_file, "-p", "Hi").err) == (not text)


@pytest.fixture(scope="module")
def stranger(bitnet_folder, tmp_path_factory):
    """Another model with the same tokenizer, a padded vocabulary and a shorter context."""
    folder = tmp_path_factory.mktemp("draft")
    checkpoints.save(folder, "llama", "float", num_hidden_layers=1, vocab_size=400, max_position_embeddings=140)
    checkpoints.add_tokenizer(folder)
    (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text() + "\n")
    return folder


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 0.1, "seed": 1, "speculate": 3}])
def test_a_draft_changes_the_steps_and_not_the_text(options, model, bitnet_file):
    drafted = ternkit.load(bitnet_file, threads=1, draft=bitnet_file)
    expected = model.generate_many(["a", "b", "c"], max_tokens=100, **options | {"speculate": 0})
    with steps_of(runtime_of(drafted)) as steps:
        assert "".join(drafted.generate("a", 100, **options)) == expected[0].text
    assert steps.call_count < 0.7 * expected[0].usage.completion_tokens
    for some in (2, 3):
        replies = drafted.generate_many(["a", "b", "c"][:some], max_tokens=100, **options)
        assert [reply.text for reply in replies] == [reply.text for reply in expected[:some]]


def test_a_draft_that_misses_backs_off(model, bitnet_file, stranger):
    drafted = ternkit.load(bitnet_file, threads=1, draft=stranger)
    (expected,) = model.generate_many(["a"], max_tokens=150, seed=2)
    with steps_of(runner_of(drafted).draft) as steps:
        assert "".join(drafted.generate("a", 150, seed=2)) == expected.text
    assert 3 < steps.call_count < 20 and expected.usage.completion_tokens == 150


def test_the_commands_take_a_draft(bitnet_file, stranger, run, refused):
    for command in (["generate", bitnet_file, "-p", "a"], ["chat", bitnet_file]):
        command = [*command, "-n", 20, "--seed", 1]
        with mock.patch.object(Draft, "guess", autospec=True, side_effect=Draft.guess) as guess:
            assert run(*command, "--draft", stranger, stdin=b"a\nb").out == run(*command, stdin=b"a\nb").out
        assert guess.called
    for command in (["generate", bitnet_file, "-p", "a"], ["serve", bitnet_file, "--port", 0]):
        assert "the draft model default: its tokenizer is not the model's" in refused(*command, "--draft", "default")
