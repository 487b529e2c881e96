"""s3fs, made to work with the stores that speak S3 a little differently from Amazon."""

import contextlib
import os
from typing import Any

import botocore.session
import fsspec
from botocore.config import Config
from fsspec.asyn import AsyncFileSystem
from s3fs import S3FileSystem  # type: ignore[import-untyped]

from trainmaster_trainer.storage.uploads import WholeUploads

_CHECKSUM_SETTINGS = ("request_checksum_calculation", "response_checksum_validation")


def _configured_endpoint() -> str:
    """From the variables or the config file. Unsigned, so that it looks for no credentials."""
    unsigned = Config(signature_version=botocore.UNSIGNED)
    return botocore.session.get_session().create_client("s3", config=unsigned).meta.endpoint_url


class AnyStore(WholeUploads, S3FileSystem):
    def __init__(self, **options: Any) -> None:
        options.setdefault("fixed_upload_size", True)  # R2 refuses an upload whose parts differ in size
        if ".amazonaws.com" not in (options.get("endpoint_url") or _configured_endpoint()):
            # Google's endpoint and others refuse Amazon's CRC checksums. The signed SHA-256 then guards each upload.
            unstated = {name: "when_required" for name in _CHECKSUM_SETTINGS if f"AWS_{name.upper()}" not in os.environ}
            options["config_kwargs"] = unstated | (options.get("config_kwargs") or {})
        super().__init__(**options)

    async def _cat_file(self, path: str, start: int | None = None, end: int | None = None, **options: Any) -> bytes:
        """With the arguments of every other filesystem. The second of s3fs's is a version."""
        return await super()._cat_file(path, start=start, end=end, **options)

    async def _cp_file(self, path1: str, path2: str, **options: Any) -> None:
        try:
            await super()._cp_file(path1, path2, **options)
        except OSError:  # s3fs copies a large file in parts. Google's endpoint cannot, but copies any size at once
            await self._copy_basic(path1, path2)

    async def _rm_file(self, path: str, **options: Any) -> None:
        with contextlib.suppress(FileNotFoundError):  # unlike Amazon, Google minds if it is already gone
            await super()._rm_file(path, **options)

    # One by one. A request to delete several always has a CRC checksum, and not every store knows it.
    _rm = AsyncFileSystem._rm


fsspec.register_implementation("s3", AnyStore, clobber=True)
