"""launches/: for each launch that did work, where it began and what its time went into."""

import contextlib
from collections import Counter
from dataclasses import dataclass

from trainmaster.api.base import Json
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.runtime.channel import Reporter
from trainmaster_trainer.storage.paths import StoragePath


@dataclass
class LaunchLog:
    output: OutputFolder
    reporter: Reporter
    facts: Json

    def __post_init__(self) -> None:
        self._file = self.output.root / "launches" / f"{self.output.writer}.json"
        # A trial has only part of its launch's time, in several turns.
        self._earlier = (self.output.sweep and self._file.read_json()) or {}
        self._others = Counter(self.reporter.seconds() if self.output.sweep else {})
        self._others.subtract(self._earlier.pop("seconds", {}))

    def write(self, **more: object) -> None:
        """On rank 0. It serves only the report, so a failure is left for the next real write to meet."""
        self.facts |= more
        seconds = {name: round(value - self._others[name], 2) for name, value in self.reporter.seconds().items()}
        with contextlib.suppress(OSError):
            self._file.parent.make_folder()
            self._file.write_json(self.facts | self._earlier | {"seconds": seconds})


def read_launches(root: StoragePath) -> list[Json]:
    files = [file for file in (root / "launches").children() if file.name.removesuffix(".json").isdecimal()]
    found = (file.read_json() or {} for file in sorted(files, key=lambda file: (len(file.name), file.name)))
    return [each for each in found if isinstance(each.get("seconds"), dict)]
