"""A Hugging Face hub on loopback, which can fail in the ways that the real one does."""

import hashlib
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    """`models` has the files of each "owner/name" or "owner/name@revision".

    `faults` is by model, or by (model, file) for a download. A fault is a status with its headers, or "silent",
    "html", "stall" or "cut": the last two after half of the file.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.models = {}
        self.faults = {}
        self.tokens = {}
        self.downloads = []
        self.closing = threading.Event()

    def environment(self, home):
        """For a process that knows no other hub, cache or token."""
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(home), "NO_PROXY": "127.0.0.1"}
        return {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))} | own


@contextmanager
def running():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.05]).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()


def _commit(files):
    return hashlib.sha1(repr(files).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        """/api/models/OWNER/NAME[/revision/REVISION] or /OWNER/NAME/resolve/REVISION/FILE."""
        hub = self.server
        parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").split("/")[1:]
        model = "/".join(parts[:2])
        revision = "".join(parts[3:4]) or "main"
        name = "/".join(parts[4:])
        versions = {
            key.partition("@")[2] or "main": files for key, files in hub.models.items() if key.split("@")[0] == model
        }
        files = (versions | {_commit(files): files for files in versions.values()}).get(revision)
        fault = hub.faults.get(model) or (self.command == "GET" and hub.faults.get((model, name)))
        if fault == "silent":
            hub.closing.wait()
        elif fault == "html":
            self._send(200, {}, b"<html>Welcome to our network</html>")
        elif isinstance(fault, tuple):
            self._send(*fault)
        elif not versions:
            self._send(401, {})  # as the real one does, to hide which private models there are
        elif files is None:
            self._send(404, {"X-Error-Code": "RevisionNotFound"})
        elif not name:
            listing = {"id": model, "sha": _commit(files), "siblings": [{"rfilename": name} for name in files]}
            self._send(200, {}, json.dumps(listing).encode())
        elif model in hub.tokens and self.headers["Authorization"] != f"Bearer {hub.tokens[model]}":
            self._send(401, {"X-Error-Code": "GatedRepo"})
        else:
            hub.downloads += [(model, name)] * (self.command == "GET")
            headers = {"X-Repo-Commit": _commit(files), "ETag": hashlib.sha1(files[name]).hexdigest()}
            self._send(200, headers, files[name], fault)

    do_HEAD = do_GET

    def _send(self, status, headers, body=b"", fault=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault else body)
        if fault == "stall":
            self.server.closing.wait()

    def log_message(self, *arguments):
        pass
