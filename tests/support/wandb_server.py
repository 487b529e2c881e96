"""A stand-in for the Weights & Biases server on loopback, for the real client to talk to."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "d" * 40


class WandbServer:
    def __init__(self):
        self.history = {}  # a run's id -> the lines that it was sent
        self.finished = []  # ids
        self.is_deleted = lambda run: False
        self.deleted_status = 410  # older servers answer 409, which the client tries again until it times out
        self.outage = lambda path, body: None  # the status to answer with instead
        server = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
                body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
                status, answer = server.respond(self.path, body)
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def environment(self, home):
        return {
            "WANDB_BASE_URL": f"http://127.0.0.1:{self._server.server_port}",
            "WANDB_API_KEY": KEY,
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_DISABLE_GIT": "true",
            "WANDB_X_DISABLE_STATS": "true",
            "WANDB_X_DISABLE_META": "true",
            "HOME": str(home),
        }

    def close(self):
        self._server.shutdown()

    def respond(self, path, body):
        if status := self.outage(path, body):
            return status, {"errors": [{"message": "user is not logged in" if status == 401 else "unavailable"}]}
        if path.endswith("/file_stream"):
            run, request = path.split("/")[-2], json.loads(body)
            lines = request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            self.history.setdefault(run, []).extend(map(json.loads, lines))
            self.finished += [run] * bool(request.get("complete"))
            return 200, {}
        if path != "/graphql":
            return 404, {}
        request = json.loads(body)
        if "createRunFiles" in request["query"]:
            return 200, {"data": {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}}
        if "upsertBucket" not in request["query"]:
            return 200, {"data": {"viewer": {"id": "1", "entity": "team", "username": "user"}}}
        run = request["variables"].get("name") or request["variables"]["id"]
        if self.is_deleted(run):
            message = f"run {run} was previously created and deleted; try a new run id"
            return self.deleted_status, {"errors": [{"message": message}]}
        project = {"id": "1", "name": "demo", "entity": {"id": "1", "name": "team"}}
        bucket = {"id": run, "name": run, "displayName": run, "project": project}
        return 200, {"data": {"upsertBucket": {"bucket": bucket, "inserted": True}}}
