"""Files on S3."""

import contextlib
import errno
import random
import time
import uuid
from collections.abc import Iterator
from typing import Any

from trainmaster_trainer.storage.buckets import BucketPath, Listing

_ABANDONED_SECONDS = 60.0  # a ticket that stays this long is that of a writer that was killed


class S3Path(BucketPath):
    SCHEME, SERVICE, VERSION_KEY = "s3", "S3", "ETag"
    ON_REFUSAL = "Put AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in a Secret, and name it in envFrom."
    ON_NO_ANSWER = "Check AWS_ENDPOINT_URL and the network."

    @classmethod
    def _store(cls) -> Any:
        from trainmaster_trainer.storage.s3_stores import AnyStore

        return AnyStore

    def _list(self, prefix: str, nested: bool, page_size: int | None = None) -> Listing:
        page: dict[str, Any] = {"Prefix": prefix} | ({} if nested else {"Delimiter": "/"})
        page |= {"MaxKeys": page_size} if page_size else {}
        while True:
            answer = self.fs.call_s3("list_objects_v2", Bucket=self.bucket, **page)
            yield from ((each["Key"], each["Size"]) for each in answer.get("Contents", ()))
            yield from ((each["Prefix"], None) for each in answer.get("CommonPrefixes", ()))
            if not answer.get("IsTruncated"):
                return
            page["ContinuationToken"] = answer["NextContinuationToken"]

    def _probe(self, prefix: str) -> None:
        from botocore.exceptions import BotoCoreError, NoCredentialsError, PartialCredentialsError

        try:
            super()._probe(prefix)
        except (NoCredentialsError, PartialCredentialsError) as error:
            raise PermissionError(errno.EACCES, str(error)) from error
        except BotoCoreError as error:
            raise OSError(errno.EIO, str(error)) from error

    def create_exclusively(self, content: bytes) -> None:
        # Google's endpoint ignores the condition on a write, so writers also take turns.
        with self._turn():
            try:
                if not self.exists():
                    self.fs.pipe_file(self.path, content, mode="create")
                    return
            except OSError:  # s3fs knows the refusal only in Amazon's own wording
                if not self.exists():
                    raise
        raise FileExistsError(self.location)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Each writer puts down a ticket, and then looks for others. Of two, at least one sees the other's."""
        prefix, first_seen = f".{self.name}.ticket-", dict[str, float]()
        while True:
            (ticket := self.parent / f"{prefix}{uuid.uuid4().hex}").write(b"")
            try:
                others = {name for name in self.parent.sizes(depth=1) if name.startswith(prefix)} - {ticket.name}
                now = time.monotonic()
                ages = [now - first_seen.setdefault(name, now) for name in others]
                if min(ages, default=_ABANDONED_SECONDS) >= _ABANDONED_SECONDS:
                    yield
                    return
            finally:
                ticket.remove()
            time.sleep(random.SystemRandom().uniform(0.05, 1))
