"""An output folder, as one writer sees it."""

from dataclasses import dataclass

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.storage.paths import StoragePath


@dataclass(frozen=True)
class OutputFolder:
    """`writer` is the number of this launch's lock, which holds until a later launch takes the next."""

    root: StoragePath
    writer: int
    sweep: StoragePath | None = None  # of a trial: the sweep's folder

    @property
    def home(self) -> StoragePath:
        """Where its lock and its cache are. A sweep's trials share them."""
        return self.sweep or self.root

    def check_lock(self) -> None:
        """A pod that was cut off and replaced must not hurt its successor."""
        if (self.home / "writers" / str(self.writer + 1)).exists():
            raise Failure(
                Reason.OUTPUT_CONFLICT,
                f"Another launch has taken over {self.home.location}. Give each job an output.location of its own.",
            )

    def name_beside(self, file: StoragePath, label: str) -> StoragePath:
        """One that is free, for keeping what would otherwise be overwritten."""
        names = (f"{file.name}.{label}-{number}" for number in range(self.writer, self.writer + 1000))
        return next(place for name in names if not (place := file.parent / name).exists())
