"""The OSErrors that stand for an object store's answers. The trainer handles and names storage faults by errno."""

import errno
import functools
from collections.abc import Callable
from typing import Any

from trainmaster.api.reasons import Failure, Reason

_BY_STATUS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 408: errno.EIO, 429: errno.EIO}


def error_of(status: int | None, text: str) -> OSError:
    """`status`: of the HTTP answer, or None if there was none."""
    number = errno.EIO if status is None or status >= 500 else _BY_STATUS.get(status, errno.EINVAL)
    return OSError(number, " ".join(text.split())[:600].rstrip("."))


def replaced_while_read(path: str) -> OSError:
    return OSError(errno.ESTALE, f"{path} was replaced or removed while it was read")


def refuse_encoded(location: str, encoding: str | None) -> None:
    """Such a file is unpacked on the way, but its size and ranges are those of the packed one: rows would be lost."""
    if encoding not in (None, "", "identity"):
        raise Failure(
            Reason.BAD_DATA,
            f"{location} is stored with Content-Encoding: {encoding}, so it cannot be read in parts. "
            "Upload it without that header. A compressed file is told by its ending, such as .jsonl.gz.",
        )


def translating(translate: Callable[[Exception], OSError | None]) -> Callable[[Any], Any]:
    """A decorator for a filesystem's coroutines. An error for which `translate` gives None stays as it is."""

    def decorate(method: Any) -> Any:
        @functools.wraps(method)
        async def call(*arguments: Any, **options: Any) -> Any:
            try:
                return await method(*arguments, **options)
            except Exception as error:
                if translated := translate(error):
                    raise translated from error
                raise

        return call

    return decorate
