"""Who may reach the server, and by which names: idle connections, other sites, and several names for the model."""

import http.client
import json
import resource
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from unittest import mock

import pytest

import ternkit
from serving import held, serving, until
from support import COMMAND
from ternkit._serve.connections import MAX_IDLE, connection_limit

# Runs its arguments under the usual limit on open files, which they then cannot raise.
LIMITED = (
    "import os, resource, sys;"
    "resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024));"
    "os.execvp(sys.argv[1], sys.argv[1:])"
)
SITE = "https://chat.example"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}


@pytest.fixture(scope="module")
def model():
    return ternkit.load("default", threads=1)


@contextmanager
def command(log, *flags):
    """Runs `serve` under that limit, and gives its port."""
    arguments = [sys.executable, "-c", LIMITED, *COMMAND, "serve", "--port", "0", "--threads", "1", *flags]
    with log.open("w") as errors, subprocess.Popen(arguments, stderr=errors) as process:
        try:
            until(lambda: "Serving" in log.read_text() or process.poll() is not None)
            yield int(log.read_text().partition("127.0.0.1:")[2].split()[0])
        finally:
            process.terminate()


def ask(port, method, path, body=None, **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"} | headers)
        response = connection.getresponse()
        return response.status, response.headers, response.read()


def test_idle_connections_neither_silence_the_server_nor_fill_its_log(tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with command(tmp_path / "log") as port, ExitStack() as idle:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
        idle.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        for number in range(2000):
            connection = idle.enter_context(socket.create_connection(("127.0.0.1", port), timeout=60))
            connection.sendall([b"", b"GET /health HTTP/1.1\r\nHo"][number % 2])  # silent, or stalled in the headers
        assert ask(port, "GET", "/health")[0] == 200
        # The first chat starts a child process, for which files must be left.
        chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        assert ask(port, "POST", "/v1/chat/completions", chat)[0] == 200
    _, warning, _ = (tmp_path / "log").read_text().splitlines()
    assert "closes the longest idle" in warning


def test_a_request_in_progress_is_never_displaced(model):
    with mock.patch("ternkit._serve.server.connection_limit", return_value=4), serving(model) as server:
        address = server.server._listener.getsockname()
        with ExitStack() as stack:
            with held(model):
                busy = stack.enter_context(closing(server.send("/v1/completions", {"prompt": "And", "max_tokens": 2})))
                until(lambda: server.metric("running_sequences"))
                idle = [stack.enter_context(socket.create_connection(address, timeout=60)) for _ in range(8)]
                assert [connection.recv(1) for connection in idle[:5]] == [b""] * 5
            assert busy.getresponse().status == 200
            idle[-1].sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert idle[-1].recv(12) == b"HTTP/1.1 200"


def test_the_limit_on_files_is_raised_or_named(caplog):
    def connections(hard):
        with mock.patch("resource.getrlimit", return_value=(64, hard)):
            return connection_limit(open_requests=2000)

    with mock.patch("resource.setrlimit") as setrlimit:
        assert connections(100_000) == 2000 + MAX_IDLE < setrlimit.call_args.args[1][0]
        assert not caplog.text
        assert connections(1024) < 1024 == setrlimit.call_args.args[1][0]
        assert "too few for the queue" in caplog.text
        with pytest.raises(ternkit.TernkitError, match="ulimit -n"):
            connections(100)


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    flags = ["--name", "one", "--name", "org/two", "--allow-origin", "HTTPS://Chat.example:443/", "--api-key", "k"]
    with command(tmp_path_factory.mktemp("serve") / "log", *flags) as number:
        yield number


def test_each_name_is_the_model(port):
    def complete(name):
        body = {"model": name, "prompt": "And", "max_tokens": 1}
        return json.loads(ask(port, "POST", "/v1/completions", body, Authorization="Bearer k")[2])

    listed = json.loads(ask(port, "GET", "/v1/models", Authorization="Bearer k")[2])
    assert [card["id"] for card in listed["data"]] == ["one", "org/two"]
    assert json.loads(ask(port, "GET", "/v1/models/org/two", Authorization="Bearer k")[2]) == listed["data"][1]
    assert complete("one")["model"] == complete("org/two")["model"] == "one"
    assert "'one' or 'org/two'" in complete("default")["error"]["message"]


def test_only_an_allowed_origin_gets_the_headers(port):
    status, headers, _ = ask(port, "OPTIONS", "/v1/chat/completions", Origin=SITE, **PREFLIGHT)  # which has no key
    assert (status, headers["Access-Control-Allow-Origin"]) == (200, SITE)
    assert headers["Access-Control-Allow-Headers"] == PREFLIGHT["Access-Control-Request-Headers"]
    status, headers, _ = ask(port, "GET", "/v1/models", Origin=SITE)
    assert (status, headers["Access-Control-Allow-Origin"]) == (401, SITE)  # so that the site can read the error
    for method in ("OPTIONS", "GET"):
        assert "Access-Control-Allow-Origin" not in ask(port, method, "/health", Origin=f"{SITE}.org", **PREFLIGHT)[1]


@pytest.mark.parametrize("origin", ["localhost:3000", "http://a/chat", "null", "", "https://*.example"])
def test_what_no_browser_sends_as_its_origin_is_refused(refused, origin):
    assert "a scheme, a host and any port" in refused("serve", "--port", 0, "--allow-origin", origin)
