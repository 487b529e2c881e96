"""Credentials for buckets. The clouds' token services are played on loopback, and the real libraries ask them."""

import base64
import json
import os
import ssl
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs

import fsspec
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.marks import in_acceptance
from tests.support.proxy import answering
from tests.support.stores import ACCOUNT, ACCOUNT_KEY, azurite, connection_string, on_stores, with_variables
from trainmaster.api.reasons import Failure
from trainmaster_trainer.runtime.failures import name_failure
from trainmaster_trainer.runtime.redaction import redact
from trainmaster_trainer.storage.locations import locate

pytestmark = pytest.mark.slow
JSON = {"Content-Type": "application/json"}
NAMED = {"AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT}
WRONG_KEY = base64.b64encode(b"not the key of the account").decode()


def failure_at(location):
    with pytest.raises(Failure) as raised:
        locate(location, {})
    return name_failure(raised.value)


def in_a_new_process(code, variables):
    """Google's library and fsspec read their variables when they are imported, and aiohttp its certificates."""
    start = "from trainmaster_trainer.storage.locations import locate\n"
    done = subprocess.run([sys.executable, "-c", start + code], env=os.environ | variables, capture_output=True)
    return (done.stdout or done.stderr).decode()


def test_a_job_without_buckets_imports_none_of_their_libraries():
    said = in_a_new_process("import sys; locate('/', {}).children(); print(*sys.modules)", {})
    assert "fsspec" in said.split()
    assert not {"s3fs", "botocore", "gcsfs", "google.auth", "grpc", "adlfs", "azure"} & set(said.split())


def test_a_wrong_key_for_s3_is_named(store):
    with with_variables({"AWS_SECRET_ACCESS_KEY": "a-wrong-secret"}):
        failure = failure_at(store.url("a.jsonl"))
    assert (failure.reason, "AWS_SECRET_ACCESS_KEY" in failure.message) == ("BadCredentials", True)
    assert "a-wrong-secret" not in failure.message


@on_stores("az", among=("az",))
@pytest.mark.parametrize(
    ("secret", "words"),
    [
        (f"AccountKey={WRONG_KEY}", "no access to Blob Storage (AuthorizationFailure"),
        ("AccountKey=cut-off", "put AZURE_STORAGE_ACCOUNT_KEY"),
        ("SharedAccessSignature=sv=2025-01-05&sr=c&sp=rl&se=2020-01-01&sig=expired-signature", "no access"),
        ("EndpointSuffix=localhost", "neither an account key nor a signature"),
        ("no equals sign", "malformed"),
    ],
)
def test_a_wrong_connection_string_is_named(store, secret, words):
    with with_variables({"AZURE_STORAGE_CONNECTION_STRING": connection_string(store.endpoint, secret)}):
        failure = failure_at(store.url("a.jsonl"))
    assert (failure.reason, words in failure.message) == ("BadCredentials", True), failure.message
    assert not any(each in failure.message for each in (WRONG_KEY, "cut-off", "expired-signature"))


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({}, "Set AZURE_STORAGE_ACCOUNT_NAME"),
        ({"AZURE_STORAGE_ACCOUNT_NAME": "\n"}, "Set AZURE_STORAGE_ACCOUNT_NAME"),
        (NAMED, "azure.workload.identity/use"),
        (NAMED | {"AZURE_STORAGE_ACCOUNT_KEY": "", "AZURE_STORAGE_SAS_TOKEN": ""}, "azure.workload.identity/use"),
    ],
)
def test_azure_is_never_asked_without_an_account_and_credentials(variables, words, monkeypatch, no_waits):
    """The account's address speaks no TLS, so a request would fail as StorageUnreachable."""
    with answering(lambda *_: (404, {}, b"")) as address, with_variables(variables):
        monkeypatch.setitem(fsspec.config.conf, "az", {"account_host": address.removeprefix("http://")})
        failure = failure_at("az://test/a.jsonl")
    assert (failure.reason, words in failure.message) == ("BadCredentials", True), failure.message


MOVE = """
(file := locate('{}://test/{}/new', {{}})).write(b'content')
file.move_to(file.parent / 'moved')
print(file.parent.sizes(), (file.parent / 'moved').open().read())
"""
MOVED = "{'moved': 7} b'content'\n"


@on_stores("az", among=("az",))
def test_a_sas_token_for_one_container_is_enough_also_with_a_newline(store):
    from azure.storage.blob import generate_container_sas

    until = datetime.now(UTC) + timedelta(hours=1)
    token = generate_container_sas(ACCOUNT, "test", ACCOUNT_KEY, permission="rcwdl", expiry=until)
    text = connection_string(store.endpoint, f"SharedAccessSignature={token}\n")
    with with_variables({"AZURE_STORAGE_CONNECTION_STRING": text}):
        (file := store.at("sas/new")).create_exclusively(b"content")
        file.move_to(file.parent / "moved")
        assert (file.parent.sizes(), store.at("").is_folder()) == ({"moved": 7}, True)


@pytest.fixture
def certificate(tmp_path):
    files = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=loopback -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", files[0], "-keyout", files[1]], check=True, capture_output=True)
    return files


@pytest.mark.acceptance
def test_azures_workload_identity_and_an_account_key(certificate, tmp_path):
    """With the variables that the webhook sets. Azurite checks a token's issuer, audience and times."""
    now, tls = int(time.time()), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*certificate)
    claims = {"aud": "https://storage.azure.com", "iss": "https://sts.windows.net/tenant/"}
    parts = ({"alg": "none"}, claims | {"iat": now - 60, "nbf": now - 60, "exp": now + 3600})
    token = ".".join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") for part in parts) + "."

    def entra(method, path, headers, body):
        form = parse_qs(body.decode())
        if (path, form["client_assertion"], form["client_id"]) != ("/tenant/oauth2/v2.0/token", ["of-pod"], ["client"]):
            return 400, JSON, b'{"error": "invalid_client", "error_description": "No matching federated identity"}'
        return 200, JSON, json.dumps({"access_token": token, "expires_in": 3600, "token_type": "Bearer"}).encode()

    (tmp_path / "token").write_text("of-pod")
    secured = "--oauth", "basic", "--cert", certificate[0], "--key", certificate[1]
    with azurite(tmp_path, *secured) as port, answering(entra, tls) as authority:
        account = NAMED | {
            "FSSPEC_AZ_ACCOUNT_HOST": f"127.0.0.1:{port}/{ACCOUNT}",
            "SSL_CERT_FILE": str(certificate[0]),
        }
        create = f"import fsspec; fsspec.filesystem('az', account_key='{ACCOUNT_KEY}').mkdir('test')"
        by_key = account | {"AZURE_STORAGE_ACCOUNT_KEY": f"{ACCOUNT_KEY}\n"}
        assert in_a_new_process(create + MOVE.format("az", "by-key"), by_key) == MOVED
        identity = account | {"AZURE_AUTHORITY_HOST": authority, "AZURE_TENANT_ID": "tenant"}
        identity |= {"AZURE_CLIENT_ID": "client", "AZURE_FEDERATED_TOKEN_FILE": str(tmp_path / "token")}
        assert in_a_new_process(MOVE.format("az", "by-identity"), identity) == MOVED
        said = in_a_new_process(MOVE.format("az", "by-stranger"), identity | {"AZURE_CLIENT_ID": "other"})
        assert "No matching federated identity" in said.splitlines()[-1]


@pytest.fixture
def google(monkeypatch):
    """Cloud Storage with an empty bucket. Gives the Authorization header of each request."""
    seen = []

    def storage(method, path, headers, body):
        seen.append(headers.get("authorization"))
        return 200, JSON, b"{}"

    with (
        answering(storage) as address,
        with_variables({"STORAGE_EMULATOR_HOST": "", "FSSPEC_GS_ENDPOINT_URL": address}),
    ):
        monkeypatch.setitem(fsspec.config.conf, "gs", {"endpoint_url": address})
        yield seen


@pytest.mark.parametrize("key", [None, "absent", "{}", "no JSON"])
def test_google_is_never_asked_without_credentials(google, key, tmp_path, monkeypatch):
    if key:
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    if key not in (None, "absent"):
        (tmp_path / "key.json").write_text(key)
    failure = failure_at("gs://test/a.jsonl")
    assert (failure.reason, "serviceAccountName" in failure.message, google) == ("BadCredentials", True, [])


@pytest.mark.parametrize(
    ("status", "reason"), [(200, None), (400, "BadCredentials"), in_acceptance(503, "StorageUnreachable")]
)
def test_a_google_key_is_exchanged_for_a_token_and_kept_out_of_logs(google, status, reason, tmp_path, no_waits):
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    pem = rsa.generate_private_key(65537, 2048).private_bytes(*form).decode()
    answer = {"access_token": "of-key", "expires_in": 3600} if status == 200 else {"error": "invalid_grant"}
    with (
        answering(lambda *_: (status, JSON, json.dumps(answer).encode())) as address,
        with_variables({"GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "key.json")}),
    ):
        key = {"type": "service_account", "project_id": "dummy", "client_email": "trainer@dummy.invalid"}
        (tmp_path / "key.json").write_text(json.dumps(key | {"private_key": pem, "token_uri": address}))
        if reason:
            failure = failure_at("gs://test")
            assert (failure.reason, "invalid_grant" in failure.message, google) == (reason, True, [])
        else:
            assert (locate("gs://test", {}).children(), set(google)) == ([], {"Bearer of-key"})
        assert {redact(line) for line in pem.splitlines()[1:-2]} == {"***"}


@pytest.mark.acceptance
def test_gkes_workload_identity(google):
    """GKE gives a pod its service account's token at the metadata address, which here is one on loopback."""
    allowed = [True]

    def metadata(method, path, headers, body):
        flavor = {"Metadata-Flavor": "Google"}
        if "/token" in path and not allowed:
            return 403, flavor, b"Permission 'iam.serviceAccounts.getAccessToken' denied"
        if "/token" in path:
            return 200, flavor | JSON, b'{"access_token": "of-pod", "expires_in": 3600}'
        if "/service-accounts/" in path:
            return 200, flavor | JSON, b'{"email": "dummy.svc.id.goog"}'
        return 200, flavor | {"Content-Type": "text/plain"}, b"dummy"

    with answering(metadata) as address:
        host = address.removeprefix("http://")
        variables = {"NO_GCE_CHECK": "", "GCE_METADATA_HOST": host, "GCE_METADATA_IP": host}
        assert in_a_new_process("print(locate('gs://test', {}).children())", variables) == "[]\n"
        assert set(google) == {"Bearer of-pod"}
        allowed.clear()
        said = in_a_new_process("locate('gs://test', {})", variables).splitlines()[-1]
        assert ("no access to Cloud Storage" in said, "getAccessToken" in said) == (True, True), said
