"""Sequences whose state cannot be cut back: whatever happens to them, logits keep the bits of a plain run."""

from dataclasses import replace
from functools import cache
from unittest import mock

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lm_eval.api.instance import Instance

import ternkit
from serving import serving
from support import BACKENDS
from ternkit._conformance.models import random_source
from ternkit._files.writer import write_file
from ternkit._generate import guesses
from ternkit._model import Model, runtime_of
from ternkit._networks import parameters_of
from ternkit._plugins.backends import open_backend
from ternkit._program import Step
from ternkit._runtime.cache import SNAPSHOTS, KVCache, slot_bytes
from ternkit._runtime.runtime import Runtime
from ternkit._tensors import Precision, log_softmax
from ternkit._weights import random_weights
from ternkit.harness import TernkitLM

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

KINDS = ["hybrid", "windowed", "experts"]
SLOTS = 3
CHUNK = 11  # so a window's ring wraps every 32 tokens
LONGEST = 120


@cache
def runtimes(kind, backend):
    """One for small steps on several threads, and one for plain runs."""
    stepping, plain = open_backend(backend, 3), open_backend(backend, 1)
    stepping.chunk = CHUNK
    return [Runtime(random_source(kind), each) for each in (stepping, plain)]


class Sequences:
    """A cache, the text that each slot is to hold, and every row of logits that has come out."""

    def __init__(self, runtime, random):
        self.runtime = runtime
        self.random = random
        self.cache = runtime.new_cache(LONGEST + CHUNK, SLOTS)
        self.texts = [np.empty(0, np.int32)] * SLOTS
        self.rows = {}

    def extended(self, ids, most):
        return np.append(ids, self.random.integers(101, size=self.random.integers(1, most), dtype=np.int32))[:LONGEST]

    def run(self, counts):
        held = [len(self.cache.ids(slot)) for slot in range(SLOTS)]
        tokens = [(slot, held[slot] + i) for slot, count in counts.items() for i in range(count)]
        if tokens:
            ids, slots, positions = np.array([(self.texts[s][p], s, p) for s, p in tokens], np.int32).T.copy()
            logits = self.runtime.step(Step(ids, slots, positions, np.arange(len(ids), dtype=np.int32)), self.cache)
            for (slot, position), row in zip(tokens, logits, strict=True):
                self.rows.setdefault(tuple(self.texts[slot][: position + 1]), []).append(row)

    def missing(self, slot):
        return len(self.texts[slot]) - len(self.cache.ids(slot))

    def feed(self, *_):
        """Some shared steps, of any sizes."""
        for _ in range(self.random.integers(1, 12)):
            shares = self.random.multinomial(CHUNK, self.random.dirichlet([0.5] * SLOTS))
            order = self.random.permutation(SLOTS).tolist()
            self.run({slot: min(shares[slot], self.missing(slot), self.cache.until_mark(slot)) for slot in order})

    def prompt(self, slot, source):
        """A new text that begins like another."""
        known = self.cache.ids(source)
        shared = max(0, len(known) - self.random.choice([0, 0, 1, 16, self.random.integers(60)]))
        self.texts[slot] = self.extended(known[:shared], 70)
        self.cache.keep_prefix(self.texts[slot][:-1], slot, source)
        self.feed()

    def guess(self, slot, _):
        """A step of guesses, of which some are rejected."""
        known = self.cache.ids(slot).copy()
        self.texts[slot] = self.extended(known, CHUNK)
        self.cache.before_guesses(slot)
        self.run({slot: self.missing(slot)})
        kept = self.random.integers(len(known), len(self.texts[slot]) + 1)
        self.cache.truncate(kept, slot)
        assert len(self.cache.ids(slot)) >= len(known)
        self.texts[slot] = self.extended(self.texts[slot][:kept], 5)

    def snapshot(self, slot, _):
        self.cache.mark(len(self.cache.ids(slot)) + int(self.random.integers(8)), slot)

    def copy(self, slot, source):
        self.cache.copy(source, slot)
        self.texts[slot] = self.extended(self.cache.ids(slot), 30)


SLOT = st.integers(0, SLOTS - 1)
ACTIONS = st.tuples(st.sampled_from(["prompt", "feed", "guess", "snapshot", "copy"]), SLOT, SLOT)


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "reference"])
@pytest.mark.parametrize("kind", KINDS)
def test_any_history_gives_the_bits_of_a_plain_run(kind, backend):
    stepping, plain = runtimes(kind, backend)

    @settings(max_examples=25 if backend == "cpu" else 3)
    @given(st.integers(0, 1000), st.lists(ACTIONS, min_size=12, max_size=25))
    def check(seed, actions):
        sequences = Sequences(stepping, np.random.default_rng(seed))
        for name, *slots in [("prompt", 0, 0), *actions, ("feed", 0, 0)]:
            getattr(sequences, name)(*slots)
        assert sequences.rows
        while sequences.rows:
            text = max(sequences.rows, key=len)
            for end, expected in enumerate(Model(plain).logits(text), 1):
                assert all(np.array_equal(row, expected) for row in sequences.rows.pop(text[:end], []))

    check()


def test_a_window_and_a_state_take_the_same_memory_at_any_length():
    windowed, hybrid = (runtimes(kind, "cpu")[0] for kind in ("windowed", "hybrid"))
    position = 2 * 2 * 24 * 2  # bytes: a key and a value for two heads of 24, in f16
    assert slot_bytes(windowed.cache_shape(200)) == (200 + (1 + SNAPSHOTS) * 2 * 32) * position
    state = 4 * 2 * (3 * 240 + 4 * 20 * 40)  # of two layers: the convolution's, and four heads'
    assert slot_bytes(hybrid.cache_shape(200)) == 200 * position + (1 + SNAPSHOTS) * state


@pytest.fixture(scope="module", params=KINDS[:2])
def talker(request, bitnet_file, tmp_path_factory):
    """The file of a model with a state, a tokenizer and a chat template."""
    donor = runtime_of(ternkit.load(bitnet_file)).source
    source = random_source(request.param)
    spec = msgspec.structs.replace(source.spec, vocabulary=donor.spec.vocabulary, context=900)
    weights = random_weights(np.random.default_rng(0), parameters_of(spec), Precision.T1_58, 32)
    path = tmp_path_factory.mktemp("states") / "model.nnmodel"
    write_file(path, replace(source, spec=spec, weights=weights, text=replace(donor.text, stop_ids=())))
    return path


def load(path):
    model = ternkit.load(path, threads=1)
    runtime_of(model).backend.chunk = CHUNK
    return model


def counted(model):
    """A list that gains the number of tokens of each of the model's steps."""
    runtime = runtime_of(model)
    counts = []
    step = runtime.step
    runtime.step = lambda taken, *others, **options: counts.append(len(taken.ids)) or step(taken, *others, **options)
    return counts


def test_speculation_gives_the_same_text(talker, monkeypatch):
    model = load(talker)
    (plain,) = model.generate_many([[5, 6, 7]], max_tokens=150, temperature=0, logprobs=True)
    ids = [5, 6, 7, *(score.token for score in plain.logprobs)]
    faulty = [0 if position % 7 == 0 else token for position, token in enumerate(ids)]
    monkeypatch.setattr(guesses, "look_up", lambda history, count, shortest: faulty[len(history) :][:count])
    counts = counted(model)
    assert "".join(model.generate([5, 6, 7], 150, 0, speculate=4)) == plain.text
    assert len(counts) < 100 and sum(counts) > 160  # some guesses were right, and some wrong
    with serving(model, speculate=4) as live:
        counts.clear()
        assert [choice.text for choice in live.complete([5, 6, 7], max_tokens=150, n=2).choices] == [plain.text] * 2
    assert len(counts) < 120


def test_a_draft_with_a_state_guesses_for_a_model_with_one(talker):
    model = ternkit.load(talker, threads=1, draft=talker)
    runtime_of(model).backend.chunk = CHUNK
    prompt = list(range(3, 200))
    counts = counted(model)
    for temperature in (0.3, 0):
        counts.clear()
        expected = "".join(load(talker).generate(prompt, 80, temperature, seed=1))
        assert "".join(model.generate(prompt, 80, temperature, seed=1)) == expected
    assert len(counts) < 50  # as a draft that is always right allows


def test_a_chat_feeds_little_more_than_its_new_turn(talker):
    model = load(talker)
    messages = [{"role": "user", "content": "tell me a story " * 20}]
    first = model.chat(messages, max_tokens=12, temperature=0)
    messages += [first.message, {"role": "user", "content": "go on"}]
    counts = counted(model)
    second, fresh = (each.chat(messages, max_tokens=12, temperature=0) for each in (model, load(talker)))
    assert second.text == fresh.text and sum(counts) < first.usage.prompt_tokens / 2


def test_a_lone_sequence_that_is_not_kept_takes_no_snapshot(talker):
    texts = []
    for cache_mb in (0, 9):
        with mock.patch.object(KVCache, "_copy_state", autospec=True, side_effect=KVCache._copy_state) as copied:
            model = ternkit.load(talker, threads=1, cache_mb=cache_mb)
            runtime_of(model).backend.chunk = CHUNK
            texts.append("".join(model.generate(list(range(3, 60)), 5, 0)))
        assert copied.called == bool(cache_mb)
    assert texts[0] == texts[1]


def test_the_server_reuses_prefixes_and_forks(talker):
    plain = load(talker)
    preamble = list(range(3, 123))
    with serving(load(talker), slots=3) as live:
        cached = []
        for tail in range(3, 6):
            prompt = [*preamble, *[tail] * 30]
            answer = live.complete(prompt, max_tokens=9, n=2, temperature=1, seed=1)
            assert [choice.text for choice in answer.choices] == [
                "".join(plain.generate(prompt, 9, 1, top_k=0, top_p=1, seed=seed)) for seed in (1, 2)
            ]
            cached.append(answer.usage.prompt_tokens_details.cached_tokens)
    assert cached[-1] >= len(preamble)  # the second request has left a snapshot where the prompts part


def test_the_harness_scores_choices_that_share_a_question(talker):
    model = load(talker)
    question = "which of these is it " * 5
    requests = [Instance("loglikelihood", {}, (question + "?", choice), 0) for choice in (" one or two", " one", " b")]
    for (score, _), request in zip(TernkitLM(str(talker)).loglikelihood(requests), requests, strict=True):
        start, ids = len(model.tokenizer.encode(request.args[0])), model.tokenizer.encode("".join(request.args))
        logits = model.logits(ids)
        assert score == pytest.approx(sum(log_softmax(logits[i - 1])[ids[i]] for i in range(start, len(ids))), 1e-6)
