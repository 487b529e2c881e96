"""sweep.json: a sweep's trials, and their scores at each comparison."""

import contextlib

from pydantic import ValidationError

from trainmaster.api.base import Json, Record
from trainmaster.api.report import Change
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.storage.markers import read_versioned, write_versioned
from trainmaster_trainer.storage.paths import StoragePath


class Rung(Record):
    step: int
    score: float
    measured: Json  # what an interval needs


class TrialRecord(Record):
    settings: Json
    steps: int = 0
    score: float | None = None  # its last. One that is lost has none
    reason: str | None = None  # why it is lost, in one word
    problem: str | None = None
    less_the_best: Change | None = None  # at the last comparison that it took part in
    within_noise: bool | None = None
    seconds: float = 0.0  # of this job's steps
    lost_steps: int = 0
    spec_digest: str | None = None
    rungs: list[Rung] = []


class SweepRecord(Record):
    best: int | None = None
    metric: str
    trials: list[TrialRecord]
    fingerprint: Json
    pins: dict[str, str] = {}
    job: str = ""  # the UID of the TrainingJob that the trials' seconds belong to

    @classmethod
    def read(cls, root: StoragePath) -> "SweepRecord | None":
        with contextlib.suppress(ValidationError):
            return cls.model_validate(read_versioned(root / "sweep.json"))
        return None

    def write(self, output: OutputFolder) -> None:
        output.check_lock()
        write_versioned(output.root / "sweep.json", self.model_dump(mode="json", by_alias=True))
