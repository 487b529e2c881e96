"""Makes one call of the storage fail, in a rank. A call is known by the line of the product that makes it."""

import errno
import functools
import inspect
import os
import sys
from pathlib import Path

ERRORS = {
    "EIO": "StorageUnreachable",
    "ESTALE": "StorageUnreachable",
    "503": "StorageUnreachable",
    "ENOSPC": "StorageFull",
}
_WITHOUT_IO = {"before_wildcards"}


def _error(name):
    if name != "503":
        return OSError(getattr(errno, name), os.strerror(getattr(errno, name)))
    from botocore.exceptions import ClientError
    from s3fs.errors import translate_boto_error

    answer = {"Error": {"Code": "SlowDown", "Message": "Slow down"}, "ResponseMetadata": {"HTTPStatusCode": 503}}
    return translate_boto_error(ClientError(answer, "PutObject"))


def _on_each_call(action):
    from fsspec.implementations.local import LocalFileOpener
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from torch.distributed.checkpoint import FileSystemReader

    from trainmaster_trainer.models import weights
    from trainmaster_trainer.storage import paths as storage

    def wrap(owner, name, site=None):
        original = getattr(owner, name)

        @functools.wraps(original)
        def call(*arguments, **options):
            caller = sys._getframe(1)
            file = Path(caller.f_code.co_filename)
            if site or (file.name != Path(storage.__file__).name and "trainmaster_trainer" in file.parts):
                action(site or f"{file.name}:{caller.f_lineno}:{name}")
            return original(*arguments, **options)

        setattr(owner, name, call)

    for name, value in list(vars(storage.StoragePath).items()):
        if inspect.isfunction(value) and not name.startswith("_") and name not in _WITHOUT_IO:
            wrap(storage.StoragePath, name)
    # What libraries read and write by themselves.
    wrap(LocalFileOpener, "write")
    wrap(filesystem_async, "_write_item", "engine: write")
    wrap(FileSystemReader, "read_data", "engine: read")
    wrap(weights, "save_file")
    wrap(os, "fsync")


def list_calls(file):
    def note(site):
        with open(file, "a") as sites:
            print(site, file=sites)

    _on_each_call(note)


def fail_call(site, error):
    """Once, since these are faults that pass."""
    left = [site]

    def fail(reached):
        if reached in left:
            left.clear()
            raise _error(error)

    _on_each_call(fail)
