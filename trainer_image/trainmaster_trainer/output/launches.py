"""launches/: for each launch that did work, where it began and what its time went into."""

import contextlib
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

    def write(self, **more: object) -> None:
        """On rank 0. It serves only the report, so a failure is left for the next real write to meet."""
        self.facts |= more
        with contextlib.suppress(OSError):
            (folder := self.output.root / "launches").make_folder()
            (folder / f"{self.output.writer}.json").write_json(self.facts | {"seconds": self.reporter.seconds()})


def read_launches(root: StoragePath) -> list[Json]:
    files = [file for file in (root / "launches").children() if file.name.removesuffix(".json").isdecimal()]
    found = (file.read_json() or {} for file in sorted(files, key=lambda file: (len(file.name), file.name)))
    return [each for each in found if isinstance(each.get("seconds"), dict)]
