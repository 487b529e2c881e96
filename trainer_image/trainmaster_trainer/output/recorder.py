"""Keeps run.json true while a launch works."""

from collections.abc import Callable
from dataclasses import dataclass

from trainmaster.api.base import Json
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.output.record import HistoryEntry, RunRecord, run_in, stored_run
from trainmaster_trainer.storage.markers import write_versioned


@dataclass
class Recorder:
    """Alike on all ranks. Only rank 0 calls `write`."""

    output: OutputFolder
    record: RunRecord
    launch: RunRecord  # what this launch would record, once it has trained a step
    warn: Callable[[str], None]

    @classmethod
    def of(
        cls, output: OutputFolder, earlier: RunRecord | None, launch: RunRecord, warn: Callable[[str], None]
    ) -> "Recorder":
        if earlier and earlier.history and earlier.fingerprint == launch.fingerprint:
            return cls(output, earlier.model_copy(update={"digests": launch.digests, "writer": None}), launch, warn)
        return cls(output, launch.model_copy(), launch, warn)

    def vouches_for(self, marker: Json) -> bool:
        """Whether an export's steps are still the run's, and have not been trained again in another way."""
        return (run_in(marker) or self.record).history_up_to(marker["step"]) == self.record.history_up_to(
            marker["step"]
        )

    def rewind(self, step: int, copy: RunRecord | None = None) -> None:
        """Forgets what came after this step. `copy`: the record as that step's checkpoint holds it."""
        history = (copy or self.record).history_up_to(step)
        self.record = self.record.model_copy(update={"history": history} | (history[-1].settings() if history else {}))

    def note_training(self, step: int) -> None:
        history, settings = self.record.history, self.launch.settings()
        if not history or history[-1].settings() != settings:
            history = [*history, HistoryEntry(first_step=step, **settings)]
        self.record = self.launch.model_copy(update={"history": history})

    def for_a_marker(self) -> RunRecord:
        of_a_result = dict.fromkeys(("result", "progress", "warnings"))
        return self.record.model_copy(update=of_a_result | {"writer": self.output.writer})

    def write(self) -> None:
        file, stored = self.output.root / "run.json", stored_run(self.output.root)
        if stored and stored.to_json() == self.record.to_json():
            return
        self.output.check_lock()
        if stored is None and file.exists():
            file.move_to(kept := self.output.name_beside(file, "damaged"))
            self.warn(f"{file.location} was damaged, and has been rebuilt. What it held is in {kept.name}.")
        write_versioned(file, self.record.to_json())
