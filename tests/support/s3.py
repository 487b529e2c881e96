"""A real S3 server on loopback: SeaweedFS, from conda-forge. A proxy gives it the quirks of other stores."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import fsspec
import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from tests.support.waiting import wait_for

_PREFIX = Path(tempfile.gettempdir(), "trainmaster-seaweedfs")
KEY, SECRET = "dummy-key", "dummy-secret"


def _program():
    if not (_PREFIX / "bin/weed").exists():
        if not shutil.which("micromamba"):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(
                "SeaweedFS is installed with micromamba, which is missing"
            )
        subprocess.run(["micromamba", "create", "-qy", "-p", _PREFIX, "-c", "conda-forge", "seaweedfs"], check=True)
    return _PREFIX / "bin/weed"


@contextlib.contextmanager
def s3_server(folder):
    """Gives a filesystem with the bucket `test`, and the variables with which a trainer reaches it."""
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    with contextlib.ExitStack() as stack:
        ports = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names}
    identity = {
        "name": "test",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    options = ports | {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.config": folder / "s3.json"}
    options |= {"s3.port.iceberg": 0, "volume.max": 100, "master.volumeSizeLimitMB": 512, "master.telemetry": "false"}
    command = [_program(), "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    variables = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with (folder / "log").open("w") as log, pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
        files = fsspec.filesystem("s3", endpoint_url=endpoint, use_listings_cache=False)

        def takes_a_file():
            with contextlib.suppress(Exception):
                files.makedirs("test", exist_ok=True)
                files.pipe_file("test/ready", b"yes")
                return True

        try:
            wait_for(takes_a_file, 60, lambda: (folder / "log").read_text()[-2000:])
            yield files, variables
        finally:
            server.kill()
            server.wait()


class R2:
    """Cloudflare's: all parts of an upload but the last must be of one size, and the last no larger."""

    def __init__(self):
        self.uploads = {}  # id -> {part: bytes}

    def refusal(self, method, path, headers, body, exists):
        query = {key: values[0] for key, values in parse_qs(urlsplit(path).query).items()}
        if "partNumber" in query:
            self.uploads.setdefault(query["uploadId"], {})[int(query["partNumber"])] = len(body)
        elif method == "POST" and "uploadId" in query:
            *sizes, last = (size for _, size in sorted(self.uploads[query["uploadId"]].items()))
            if len(set(sizes)) > 1 or last > max(sizes, default=last):
                return 400, "InvalidPart"
        return None


class Google:
    """The S3 endpoint of Google Cloud Storage."""

    def refusal(self, method, path, headers, body, exists):
        if any("checksum" in name for name in headers) and method in ("PUT", "POST"):
            return 403, "SignatureDoesNotMatch"
        if "x-amz-copy-source" in headers and "partNumber" in path:
            return 400, "NotImplemented"
        if method == "DELETE" and "?" not in path and not exists():
            return 404, "NoSuchKey"
        if method == "PUT":
            headers.pop("if-none-match", None)  # it counts only for reads
        return None


@contextlib.contextmanager
def behaving_like(store, variables):
    """Gives the variables with which a trainer reaches the server through `store`."""
    endpoint = variables["AWS_ENDPOINT_URL"]

    def forward(method, path, headers, body):
        own = {name: value for name, value in headers.items() if name not in ("host", "authorization", "expect")}
        request = AWSRequest(method, endpoint + path, own, body)
        S3SigV4Auth(Credentials(KEY, SECRET), "s3", "us-east-1").add_auth(request)
        with contextlib.closing(http.client.HTTPConnection(urlsplit(endpoint).netloc)) as connection:
            connection.request(method, path, body, dict(request.headers))
            answer = connection.getresponse()
            return answer.status, dict(answer.headers), answer.read()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def answer(self):
            headers = {name.lower(): value for name, value in self.headers.items()}
            request = self.command, self.path, headers, self.rfile.read(int(headers.get("content-length", 0)))
            if refusal := store.refusal(*request, lambda: forward("HEAD", self.path, {}, b"")[0] == 200):
                status, headers, body = refusal[0], {}, f"<Error><Code>{refusal[1]}</Code></Error>".encode()
            else:
                status, headers, body = forward(*request)
            self.send_response_only(status)
            headers.pop("Transfer-Encoding", None)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield variables | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}"}
        finally:
            server.shutdown()
