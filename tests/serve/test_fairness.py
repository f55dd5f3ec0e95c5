"""No request makes the others wait long, or costs them their cache. Waiting is counted in steps, not timed."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import ternkit
from chats import JSON_TEMPLATE, save_thinker
from serving import serving, until
from ternkit._base import isolated
from ternkit._generate.continuation import Continuation, Ending
from ternkit._generate.engine import Engine, Order
from ternkit._generate.jobs import Writing
from ternkit._generate.sampling import Sampler, Sampling
from ternkit._generate.slots import Slots
from ternkit._model import language_of, runtime_of


@pytest.fixture(scope="module")
def model(bitnet_folder, tmp_path_factory):
    return ternkit.load(save_thinker(bitnet_folder, tmp_path_factory.mktemp("fair"), JSON_TEMPLATE), threads=1)


def submit(engine, model, *prompts):
    """Returns the list that gains the events of an order of one token for each prompt."""
    sequences = [
        Continuation(language_of(model), np.array(prompt, np.int32), Sampler(Sampling()), Ending(1), 4096)
        for prompt in prompts
    ]
    events = []
    engine.submit(Order([Writing(sequence) for sequence in sequences], events.append))
    return events


def test_a_short_prompt_goes_before_a_long_one_which_is_not_starved(model):
    runtime = runtime_of(model)
    engine = Engine(Slots(runtime, 4096, 3), step_seconds=1e-9)  # as on a machine where every step is too slow
    with mock.patch.object(runtime, "step", wraps=runtime.step) as step:
        long = submit(engine, model, [5] * 400, [5] * 400)  # the second waits for the first, and blocks nobody
        engine.step()
        short = submit(engine, model, [6] * 10)
        engine.step()
        assert short and [len(call.args[0].ids) for call in step.call_args_list] == [16, 10]
        for number in range(140):
            submit(engine, model, [7 + number] * 16)
            engine.step()
    assert long


def test_steps_grow_where_they_are_quick(model):
    runtime = runtime_of(model)
    engine = Engine(Slots(runtime, 4096, 1), step_seconds=1e9)
    with mock.patch.object(runtime, "step", wraps=runtime.step) as step:
        submit(engine, model, [5] * 600)
        while engine.busy:
            engine.step()
    assert [len(call.args[0].ids) for call in step.call_args_list] == [16, 512, 72]


@pytest.mark.parametrize("slots", [1, 3])
def test_embeddings_evict_no_conversation(slots, model):
    texts = [f"text {number}" for number in range(20)]
    with serving(model, slots=slots) as live:
        prompts = [[start] * 40 for start in range(5, 5 + slots)]
        for prompt in prompts:
            live.complete(prompt, max_tokens=2)
            vectors = live.client.embeddings.create(model="m", input=[*texts, [*prompt, 9]]).data
            assert np.array_equal([item.embedding for item in vectors], model.embed([*texts, [*prompt, 9]]))
        usages = [live.complete(prompt, max_tokens=2).usage for prompt in prompts]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [39] * slots


def test_slow_schemas_wait_only_for_each_other(model, monkeypatch):
    def ask(schema):
        layout = {"type": "json_schema", "json_schema": {"schema": schema}}
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "response_format": layout}
        return live.fetch("/v1/chat/completions", body)

    def held_back(worker, request):
        if "allOf" in request and threading.current_thread().name.startswith("ternkit-slow"):
            arrived.append(request)
            release.wait()
        return real(worker, request)

    real = isolated._Worker.ask
    arrived = []
    release = threading.Event()
    slow = {"allOf": [{"type": "string", "pattern": f"a{i}"} for i in range(24)]}
    monkeypatch.setattr(isolated._Worker, "ask", held_back)
    with serving(model) as live, ThreadPoolExecutor(3) as pool:
        try:
            assert ask({"type": "null"})[0] == 200
            monkeypatch.setattr(isolated, "MAX_SECONDS", 0.5)
            refusals = pool.map(ask, [slow] * 3)
            until(lambda: arrived)
            monkeypatch.setattr(isolated, "HURRIED_SECONDS", 1)  # for the quick one, on a busy machine
            assert live.complete(max_tokens=1).choices and ask({"type": "boolean"})[0] == 200
        finally:
            release.set()
        assert all(status == 400 and "takes more than" in body for status, body in refusals)
