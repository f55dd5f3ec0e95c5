"""The server on a small random model: what it computes, how it shares steps and caches, and its limits."""

import json
import random
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import numpy as np
import openai
import pytest
import torch
import transformers

import checkpoints
import families
import ternkit
from serving import held, serving, until
from support import BACKENDS, COMMAND
from ternkit._generate.sampling import Sampler
from ternkit._serve.exchange import MAX_BODY

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

ENDLESS = {"0": -100, "1": -100, "2": -100}  # a bias against the special tokens
USER = [{"role": "user", "content": "Hi"}]
VALID = {"chat/completions": {"messages": USER}, "completions": {"prompt": "a"}, "embeddings": {"input": "a"}}
VALID["responses"] = {"input": "a"}


@pytest.fixture(scope="module")
def model(bitnet_file):
    return ternkit.load(bitnet_file, threads=1)


@pytest.fixture(scope="module")
def live(model):
    with serving(model, slots=4) as server:
        yield server


@pytest.fixture(scope="module")
def unrounded(bitnet_file):
    with serving(ternkit.load(bitnet_file, threads=1, activations="f32")) as server:
        yield server


def test_a_completion_is_what_generate_writes(live, model):
    extra = {"top_k": 50, "min_p": 0.01, "repetition_penalty": 1.2}
    options = {"max_tokens": 30, "temperature": 0.9, "top_p": 0.95}
    expected = ["".join(model.generate(text, seed=seed, **options, **extra)) for text in "ab" for seed in (7, 8)]
    asked = {"prompt": ["a", "b"], "n": 2, "seed": 7, "extra_body": extra, **options}
    whole = live.complete(**asked)
    streamed = [""] * 4
    *chunks, last = live.complete(**asked, stream=True, stream_options={"include_usage": True})
    for chunk in chunks:
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert [choice.text for choice in whole.choices] == streamed == expected and len(set(expected)) == 4
    assert (last.usage.prompt_tokens, last.usage.total_tokens) == (4, whole.usage.total_tokens) and not last.choices


def test_how_a_reply_ends(live):
    whole = live.complete(max_tokens=40, logit_bias=ENDLESS)
    text = whole.choices[0].text
    assert (whole.choices[0].finish_reason, whole.usage.completion_tokens) == ("length", 40)
    cut = live.complete(max_tokens=40, logit_bias=ENDLESS, stop=["never", text[20:26]], stream=True)
    choices = [chunk.choices[0] for chunk in cut]
    assert "".join(choice.text for choice in choices) == text.partition(text[20:26])[0]
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["stop"]
    assert live.complete(max_tokens=40, logit_bias=ENDLESS, stop=text[-1] + "never").choices[0].text == text
    ended = live.chat(logit_bias={"2": 100}).choices[0]
    assert (ended.message.content, ended.finish_reason) == ("", "stop")
    full = live.complete([5] * 150, max_tokens=10**30, logit_bias=ENDLESS)
    assert (full.choices[0].finish_reason, full.usage.total_tokens) == ("length", 161)


def test_penalties_follow_their_definition(live, model):
    ids = model.tokenizer.encode("a")
    counts = np.zeros(331)
    bias = np.zeros(331)
    bias[:3] = -100
    bias[40:44] = 9
    for _ in range(25):
        ids.append(int((model.logits(ids)[-1] + bias - 0.3 * counts - 1.5 * (counts > 0)).argmax()))
        counts[ids[-1]] += 1
    fixed = {str(token): bias[token] for token in np.flatnonzero(bias)}
    reply = live.complete("a", max_tokens=25, logit_bias=fixed, frequency_penalty=0.3, presence_penalty=1.5)
    assert reply.choices[0].text == model.tokenizer.decode(ids[2:]) and counts.max() > 1


def test_logprobs_and_embeddings_are_transformers(unrounded, bitnet_folder):
    text = "JSON añ 你 is a subset"
    ids = transformers.AutoTokenizer.from_pretrained(bitnet_folder).encode(text)
    with torch.no_grad(), checkpoints.unrounded():
        result = checkpoints.open_model(bitnet_folder)(torch.tensor([ids]), output_hidden_states=True)
    expected = result.logits[0].log_softmax(1).numpy()
    state = result.hidden_states[-1][0, -1].numpy()
    for _ in range(2):  # the second finds the prompt in the cache, but needs all of its rows
        choice = unrounded.complete(text, echo=True, logprobs=3, max_tokens=0).choices[0]
        scores = choice.logprobs
        assert choice.text == text and scores.tokens[0] == "<s>" and scores.token_logprobs[0] is None
        np.testing.assert_allclose(scores.token_logprobs[1:], expected[range(len(ids) - 1), ids[1:]], atol=1e-3)
        best = [sorted(row.values(), reverse=True)[:3] for row in scores.top_logprobs[1:]]
        np.testing.assert_allclose(best, -np.sort(-expected[:-1])[:, :3], atol=1e-3)
    plain = [(at, token) for at, token in zip(scores.text_offset, scores.tokens, strict=True) if "bytes:" not in token]
    assert all(text.startswith(token, at) for at, token in plain[1:]) and "bytes:\\xe4" in scores.tokens
    (next_token,) = unrounded.complete(text, logprobs=0, max_tokens=1, logit_bias={"70": 100}).choices
    assert next_token.logprobs.token_logprobs == [pytest.approx(expected[-1, 70], abs=1e-3)]
    for options in ({"input": ["a"] * 20 + [text]}, {"input": ids, "encoding_format": "float", "dimensions": 72}):
        vector = unrounded.client.embeddings.create(model="m", **options).data[-1].embedding
        np.testing.assert_allclose(vector, state / np.linalg.norm(state), atol=1e-4)


def test_an_embedding_model_only_embeds(tmp_path_factory):
    model = ternkit.load(families.pair("embedding-0.6b", tmp_path_factory).published)
    texts = ["a b", "x" * 90, "a b c"]
    with serving(model, slots=2) as server:
        vectors = [item.embedding for item in server.client.embeddings.create(model="m", input=texts).data]
        assert np.array_equal(vectors, model.embed(texts))
        with pytest.raises(openai.BadRequestError, match="embedding model"):
            server.complete()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_reply_is_the_same_alone_in_a_batch_and_from_the_cache(backend, bitnet_file):
    model = ternkit.load(bitnet_file, backend, threads=1)
    prompts = [[*checkpoints.IDS[:length].tolist(), length] for length in (3, 20, 45, 70)]

    def ask(server, prompt):
        reply = server.complete(prompt, max_tokens=6, temperature=1, seed=1, logprobs=2, logit_bias=ENDLESS)
        return reply.choices[0].model_dump(), reply.usage.prompt_tokens_details.cached_tokens

    with serving(model, slots=1) as server:  # an unrelated prompt empties the slot
        alone = [server.complete([300], max_tokens=1) and ask(server, prompt) for prompt in prompts]
    with serving(model, slots=5) as server, ThreadPoolExecutor(4) as pool:
        with held(model):
            first = server.send("/v1/completions", {"prompt": [300], "max_tokens": 9, "logit_bias": ENDLESS})
            until(lambda: model._runtime.step.called)
            batch = pool.map(lambda prompt: ask(server, prompt), prompts)
            until(lambda: server.metric("waiting_sequences") == 4)
        together = list(batch)
        cached = [ask(server, prompt) for prompt in prompts]
        first.close()
        assert server.metric("step_sequences_bucket", le="2.0") < server.metric("step_sequences_count")
    assert [reply for reply, _ in alone] == [reply for reply, _ in together] == [reply for reply, _ in cached]
    assert [count for _, count in alone] == [0] * 4 and [count for _, count in cached] == [3, 20, 45, 70]


def test_replies_with_and_without_logprobs_keep_their_own_heads(tmp_path):
    checkpoints.save(tmp_path, "bitnet", "multiplying", vocab_size=20000, tie_word_embeddings=True)
    checkpoints.add_tokenizer(tmp_path)
    model = ternkit.load(tmp_path, threads=1)
    ids = checkpoints.IDS.tolist()
    with serving(model) as server, ThreadPoolExecutor(2) as pool:
        plain = pool.submit(server.complete, ids, max_tokens=80, temperature=1, seed=2)
        scores = server.complete(ids, max_tokens=20, logprobs=0, echo=True).choices[0].logprobs.token_logprobs
        assert plain.result().choices[0].text == "".join(model.generate(ids, 80, 1, seed=2))
    exact = torch.tensor(model.logits(ids)).log_softmax(1)[range(69), ids[1:]]
    assert model._runtime.shortlists and scores[1:70] == pytest.approx(exact.tolist(), abs=1e-5)


def test_a_shared_prompt_is_read_once(model):
    with (
        serving(model, slots=4) as server,
        mock.patch.object(model._runtime, "step", wraps=model._runtime.step) as step,
    ):
        server.complete([7] * 100, n=4, max_tokens=1)
        assert sum(len(call.args[0].ids) for call in step.call_args_list) == 100 + 3


def test_fifty_turns_of_two_clients_with_disconnects_and_overflow(model):
    """After BitNet's report 532, in which a server dies on the second turn of a chat."""

    def converse(name):
        rng = random.Random(name)
        messages = []
        said = []
        overflows = 0
        while len(said) < 50:
            messages.append({"role": "user", "content": f"{name} {len(said)}"})
            options = {"max_tokens": 5, "temperature": 1, "seed": len(said)}
            try:
                if rng.random() < 0.3:
                    with server.chat(messages, stream=True, logit_bias=ENDLESS) as abandoned:
                        next(abandoned)
                reply = server.chat(messages, **options)
            except openai.BadRequestError as error:
                assert error.code == "context_length_exceeded"
                messages = messages[2:-1]
                overflows = overflows + 1
                continue
            said.append((list(messages), options, reply))
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        assert overflows
        return said

    with serving(model, slots=3) as server, ThreadPoolExecutor(2) as pool:
        turns = [turn for said in pool.map(converse, "AB") for turn in said]
        until(lambda: not server.metric("running_sequences"))
        assert server.fetch("/health") == (200, '{"status":"ok"}')
    assert sum(reply.usage.prompt_tokens_details.cached_tokens > 20 for _, _, reply in turns) > 10
    with serving(model, slots=1) as fresh:
        for messages, options, reply in turns:
            fresh.complete([300], max_tokens=1)
            again = fresh.chat(messages, **options)
            assert again.choices == reply.choices and not again.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_and_a_full_queue_refuses(stream, model):
    body = {"prompt": "a", "max_tokens": 150, "logit_bias": ENDLESS, "stream": stream}
    with serving(model, slots=1, queue=1) as server:
        with held(model) as permits:
            running = server.send("/v1/completions", body)
            permits.release(3)
            until(lambda: server.metric("generated_tokens_total") == 3)
            waiting = server.send("/v1/completions", body)
            until(lambda: server.metric("waiting_sequences"))
            with pytest.raises(openai.RateLimitError, match="queue is full"):
                server.complete()
            running.close()
            waiting.close()
            until(lambda: server.metric("requests_total", outcome="cancelled") == 2)
        assert server.complete(max_tokens=1).choices
        assert server.metric("generated_tokens_total") <= 3 + 1 + 1  # with the step that had begun


def test_a_request_of_many_replies_takes_turns_with_others(model):
    with (
        serving(model, slots=1) as server,
        mock.patch.object(model._runtime, "step", wraps=model._runtime.step) as step,
    ):
        permits = []
        step.side_effect = lambda *_, **__: until(lambda: permits) or mock.DEFAULT
        with closing(server.send("/v1/completions", {"prompt": [5], "n": 50, "max_tokens": 1})) as many:
            until(lambda: step.called)
            with closing(server.send("/v1/completions", {"prompt": [6], "max_tokens": 1})) as one:
                until(lambda: server.metric("waiting_sequences") == 50)
                permits.append(True)
                assert many.getresponse().status == one.getresponse().status == 200
    assert [call.args[0].ids[0] for call in step.call_args_list].index(6) == 2


def test_a_failed_step_ends_its_requests_and_no_more(live, model):
    expected = live.complete().choices
    with mock.patch.object(model._runtime, "step", side_effect=ternkit.TernkitError("out of memory")):
        with pytest.raises(openai.InternalServerError, match="out of memory"):
            live.complete()
        with pytest.raises(openai.APIError, match="out of memory"):
            list(live.complete(stream=True))
    assert live.complete().choices == expected


def test_a_fault_in_one_reply_spares_those_in_its_step(live, model):
    expected = live.complete(max_tokens=20).choices
    pick = Sampler._pick

    def faulty(sampler, logits, history):
        return 1 // 0 if history[0] == 300 else pick(sampler, logits, history)

    with ThreadPoolExecutor(2) as pool, mock.patch.object(Sampler, "_pick", faulty):
        with held(model):
            sound = pool.submit(live.complete, max_tokens=20)
            until(lambda: model._runtime.step.called)
            broken = pool.submit(live.complete, [300])
            until(lambda: live.metric("waiting_sequences"))
        assert sound.result().choices == expected and isinstance(broken.exception(), openai.InternalServerError)


def test_a_client_that_does_not_read_loses_its_place(model):
    body = {"prompt": "a", "n": 128, "max_tokens": 150, "logprobs": 20, "logit_bias": ENDLESS, "stream": True}
    with serving(model, slots=8, queue=0) as server, mock.patch("ternkit._serve.app.READ_SECONDS", 0.2):
        server.server._listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        with closing(server.send("/v1/completions", body)):
            until(lambda: server.metric("requests_total", outcome="cancelled"))
            until(lambda: not server.metric("running_sequences"))
            assert server.metric("waiting_sequences") == 0


def test_a_stalled_sender_does_not_spoil_the_exit(model, caplog):
    with mock.patch("ternkit._serve.server._EXIT_SECONDS", 0.1), serving(model, slots=1, queue=0) as server:
        stalled = server.send("/v1/completions", b"{", **{"Content-Length": 2})
        until(lambda: server.fetch("/v1/completions", {})[0] == 429)
    stalled.close()
    assert not any(record.exc_info for record in caplog.records)


@pytest.mark.parametrize(
    ("create", "types"),
    [
        ("chat/completions", openai.types.chat.completion_create_params.CompletionCreateParamsStreaming),
        ("completions", openai.types.completion_create_params.CompletionCreateParamsStreaming),
        ("responses", openai.types.responses.response_create_params.ResponseCreateParamsStreaming),
        ("embeddings", openai.types.EmbeddingCreateParams),
    ],
)
def test_no_field_of_openais_is_passed_over(create, types, live):
    for name in types.__annotations__:
        status, body = live.fetch(f"/v1/{create}", VALID[create] | {name: [{"nonsense": 1}]})
        assert status == 400 and json.loads(body)["error"]["param"].startswith(name)


def test_a_service_tier_is_answered(live):
    assert [live.chat(max_tokens=1, service_tier=tier).service_tier for tier in ("auto", None)] == ["default", None]


def tool(**function):
    return [{"type": "function", "function": {"name": "f", **function}}]


def called(arguments):
    return [{"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": arguments}}]}]


def schema(**definition):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": definition}}


@pytest.mark.parametrize(
    ("route", "fields", "param", "cause"),
    [
        ("chat/completions", {"reasoning_effort": "some"}, "reasoning_effort", "'low'"),
        ("chat/completions", {"verbosity": "low"}, "verbosity", "'medium'"),
        ("chat/completions", {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs", "cannot be set"),
        ("chat/completions", {"repeat_penalty": 2, "repetition_penalty": 3}, "repeat_penalty", "differs"),
        ("completions", {"top_k": -2}, "top_k", "-1"),
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id", "not supported"),
        ("responses", {"input": "x" * 6000}, "input", "characters do not"),
        ("responses", {"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id", "missing"),
        ("responses", {"input": [{"type": "item_reference", "id": "1"}]}, "input[0].type", "'message'"),
        ("responses", {"tools": [{"type": "web_search"}]}, "tools[0].type", "'function'"),
        ("responses", {"tool_choice": {"type": "function", "name": "f"}}, "tool_choice", "not among"),
        ("responses", {"text": {"format": {"type": "json_schema"}}}, "text.format", "go together"),
        ("responses", {"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "text.format", "type"),
        ("chat/completions", {"store": True}, "store", "False"),
        ("chat/completions", {"temperature": "1"}, "temperature", "number"),
        ("chat/completions", {"temperature": float("nan")}, "temperature", "finite"),
        ("chat/completions", {"messages": []}, "messages", "at least 1"),
        ("chat/completions", {"messages": [{"role": "user"}]}, "messages[0].content", "missing"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
            "messages[0].content[0].type",
            "should be 'text'",
        ),
        ("chat/completions", {"messages": [{"role": "user", "content": "x" * 6000}]}, "messages", "characters do not"),
        ("chat/completions", {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ("chat/completions", {"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens", "differs"),
        ("chat/completions", {"tool_choice": "required"}, "tool_choice", "not among"),
        ("chat/completions", {"tool_choice": {"type": "function"}}, "tool_choice.function", "required"),
        ("chat/completions", {"tools": tool(name='a"b')}, "tools[0].function.name", "pattern"),
        ("chat/completions", {"tools": tool() * 2}, "tools", "same name"),
        ("chat/completions", {"response_format": {"type": "json_schema"}}, "response_format", "go together"),
        ("chat/completions", {"response_format": schema(uniqueItems=True)}, "response_format", "uniqueItems"),
        ("chat/completions", {"messages": called('"\\ud800"')}, "messages[0].tool_calls", "not JSON"),
        ("chat/completions", {"messages": called("[" * 900 + "]" * 900)}, "messages[0].tool_calls", "not JSON"),
        ("chat/completions", {"messages": USER * 10_001}, "messages", "at most 10000"),
        ("chat/completions", {"tools": tool() * 129}, "tools", "at most 128"),
        ("completions", {"stop": ["a"] * 17}, "stop", "at most 16"),
        ("completions", {"stop": "a" * 257}, "stop[0]", "at most 256"),
        ("completions", {"n": 129}, "n", "128"),
        ("completions", {"logprobs": 21}, "logprobs", "20"),
        ("completions", {"a[0]": 1}, "a[0]", "not supported"),
        ("embeddings", {"input": ["a"] * 2049}, "input", "at most 2048"),
        ("completions", {"suffix": "x"}, "suffix", "not supported"),
        ("completions", {"prompt": [331]}, "prompt", "outside the model's vocabulary"),
        ("completions", {"prompt": [2**70]}, "prompt", "integers"),
        ("completions", {"prompt": [[1], [1.5]]}, "prompt[1][0]", "integer"),
        ("completions", {"prompt": [1] * 161}, "prompt", "161 tokens do not fit"),
        ("completions", {"prompt": ["a"] * 65, "n": 2}, "prompt", "128 at most"),
        ("completions", {"logit_bias": {"331": 1}}, "logit_bias", "outside"),
        ("completions", {"stop": ""}, "stop[0]", "at least 1"),
        ("completions", {"stream_options": {"include_usage": True}}, "stream_options", "needs stream"),
        ("embeddings", {"input": ["a", ""]}, "input[1]", "empty"),
        ("embeddings", {"dimensions": 8}, "dimensions", "have 72"),
    ],
)
def test_bad_parameters(route, fields, param, cause, live):
    status, body = live.fetch(f"/v1/{route}", VALID[route] | fields)
    error = json.loads(body)["error"]
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert error["message"].startswith(param) and cause in error["message"]


def test_bad_bodies_and_routes(live):
    def refusal(*request, **headers):
        status, body = live.fetch(*request, **headers)
        assert json.loads(body)["error"].keys() == {"message", "type", "param", "code"}
        return status

    for body in (b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b"[" * 100_000):
        assert refusal("/v1/completions", body) == 400
    assert refusal("/v1/completions", b"{}", **{"Content-Type": "text/plain"}) == 415
    assert refusal("/v1/completions", b"{}", **{"Content-Length": MAX_BODY + 1}) == 413
    assert refusal("/v1/completions", iter([b" " * MAX_BODY, b"{}"])) == 413  # in chunks, with no length
    with mock.patch("ternkit._serve.exchange.BODY_SECONDS", 0.01):
        assert refusal("/v1/completions", b"{", **{"Content-Length": 2}) == 408
    assert (refusal("/v1/completions"), refusal("/v1/files"), refusal("/v1/models/other")) == (405, 404, 404)
    assert {refusal("/v1/models", Host=host) for host in ("elsewhere.example", "[", "a@localhost")} == {403}
    assert live.fetch("/v1/models", Host="LOCALHOST:80")[0] == 200
    with mock.patch("ternkit._serve.answers.MAX_LOGPROBS", 59):
        assert refusal("/v1/completions", {"prompt": "a", "n": 2, "max_tokens": 10, "logprobs": 2}) == 400
    assert live.fetch("/v1/completions", b'\xef\xbb\xbf{"prompt": "a",\r\n "suffix": null, "n": null}')[0] == 200


def test_an_api_key(model):
    with serving(model, "secret") as server:
        assert [card.id for card in server.client.models.list()] == [server.client.models.retrieve("m").id] == ["m"]
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="secre").models.list()
        for request in (
            ["/metrics"],
            ["/v1/models/m"],
            *([f"/v1/{x}", {}] for x in ("chat/completions", "embeddings")),
        ):
            assert server.fetch(*request, Authorization="Bearer é")[0] == 401
        assert [server.fetch(path, Authorization="")[0] for path in ("/", "/health")] == [200, 200]


def test_the_command_refuses(bitnet_file, tmp_path, refused, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refused("serve", "--port", taken.getsockname()[1])
    (tmp_path / "t.jinja").write_text("{% if %}")
    command = ["serve", bitnet_file, "--port", 0]
    assert "the model's 160" in refused(*command, "--context", 161)
    assert "template is invalid" in refused(*command, "--template", tmp_path / "t.jinja")
    assert "printable" in refused(*command, "--name", "\udcff")
    assert "no address" in refused(*command, "--host", "\udcff")
    assert "API key" in refused(*command, "--api-key", "")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install '.[serve]'" in refused(*command)


def test_the_command_listens_on_loopback_and_stops_in_mid_reply():
    with subprocess.Popen([*COMMAND, "serve", "--port", "0"], stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stderr.readline().split()[3]
            assert url.startswith("http://127.0.0.1:")
            with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
                chunks = client.completions.create(model="default", prompt="And", n=128, max_tokens=250, stream=True)
                next(chunks)
                process.send_signal(signal.SIGTERM)
                with pytest.raises(openai.APIError, match="shutting down"):
                    list(chunks)
            assert process.wait(60) == 128 + signal.SIGTERM and "Traceback" not in process.stderr.read()
        finally:
            process.kill()
