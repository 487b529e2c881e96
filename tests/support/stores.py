"""A server on loopback for each kind of bucket: SeaweedFS, fake-gcs-server and Azurite. Each has the bucket `test`."""

import base64
import contextlib
import functools
import os
import shutil
import socket
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.marks import sampled
from tests.support.proxy import answering, forward
from tests.support.s3 import forward_signed, from_conda_forge, s3_server
from tests.support.waiting import wait_for
from trainmaster_trainer.storage.locations import locate

_AZURITE = Path(tempfile.gettempdir(), "trainmaster-azurite")
ACCOUNT, ACCOUNT_KEY = "dummyaccount", base64.b64encode(b"a dummy key of the account").decode()


def on_stores(*always, among=("s3", "gs", "az")):
    """Runs a test with each as its `store`. `make test` takes the named ones."""
    return pytest.mark.parametrize("store", sampled(among, *always), indirect=True)


@contextlib.contextmanager
def with_variables(variables):
    """A filesystem reads them once, when it is made."""
    from fsspec import AbstractFileSystem

    def forget(kind):
        kind.clear_instance_cache()
        for each in kind.__subclasses__():
            forget(each)

    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        forget(AbstractFileSystem)
        try:
            yield
        finally:
            forget(AbstractFileSystem)


@dataclass(frozen=True)
class Store:
    scheme: str
    endpoint: str
    files: object  # the library's own filesystem, with none of the trainer's changes
    variables: dict

    def url(self, path):
        return f"{self.scheme}://test/{path}"

    def at(self, path):
        return locate(self.url(path), {})

    def in_use(self):
        return with_variables(self.variables)

    @contextlib.contextmanager
    def behind(self, intercept):
        """Sets and gives the variables that lead there by a proxy. `intercept` may answer in the store's place."""
        send = functools.partial(forward_signed if self.scheme == "s3" else forward, self.endpoint)

        def answer(*request):
            status, headers, body = intercept(*request) or send(*request)
            return status, {name: value.replace(self.endpoint, address) for name, value in headers.items()}, body

        with answering(answer) as address:
            variables = {name: value.replace(self.endpoint, address) for name, value in self.variables.items()}
            with with_variables(variables):
                yield variables


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def _running(command, port, folder, **variables):
    def listens():
        assert server.poll() is None, (folder / "log").read_text()[-2000:]
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=os.environ | variables)
        try:
            wait_for(listens, 120)
            yield
        finally:
            server.kill()
            server.wait()


@contextlib.contextmanager
def _s3(folder):
    with s3_server(folder) as (files, variables):
        yield Store("s3", variables["AWS_ENDPOINT_URL"], files, variables)


@contextlib.contextmanager
def _gcs(folder):
    if not (program := shutil.which("fake-gcs-server")):  # neither Debian nor conda-forge has it, so CI skips too
        pytest.skip("fake-gcs-server is not on the PATH")
    from gcsfs.core import GCSFileSystem

    endpoint = f"http://127.0.0.1:{(port := _free_port())}"
    options = {"scheme": "http", "host": "127.0.0.1", "port": port, "backend": "memory", "external-url": endpoint}
    with _running([program, "-log-level=error", *(f"-{key}={value}" for key, value in options.items())], port, folder):
        files = GCSFileSystem(token="anon", project="dummy", endpoint_url=endpoint, use_listings_cache=False)
        files.mkdir("test")
        yield Store("gs", endpoint, files, {"STORAGE_EMULATOR_HOST": endpoint})


@contextlib.contextmanager
def azurite(folder, *options):
    """Gives its port."""
    node = from_conda_forge("nodejs=22", _AZURITE, "node")
    if not (program := _AZURITE / "node_modules/.bin/azurite-blob").exists():
        install = [node, node.with_name("npm"), "install", "--ignore-scripts", "--no-audit", "--no-fund", "--prefix"]
        subprocess.run([*install, _AZURITE, "azurite@3.37.0"], check=True)
    command = [node, program, "--blobHost", "127.0.0.1", "--blobPort", str(port := _free_port()), "--silent", *options]
    command += ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck"]
    with _running(command, port, folder, AZURITE_ACCOUNTS=f"{ACCOUNT}:{ACCOUNT_KEY}"):
        yield port


def connection_string(endpoint, secret=f"AccountKey={ACCOUNT_KEY}"):
    return f"AccountName={ACCOUNT};BlobEndpoint={endpoint}/{ACCOUNT};{secret}"


@contextlib.contextmanager
def _azure(folder):
    from adlfs import AzureBlobFileSystem

    with azurite(folder) as port:
        text = connection_string(endpoint := f"http://127.0.0.1:{port}")
        files = AzureBlobFileSystem(connection_string=text, use_listings_cache=False, max_concurrency=2)
        files.mkdir("test")
        yield Store("az", endpoint, files, {"AZURE_STORAGE_CONNECTION_STRING": text})


SERVERS = {"s3": _s3, "gs": _gcs, "az": _azure}
