import json

import pytest

from trainmaster_trainer.runtime.redaction import redact

KEY = "c2VjcmV0IGtleSBvZiB0aGU+/Y2NvdW50IGluIGJhc2U2NA=="
SIGNATURE = "c2lnbmF0dXJl%2Bb2Y%3D"
PEM = f"-----BEGIN PRIVATE KEY-----\n{KEY}\n{KEY}\n-----END PRIVATE KEY-----\n"


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        (f"AccountName=a;AccountKey={KEY};Suffix=b", "AccountName=a;AccountKey=***;Suffix=b"),
        (f"GET /c/x?sv=2025&sig={SIGNATURE}&comp=list", "GET /c/x?sv=2025&sig=***&comp=list"),
        ("url='/b/o?uploadType=resumable&upload_id=AFc-1_x'", "url='/b/o?uploadType=resumable&upload_id=***'"),
        ("{'Authorization': 'Bearer eyJ0eXAiOiJK.eyJhdWQiOi.c2ln'}", "{'Authorization': 'Bearer ***'}"),
        ("token ya29.c.b0Aaekm1K8sd-f0_2hJkLmNoP", "token ***"),
        (PEM, "-----BEGIN PRIVATE KEY-----***-----END PRIVATE KEY-----\n"),
        (json.dumps(PEM), '"-----BEGIN PRIVATE KEY-----***-----END PRIVATE KEY-----\\n"'),
        ("Bearer of bad news, with sig=3 in gs://bucket/key", None),
    ],
)
def test_secrets_are_known_by_their_form(text, clean):
    assert redact(text) == (clean or text)


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("AZURE_STORAGE_ACCOUNT_KEY", f"{KEY}\n", KEY),
        ("AZURE_STORAGE_CONNECTION_STRING", f"AccountName=a;AccountKey={KEY}", f"AccountName=a;AccountKey={KEY}"),
        ("AZURE_STORAGE_CONNECTION_STRING", f"AccountName=a;AccountKey={KEY};Suffix=b", KEY),
        ("AZURE_STORAGE_CONNECTION_STRING", f"SharedAccessSignature=sv=2025&sig={SIGNATURE}", SIGNATURE),
        ("AZURE_STORAGE_SAS_TOKEN", f"?sv=2025&sig={SIGNATURE}&sp=r", "c2lnbmF0dXJl+b2Y="),
    ],
)
def test_a_variables_secret_is_known_also_on_its_own(monkeypatch, name, value, shown):
    monkeypatch.setenv(name, value)
    assert redact(f"refused {shown} today") == "refused *** today"
