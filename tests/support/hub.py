"""Just enough of the Hugging Face hub's HTTP API, on loopback, to see what a client fetches."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_the_right_token"


def commit_of(folder):
    return hashlib.sha1(bytes(folder)).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        for part, status in self.server.failing.items():
            if part in self.path:
                return self.answer(status)
        route = r"/(?:api/models/)?(owner/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        found = re.fullmatch(route, unquote(urlsplit(self.path).path))
        if not found or found[1] not in self.server.models:
            return self.answer(404, **{"X-Error-Code": "RepoNotFound"})
        model, kind, revision, name = found.groups()
        revisions = self.server.models[model]
        by_commit = {commit_of(folder): folder for folder in revisions.values()}
        unlisted = bool(revision) and revision == self.server.unlisted_commit
        folder = (revisions | by_commit).get("main" if unlisted else revision or "main")
        if unlisted and kind == "tree":
            return self.answer(404)
        if folder is None:
            return self.answer(404, **{"X-Error-Code": "RevisionNotFound"})
        files = {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*.*")}
        digests = {path: hashlib.sha1(data).hexdigest() for path, data in files.items()}
        if kind == "tree":
            tree = [
                {"type": "file", "path": path, "size": len(data), "oid": digests[path]}
                for path, data in files.items()
            ]
            return self.answer(200, json.dumps(tree).encode())
        if kind != "resolve":
            siblings = [{"rfilename": path} for path in files]
            commit = self.server.unlisted_commit or commit_of(folder)
            info = {"id": model, "sha": commit, "siblings": siblings}
            return self.answer(200, json.dumps(info).encode())
        if "gated" in model and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401, **{"X-Error-Code": "GatedRepo"})
        commit = revision if unlisted else commit_of(folder)
        if name not in files:
            return self.answer(404, **{"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            self.server.fetched.add(name)
        return self.answer(200, files[name], ETag=digests[name], **{"X-Repo-Commit": commit})

    do_HEAD = do_GET

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def local_hub():
    """Fill its `models` with {id: {revision: folder}}; `fetched` has the files that were sent.

    With an `unlisted_commit` it is a mirror that describes its models by that commit, and sends
    files from it, but cannot list it. `failing` maps a part of a path to the status that it gets;
    `asked` has every path.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.models, server.fetched, server.unlisted_commit = {}, set(), None
        server.failing, server.asked = {}, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
