"""metrics.jsonl, TensorBoard and the tracker."""

import json
import os
import re
import time
from collections.abc import Callable

from torch.utils.tensorboard import SummaryWriter

from trainmaster.api.base import Json
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.output.metric_lines import NAME, read_lines
from trainmaster_trainer.output.tracking import Trackers

_SYNC_SECONDS = 300


def _tag(key: str) -> str:
    """`validationMacroF1` is charted as validation/macro_f1, and `gradNorm` as train/grad_norm."""
    name = re.sub(r"[A-Z]", lambda capital: f"_{capital[0].lower()}", "stepSeconds" if key == "seconds" else key)
    return name.replace("_", "/", 1) if name.startswith("validation_") else f"train/{name}"


def rewind_log(output: OutputFolder, step: int, exported_step: int, warn: Callable[[str], None]) -> list[bytes]:
    """Drops what was logged past `step`, since that is done again. Returns the lines that are left."""
    file, lines = output.root / NAME, read_lines(output.root)
    kept = {entry["step"]: line for line, entry in lines if entry and entry["step"] <= step}
    # A kill leaves the last line unfinished, which is no damage.
    damaged = any(
        entry is None and (line.endswith(b"\n") or not line.startswith(b'{"step"'[: len(line)]))
        for line, entry in lines
    )
    output.check_lock()
    if damaged or any(entry and step < entry["step"] <= exported_step for _, entry in lines):
        (copy := output.name_beside(file, "damaged" if damaged else "before")).write(
            b"".join(line for line, _ in lines)
        )
        if damaged:
            warn(f"{file.location} had lines that are no step's. They are left out, and kept in {copy.name}.")
    if len(kept) < step:
        warn(f"{file.location} lacks {step - len(kept)} of the first {step} steps. Training is not affected.")
    # Replacing the file also cuts off a stale pod, which holds the old one open.
    file.write(b"".join(kept.values()))
    return list(kept.values())


class MetricsLog:
    """Holds each step once. It changes nothing on disk before `open`, so a launch that trains nothing loses nothing."""

    def __init__(self, output: OutputFolder, tracker: Trackers, rewind: Callable[[], list[bytes]]) -> None:
        self._output, self._tracker, self._rewind = output, tracker, rewind
        self._stored, self._boards = output.root / NAME, output.root / "tensorboard"
        self._is_open = False

    def open(self) -> None:
        if self._is_open:
            return
        kept, self._is_open = self._rewind(), True
        self._last_line = kept[-1] if kept else b""
        self._local = self._stored.fetch()
        if not self._stored.is_local:  # it may be the copy that these pods made before a restart
            self._local.write_bytes(b"".join(kept))
        self._file = self._local.open("ab", buffering=0)
        first_step = json.loads(self._last_line)["step"] + 1 if kept else 1
        self._board = SummaryWriter(self._boards.staging(), purge_step=first_step, flush_secs=10)
        self._synced_at = time.monotonic()

    def write(self, line: Json) -> None:
        self._append(line)
        self._track(line | {"tokensPerSecond": line["tokens"] / line["seconds"]}, line["step"])
        if time.monotonic() - self._synced_at > _SYNC_SECONDS:
            self.sync()

    def add_to_step(self, step: int, metrics: Json) -> None:
        """To the last line, which an earlier attempt may have written."""
        self.open()
        if self._last_line and json.loads(self._last_line)["step"] == step:
            self._file.truncate(self._file.seek(0, os.SEEK_END) - len(self._last_line))
            self._append(json.loads(self._last_line) | metrics)
        self._track(metrics, step)

    def _append(self, line: Json) -> None:
        self._last_line = json.dumps(line).encode() + b"\n"
        self._file.write(self._last_line)

    def _track(self, metrics: Json, step: int) -> None:
        scalars = {_tag(key): value for key, value in metrics.items() if key != "step" and not isinstance(value, list)}
        for tag, value in scalars.items():
            self._board.add_scalar(tag, value, step)
        self._tracker.log(scalars, step)

    def sync(self) -> None:
        """Comes before each commit, so that no checkpoint is ahead of the log."""
        self.open()
        self._output.check_lock()
        os.fsync(self._file.fileno())
        if not self._stored.is_local:  # nothing can be appended to a file in a bucket
            self._stored.write(self._local.read_bytes())
        self._board.flush()
        self._boards.publish(still_open=True)
        self._synced_at = time.monotonic()
