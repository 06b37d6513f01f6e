"""A model hub on loopback."""

import hashlib
import http.server
import json
import threading
from contextlib import suppress

import huggingface_hub.constants
import pytest

from support import with_tokenizer


class Hub(http.server.BaseHTTPRequestHandler):
    """`server.fault` gives, for a method and a file's name, a status, "drop", "hang" or None."""

    def do_GET(self):
        if "/tree/" in self.path:
            self.list_files()
            return
        _, owner, _, _, revision, name = self.path.split("/", 5)
        self.server.requests.append(name)
        if (fault := self.server.fault(self.command, name)) in ("drop", "hang"):
            self.server.released.wait(30 * (fault == "hang"))
            return
        commit = self.server.branches.get(revision, revision)
        file = self.server.commits.get(commit, self.server.folder / "none") / name
        status, code = {
            "gated": (401, "GatedRepo"),
            "unknown": (401, "RepoNotFound"),
            "broken": (400, ""),
        }.get(owner, (fault or 200, "") if fault or file.exists() else (404, "EntryNotFound"))
        body = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        if status == 200:  # like some mirrors, so that the client records no absent files
            self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # a client may want only a header
                self.wfile.write(body)

    do_HEAD = do_GET

    def list_files(self):
        paths = (
            str(path.relative_to(self.server.folder)) for path in self.server.folder.rglob("*")
        )
        files = [{"type": "file", "path": path, "size": 1, "oid": "a"} for path in paths]
        self.send_response(200 if self.server.lists else 404)
        self.end_headers()
        self.wfile.write(json.dumps(files).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = with_tokenizer(tiny("mistral", shard="40KB"), tmp_path / "served")
        server.commits, server.branches = {"a" * 40: server.folder}, {"main": "a" * 40}
        server.lists = True
        server.requests, server.fault, server.released = [], lambda *_: None, threading.Event()
        monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's retries
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}"
        constants = huggingface_hub.constants
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server
        server.released.set()
        server.shutdown()
