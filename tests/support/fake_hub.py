"""A model hub on loopback, for the real huggingface_hub client to download from."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

REPOSITORY = "some-org/some-name"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.requests.append(unquote(path))
        asked = re.fullmatch(rf"(?:/api/models)?/{REPOSITORY}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        kind, revision, file = asked.groups() if asked else (None, "none", None)
        if path == "/api/models" and f"author={REPOSITORY.partition('/')[0]}" in self.path:
            kind, revision = "search", "main"
        commits = {name: hashlib.sha1(name.encode()).hexdigest() for name in self.server.revisions}
        revision = unquote(revision or "main")
        name = next((name for name, commit in commits.items() if revision in (name, commit)), None)
        if name is None:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound" if asked else "RepoNotFound"})
        folder = self.server.revisions[name]
        files = {each.relative_to(folder).as_posix(): each.read_bytes() for each in folder.rglob("*") if each.is_file()}
        ids = {each: hashlib.sha1(data).hexdigest() for each, data in files.items()}
        if kind == "resolve" and unquote(file) not in files:
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commits[name]})
        if kind == "resolve":
            return self.answer(200, files[unquote(file)], {"X-Repo-Commit": commits[name], "ETag": ids[unquote(file)]})
        if kind == "tree":
            listing = [{"type": "file", "path": each, "size": len(files[each]), "oid": ids[each]} for each in files]
        else:
            siblings = [{"rfilename": each, "size": len(files[each]), "blobId": ids[each]} for each in files]
            listing = {"id": REPOSITORY, "sha": commits[name], "siblings": siblings}
        self.answer(200, json.dumps([listing] if kind == "search" else listing).encode(), {})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def fake_hub(monkeypatch, cache, revisions):
    """Serves a folder for each revision of REPOSITORY. Gives the list of the paths that were asked for."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.revisions, server.requests = revisions, []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.requests
        finally:
            server.shutdown()
