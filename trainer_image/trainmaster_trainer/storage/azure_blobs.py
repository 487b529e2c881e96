"""Files on Azure Blob Storage. A location names the container, and the environment the storage account."""

import contextlib
from typing import Any

from trainmaster_trainer.storage.buckets import BucketPath, Listing


class AzurePath(BucketPath):
    SCHEME, SERVICE, VERSION_KEY = "az", "Blob Storage", "etag"
    ON_REFUSAL = (
        'Give podTemplate the label azure.workload.identity/use: "true" and a service account with the role Storage '
        "Blob Data Contributor. Or put AZURE_STORAGE_ACCOUNT_KEY, AZURE_STORAGE_SAS_TOKEN or "
        "AZURE_STORAGE_CONNECTION_STRING in a Secret, and name it in envFrom."
    )
    ON_NO_ANSWER = "Check AZURE_STORAGE_ACCOUNT_NAME or the connection string, and the network."

    @classmethod
    def _store(cls) -> Any:
        from trainmaster_trainer.storage.azure_store import AzureStore

        return AzureStore

    @property
    def _bucket_title(self) -> str:
        return f"container {self.bucket} in the storage account {self.fs.service_client.account_name}"

    def _list(self, prefix: str, nested: bool, page_size: int | None = None) -> Listing:
        token = None
        while True:
            entries, token = self.fs.list_page(self.bucket, prefix, nested, page_size, token)
            yield from entries
            if not token:
                return

    def _remove_if_empty(self) -> None:
        """In an account with a hierarchical namespace, folders are real and outlast their files."""
        if "/" in self.path and self.is_folder() and not self._names():
            with contextlib.suppress(OSError):  # it has just been given a file, or another rank was first
                self.remove()
