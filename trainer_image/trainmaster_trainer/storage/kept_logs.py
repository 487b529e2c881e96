"""The output's logs/."""

import contextlib
import itertools

from trainmaster.api.kept_logs import KeptLog, LogOrigin
from trainmaster_trainer.storage.paths import StoragePath

_MOST_BYTES = 8 << 20  # well above what a pod writes


def create_log(root: StoragePath, origin: LogOrigin) -> StoragePath:
    """Under a name of its own: a queue starts an attempt again, and each job in a folder counts from 1."""
    (folder := root / "logs").make_folder()
    taken = {file.name for file in folder.children()}
    names = (f"{origin.stem}{f'-{number}' * (number > 1)}.log" for number in itertools.count(1))
    while True:
        file = folder / next(name for name in names if name not in taken)
        with contextlib.suppress(FileExistsError):
            file.create_exclusively(origin.header())
            return file


def read_logs(root: StoragePath, node: int) -> list[KeptLog]:
    """Oldest first."""
    logs = []
    for file in (root / "logs").children():
        if (named := LogOrigin.of_name(file.name)) and named.node == node and not file.is_link():
            with file.open() as content:
                logs.append(KeptLog.parse(named, content.read(_MOST_BYTES).decode(errors="replace")))
    return sorted(logs, key=lambda log: (at.timestamp() if (at := log.origin.started_at) else 0, log.origin.attempt))
