"""A stand-in for the Hugging Face hub on loopback, serving folders as repositories."""

import hashlib
import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Hub:
    def __init__(self, address=("127.0.0.1", 0)):
        self.commits = {}  # repository -> {commit: folder}, the newest last
        self.gated = {}  # repository -> the token that opens it
        self.downloads = []  # the name of each file that was sent
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                self.rfile.read(int(self.headers.get("Content-Length") or 0))
                status, headers, body = hub.respond(
                    unquote(urlsplit(self.path).path), self.headers.get("Authorization")
                )
                self.send_response(status)
                for name, value in (headers | {"Content-Length": str(len(body))}).items():
                    self.send_header(name, value)
                self.end_headers()
                if self.command != "HEAD":
                    hub.downloads += [self.path.rpartition("/")[2]] * ("/resolve/" in self.path and status == 200)
                    self.wfile.write(body)

            do_GET = do_HEAD = do_POST = answer

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(address, Handler)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def environment(self, home):
        address = f"http://127.0.0.1:{self._server.server_port}"
        return {
            "HF_ENDPOINT": address,
            "HF_HOME": str(home),
            "HF_TOKEN": "",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }

    def publish(self, repository, folder):
        commit = hashlib.sha1(str(folder).encode()).hexdigest()
        self.commits.setdefault(repository, {})[commit] = folder
        return commit

    def close(self):
        self._server.shutdown()

    def respond(self, path, authorization):
        match = re.fullmatch(
            r"/(?:api/models/|api/datasets/|datasets/)?([^/]+/[^/]+)(?:/([a-z-]+)/([^/]+)/?(.*))?", path
        )
        if not match or match[1] not in self.commits:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        repository, verb, revision, name = match.groups()
        commit = list(self.commits[repository])[-1] if revision in (None, "main") else revision
        if commit not in self.commits[repository]:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        folder = self.commits[repository][commit]
        files = {file.name: file.read_bytes() for file in folder.iterdir()}
        if verb == "resolve":
            if repository in self.gated and authorization != f"Bearer {self.gated[repository]}":
                return 401, {"X-Error-Code": "GatedRepo"}, b""
            if name not in files:
                return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
            return 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(files[name]).hexdigest()}"'}, files[name]
        if verb == "tree" and name:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        listing = [
            {"type": "file", "path": key, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
            for key, body in files.items()
        ]
        info = {"id": repository, "sha": commit, "siblings": [{"rfilename": key} for key in files]}
        return 200, {}, json.dumps({"tree": listing, "paths-info": listing}.get(verb, info)).encode()


if __name__ == "__main__":  # HOST PORT REPOSITORY FOLDER TOKEN: one gated model, for pods
    host, port, repository, folder, token = sys.argv[1:]
    hub = Hub((host, int(port)))
    hub.publish(repository, Path(folder))
    hub.gated[repository] = token
    threading.Event().wait()
