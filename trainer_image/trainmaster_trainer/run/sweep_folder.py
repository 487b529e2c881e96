"""Opens a sweep's folder for its trials. Preparation and training make the same checks here."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from trainmaster.api.identity import differences, run_settings
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.report import Assignment
from trainmaster.api.scores import sweep_metric
from trainmaster.api.spec import Spec
from trainmaster.api.trials import trials_of
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.output.publishing import check_access
from trainmaster_trainer.output.record import different_run, find_run, has_results, not_provably_ours
from trainmaster_trainer.output.sweep_record import SweepRecord, TrialRecord
from trainmaster_trainer.run.data import JobWithData, load_data
from trainmaster_trainer.run.opening import locked_output
from trainmaster_trainer.run.resolve import resolve
from trainmaster_trainer.runtime.channel import Reporter
from trainmaster_trainer.runtime.stopping import StopRequest
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.storage.paths import StoragePath

_PLANNED = ("parallelism.engine", "training.sequenceLength")  # each trial's own fingerprint has them


@dataclass(frozen=True)
class SweepFolder:
    output: OutputFolder
    record: SweepRecord  # alike on all ranks
    stop: StopRequest
    volumes: dict[str, str]
    world: World
    reporter: Reporter

    def write(self) -> None:
        self.world.on_leader(lambda: self.record.write(self.output))

    def open_trial(self, spec: Spec) -> tuple[JobWithData, OutputFolder]:
        home = self.output.root
        output = replace(self.output, root=_folder_of(spec, home), sweep=home)
        job = resolve(spec, self.volumes, output.root, self.world, self.reporter, (home, self.record.pins))
        self.world.on_leader(output.root.make_folder)
        return load_data(job, output, self.world, self.reporter), output


def _folder_of(trial: Spec, root: StoragePath) -> StoragePath:
    return root / "trials" / trial.output.location.rpartition("/")[2]


def _stored(root: StoragePath, new: SweepRecord) -> SweepRecord:
    """The folder's own record, if it is this sweep's. One that has no results can be taken over."""
    has_begun = any(map(has_results, (root / "trials").children()))
    if stored := SweepRecord.read(root):
        if (changed := differences(stored.fingerprint, new.fingerprint)) and has_begun:
            raise different_run(root, changed)
        return new if changed else stored
    if has_results(root) and not has_begun:
        raise different_run(root, "it is no sweep")
    others = [] if has_begun or find_run(root) else [*not_provably_ours(root), root / "sweep.json"]
    for taken in (each for each in others if each.exists()):
        raise Failure(
            Reason.OUTPUT_CONFLICT,
            f"{taken.location} exists, and is not this sweep's. Move it, or give output.location a new folder.",
        )
    return new


@contextlib.contextmanager
def open_sweep(
    spec: Spec, root: StoragePath, assignment: Assignment, world: World, reporter: Reporter
) -> Iterator[SweepFolder]:
    trials, earlier = trials_of(spec), world.on_leader(lambda: SweepRecord.read(root))
    home = root, earlier.pins if earlier else {}
    first = resolve(trials[0].spec, assignment.volumes, _folder_of(trials[0].spec, root), world, reporter, home)
    new = SweepRecord(
        metric=sweep_metric(spec),
        trials=[TrialRecord(settings=each.settings) for each in trials],
        fingerprint=run_settings(spec)
        | {key: value for key, value in first.fingerprint.items() if key not in _PLANNED},
        pins=first.identity.pins,
    )
    world.on_leader(lambda: _stored(root, new))
    world.on_leader(lambda: check_access(spec.output))
    with locked_output(lambda _: None, root, assignment, world) as (output, stop):
        record = world.on_leader(lambda: _stored(root, new))
        (folder := SweepFolder(output, record, stop, assignment.volumes, world, reporter)).write()
        yield folder
