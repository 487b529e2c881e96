"""Files on Google Cloud Storage."""

from typing import Any

from trainmaster_trainer.storage.buckets import BucketPath, Listing


class GcsPath(BucketPath):
    SCHEME, SERVICE, VERSION_KEY = "gs", "Cloud Storage", "generation"
    ON_REFUSAL = (
        "Name a service account with the role Storage Object User in podTemplate.spec.serviceAccountName, "
        "or mount a key and give its path in GOOGLE_APPLICATION_CREDENTIALS."
    )
    ON_NO_ANSWER = "Check the network."

    @classmethod
    def _store(cls) -> Any:
        from trainmaster_trainer.storage.gcs_store import GcsStore

        return GcsStore

    def _list(self, prefix: str, nested: bool, page_size: int | None = None) -> Listing:
        page = {"prefix": prefix, "delimiter": None if nested else "/", "maxResults": page_size}
        while True:
            answer = self.fs.call("GET", "b/{}/o", self.bucket, json_out=True, **page)
            yield from ((each["name"], int(each.get("size", 0))) for each in answer.get("items", ()))
            yield from ((folder, None) for folder in answer.get("prefixes", ()))
            if not answer.get("nextPageToken"):
                return
            page["pageToken"] = answer["nextPageToken"]
