"""A real S3 server on loopback: SeaweedFS, from conda-forge. A proxy gives it the quirks of other stores."""

import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import fsspec
import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from tests.support.proxy import answering, forward, refused
from tests.support.waiting import wait_for

_PREFIX = Path(tempfile.gettempdir(), "trainmaster-seaweedfs")
KEY, SECRET = "dummy-key", "dummy-secret"


def from_conda_forge(package, prefix, program):
    if not (prefix / "bin" / program).exists():
        if not shutil.which("micromamba"):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(
                f"{package} is installed with micromamba, which is missing"
            )
        subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", package], check=True)
    return prefix / "bin" / program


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
    program = from_conda_forge("seaweedfs", _PREFIX, "weed")
    command = [program, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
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


def forward_signed(endpoint, method, path, headers, body):
    """The signature covers the address, so a proxy signs again."""
    own = {name: value for name, value in headers.items() if name not in ("host", "authorization", "expect")}
    request = AWSRequest(method, endpoint + path, own, body)
    S3SigV4Auth(Credentials(KEY, SECRET), "s3", "us-east-1").add_auth(request)
    return forward(endpoint, method, path, dict(request.headers), body)


@contextlib.contextmanager
def behaving_like(store, variables):
    """Gives the variables with which a trainer reaches the server through `store`."""
    send = functools.partial(forward_signed, variables["AWS_ENDPOINT_URL"])

    def answer(method, path, headers, body):
        refusal = store.refusal(method, path, headers, body, lambda: send("HEAD", path, {}, b"")[0] == 200)
        return refused(*refusal) if refusal else send(method, path, headers, body)

    with answering(answer) as address:
        yield variables | {"AWS_ENDPOINT_URL": address}
