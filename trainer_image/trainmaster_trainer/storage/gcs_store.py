"""gcsfs, made never to go on without credentials, to read one version of a file, and to raise OSErrors."""

import asyncio
import os
from typing import Any

import aiohttp
import fsspec
from gcsfs.core import GCSFileSystem  # the package's own default asks for each bucket's type, by gRPC
from gcsfs.retry import HttpError, NonRetryableError
from google.auth.exceptions import GoogleAuthError, RefreshError, TransportError

from trainmaster_trainer.storage.store_errors import error_of, refuse_encoded, replaced_while_read, translating
from trainmaster_trainer.storage.uploads import WholeUploads


def _os_error(error: Exception) -> OSError | None:
    text = str(error)
    if isinstance(cause := error.__cause__, RefreshError):  # gcsfs calls each of these "Invalid Credentials"
        # A TransportError's second argument is the metadata server's refusal, if there was one.
        is_away = cause.retryable or (isinstance(cause.__cause__, TransportError) and len(cause.__cause__.args) == 1)
        return error_of(None if is_away else 401, str(cause))
    if isinstance(error, HttpError):
        return error_of(404 if "Invalid bucket name" in text else int(error.code or 500), text)
    if isinstance(error, aiohttp.ClientError | asyncio.TimeoutError | TransportError):
        return error_of(None, text or "timed out")
    if isinstance(error, GoogleAuthError | NonRetryableError):
        return error_of(401, text)
    if type(error) is OSError and text.startswith("Forbidden"):
        return error_of(403, text)
    if type(error).__name__ == "ProxyError":  # gcsfs raises that of `requests` for a 502
        return error_of(502, "Bad Gateway")
    # For any answer with "invalid" in it. As a ValueError it would be taken for a damaged file.
    return error_of(400, text) if isinstance(error, ValueError) else None


class GcsStore(WholeUploads, GCSFileSystem):
    def __init__(self, **options: Any) -> None:
        os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")  # it inspects the stack and asks the metadata server
        defaults = {
            # Left to itself, gcsfs passes over broken credentials and goes on as nobody.
            "token": "anon" if os.environ.get("STORAGE_EMULATOR_HOST") else "google_default",
            "access": "read_write",
            "block_size": 50 << 20,
            "cache_type": "readahead",  # the default fetches hundreds of megabytes ahead for each open file
            "use_listings_cache": False,
        }
        try:
            super().__init__(**defaults | options)
        except (GoogleAuthError, OSError) as error:
            raise error_of(401, str(error.args[0] if isinstance(error, GoogleAuthError) else error)) from error

    _request = translating(_os_error)(GCSFileSystem._request)
    _get_file_request = translating(_os_error)(GCSFileSystem._get_file_request)

    def _open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        file = super()._open(path, mode, **options)
        if mode == "rb":
            refuse_encoded(f"gs://{path}", file.details.get("contentEncoding"))
            file.generation = file.details.get("generation")
        return file

    async def _cat_file(self, path: str, start: int | None = None, end: int | None = None, **options: Any) -> bytes:
        try:
            return await super()._cat_file(path, start, end, **options)
        except FileNotFoundError as error:
            if options.get("generation"):
                raise replaced_while_read(f"gs://{path}") from error
            raise


fsspec.register_implementation("gs", GcsStore, clobber=True)
