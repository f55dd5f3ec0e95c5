"""A live server on a thread of this process, and the official client."""

import http.client
import json
import threading
import time
from contextlib import closing, contextmanager
from unittest import mock

import openai
from prometheus_client.parser import text_string_to_metric_families

from ternkit._model import language_of, runner_of
from ternkit._serve.server import Server, listen


class Live:
    def __init__(self, server, key):
        self.server = server
        self.url = server.url
        self.key = key
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0, timeout=60)

    def chat(self, messages="Hello", **options):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.client.chat.completions.create(**{"model": "m", "messages": messages, "temperature": 0} | options)

    def complete(self, prompt="Hello", **options):
        return self.client.completions.create(**{"model": "m", "prompt": prompt, "temperature": 0} | options)

    def send(self, path, body=None, **headers):
        """The connection, with a request sent and nothing read."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=60)
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"} | headers
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def fetch(self, path, body=None, **headers):
        with closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        samples = [sample for family in families for sample in family.samples if sample.name == f"ternkit_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def serving(model, api_key=None, port=0, **options):
    with listen("127.0.0.1", port) as listener:
        server = Server(language_of(model), listener, "m", api_key, draft=runner_of(model).draft, **options)
        thread = threading.Thread(target=server.serve_forever)
        live = Live(server, api_key)
        thread.start()
        try:
            with live.client:
                yield live
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def held(model):
    """No step of `model` begins until a permit is released, or the block has ended. Gives the semaphore."""
    runtime = model._runtime
    permits = threading.Semaphore(0)
    step = runtime.step
    runtime.step = mock.Mock(side_effect=lambda *args, **options: permits.acquire() and step(*args, **options))
    try:
        yield permits
    finally:
        del runtime.step
        permits.release()
