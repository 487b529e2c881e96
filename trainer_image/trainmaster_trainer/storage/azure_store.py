"""adlfs, made never to go on without credentials, to copy in one step, to read one version, and to raise OSErrors."""

import asyncio
import os
import uuid
from typing import Any

import fsspec
from adlfs.spec import AzureBlobFile, AzureBlobFileSystem
from azure.core import MatchConditions
from azure.core.exceptions import AzureError, ClientAuthenticationError, HttpResponseError, ResourceModifiedError
from azure.storage.blob import BlobBlock, BlobProperties
from fsspec.asyn import AsyncFileSystem, sync_wrapper

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.storage.store_errors import error_of, refuse_encoded, replaced_while_read, translating
from trainmaster_trainer.storage.uploads import WholeUploads

_BLOCK_BYTES = 50 << 20
_AT_ONCE = 8  # adlfs would take an eighth of the limit on open files, and hold a block in memory for each


def _os_error(error: BaseException | None) -> OSError | None:
    if isinstance(error, RuntimeError):  # in which adlfs wraps a failed upload
        error = error.__cause__
    if not isinstance(error, AzureError):
        return None
    code, status = getattr(error, "error_code", None), getattr(error, "status_code", None)
    if not code:
        is_refused = isinstance(error, ClientAuthenticationError)
        return error_of(401 if is_refused else status if status and status >= 400 else None, error.message)
    # The first line only: the others quote the request.
    text = f"{getattr(code, 'value', code)}: {error.message.splitlines()[0]}"
    return error_of(404 if code == "InvalidResourceName" else status, text)


_translated = translating(_os_error)


def _tidy_variables() -> None:
    """A Secret made from a file often ends in a newline. For an empty key, adlfs would go on as nobody."""
    for name in [name for name in os.environ if name.startswith("AZURE_STORAGE_")]:
        if value := os.environ[name].strip():
            os.environ[name] = value
        else:
            del os.environ[name]


def _is_folder(blob: Any) -> bool:
    """With a hierarchical namespace, a folder is listed as an empty blob."""
    if not isinstance(blob, BlobProperties):
        return True
    marks = {key.lower(): value for key, value in (blob.metadata or {}).items()}
    return "true" in (marks.get("hdi_isfolder"), marks.get("is_directory"))


class _File(AzureBlobFile):
    @_translated
    async def _async_fetch_range(self, start: int, end: int) -> bytes:
        if (length := min(end, self.size) - start) <= 0:
            return b""
        unchanged = {"etag": self.details["etag"], "match_condition": MatchConditions.IfNotModified}
        try:
            download = await self.container_client.download_blob(
                self.blob, start, length, max_concurrency=_AT_ONCE, **unchanged
            )
            return await download.readall()
        except ResourceModifiedError as error:
            raise replaced_while_read(f"az://{self.path}") from error

    _fetch_range = sync_wrapper(_async_fetch_range)
    _upload_chunk = sync_wrapper(_translated(AzureBlobFile._async_upload_chunk))


class AzureStore(WholeUploads, AzureBlobFileSystem):
    def __init__(self, **options: Any) -> None:
        _tidy_variables()
        if not {"AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_CONNECTION_STRING"} & os.environ.keys():
            raise Failure(
                Reason.BAD_CREDENTIALS,
                "An az:// location names a container, but nothing names its storage account. Set "
                "AZURE_STORAGE_ACCOUNT_NAME in env, or put AZURE_STORAGE_CONNECTION_STRING in a Secret in envFrom.",
            )
        defaults = {"blocksize": _BLOCK_BYTES, "max_concurrency": _AT_ONCE, "use_listings_cache": False}
        try:
            super().__init__(**defaults | options)
        except ValueError as error:
            raise error_of(401, str(error.__cause__ or error)) from error
        if not (self.anon or self.service_client.credential or "sig=" in self.service_client.url):
            raise error_of(401, "The connection string or SAS token has neither an account key nor a signature")
        # The first retry would come after 18 seconds, by when another job may take this writer for dead.
        retries = self.service_client._config.retry_policy
        retries.initial_backoff, retries.increment_base, retries.random_jitter_range = 0, 2, 1
        retries.total_retries = retries.connect_retries = retries.read_retries = retries.status_retries = 4

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        """adlfs parses a path as a URL, and so cuts a name off at '#'."""
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        return path.removeprefix("az://").lstrip("/")

    def _open(self, path: str, mode: str = "rb", block_size: int | None = None, **options: Any) -> Any:
        file = _File(self, path, mode, block_size or self.blocksize, **{"cache_type": "readahead"} | options)
        if mode == "rb":
            refuse_encoded(f"az://{path}", file.details.get("content_settings", {}).get("content_encoding"))
        return file

    @_translated
    async def _list_page(
        self, container: str, prefix: str, nested: bool, size: int | None, token: str | None
    ) -> tuple[list[tuple[str, int | None]], str | None]:
        """adlfs's listings take a missing container for an empty one, and walk the folders of similar names too."""
        client = self.service_client.get_container_client(container)
        listing = client.list_blobs if nested else client.walk_blobs
        pages = listing(name_starts_with=prefix or None, include=["metadata"], results_per_page=size).by_page(token)
        entries = [(blob.name, None if _is_folder(blob) else blob.size) async for blob in await anext(pages)]
        return entries, pages.continuation_token

    @_translated
    async def _cp_file(self, path1: str, path2: str) -> None:
        """In blocks that are committed at once. adlfs only starts a copy, which empties the target until it ends."""
        source, target = (self.service_client.get_blob_client(*self.split_path(path)[:2]) for path in (path1, path2))
        found, turns = await source.get_blob_properties(), asyncio.Semaphore(_AT_ONCE)
        url, authorization = await self._as_source(source, path1)

        async def stage(start: int) -> BlobBlock:
            block, length = uuid.uuid4().hex, min(_BLOCK_BYTES, found.size - start)
            async with turns:
                try:
                    await target.stage_block_from_url(block, url, start, length, source_authorization=authorization)
                except HttpResponseError as error:
                    if error.error_code != "CannotVerifyCopySource":  # an account's firewall may keep Azure itself out
                        raise
                    await target.stage_block(block, await self._cat_file(path1, start, start + length))
            return BlobBlock(block)

        blocks = await asyncio.gather(*map(stage, range(0, found.size, _BLOCK_BYTES)))
        await target.commit_block_list(blocks, found.content_settings, found.metadata)

    async def _as_source(self, blob: Any, path: str) -> tuple[str, str | None]:
        """The URL and header with which the service may read it. A SAS token is in the URL already."""
        if hasattr(blob.credential, "get_token"):
            token = await blob.credential.get_token("https://storage.azure.com/.default")
            return blob.url, f"Bearer {token.token}"
        return await self._url(path) if blob.credential else blob.url, None

    _info = _translated(AzureBlobFileSystem._info)
    _exists = _translated(AzureBlobFileSystem._exists)
    _cat_file = _translated(AzureBlobFileSystem._cat_file)
    _rm_file = _translated(AzureBlobFileSystem._rm_file)
    _rm = AsyncFileSystem._rm
    rm = sync_wrapper(_rm)
    list_page = sync_wrapper(_list_page)
    cp_file = sync_wrapper(_cp_file)
    pipe_file = sync_wrapper(_translated(AzureBlobFileSystem._pipe_file))
    put_file = sync_wrapper(_translated(AzureBlobFileSystem._put_file))
    get_file = sync_wrapper(_translated(AzureBlobFileSystem._get_file))


fsspec.register_implementation("az", AzureStore, clobber=True)
