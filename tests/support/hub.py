"""A stand-in for the Hugging Face hub, on this machine's loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

NAME = "someone/model"
_ROUTE = re.compile(rf"(?:/api/models)?/{NAME}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


class MockHub:
    """Serves one repository, NAME. Programs that get `environment` use it, and a new cache."""

    def __init__(self, cache):
        self.requests = []
        self.refusal = None  # A status and an error code with which to answer every request.
        self.is_silent = False  # Whether to accept requests and never answer them.
        self._commits = {}
        self._closing = threading.Event()
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                hub.requests.append(self.path)
                if hub.is_silent:
                    hub._closing.wait()
                    return
                status, headers, body = hub._answer(unquote(urlsplit(self.path).path))
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(body)}).items():
                    self.send_header(name, str(value))
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(body)

            def do_HEAD(self):
                self.do_GET()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.01,)).start()
        self.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self._server.server_port}",
            "HF_HOME": str(cache),
            "HF_HUB_CACHE": str(cache / "hub"),
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }

    def commit(self, files):
        """Makes a folder's files, or a mapping of names to bytes, the newest commit."""
        if isinstance(files, Path):
            paths = filter(Path.is_file, files.rglob("*"))
            files = {str(path.relative_to(files)): path.read_bytes() for path in paths}
        commit = f"{len(self._commits) + 1:040x}"
        self._commits[commit] = files
        return commit

    def close(self):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, path):
        route = _ROUTE.fullmatch(path)
        if self.refusal or not route:
            status, code = self.refusal or (404, "RepoNotFound")
            return status, {"X-Error-Code": code}, b""
        kind, revision, name = route.groups()
        commit = max(self._commits) if revision in (None, "main") else revision
        if commit not in self._commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = self._commits[commit]
        if kind == "resolve":
            return 200, {"X-Repo-Commit": commit, "ETag": _digest(files[name])}, files[name]
        listing = [
            {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
            for name, data in files.items()
        ]
        reply = listing if kind == "tree" else {"id": NAME, "sha": commit}
        return 200, {}, json.dumps(reply).encode()


def _digest(data):
    return hashlib.sha256(data).hexdigest()[:40]
