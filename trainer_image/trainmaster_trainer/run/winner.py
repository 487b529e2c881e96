"""Makes a sweep's best trial the job's result."""

import shutil
from dataclasses import replace

from trainmaster.api.reasons import Reason
from trainmaster.api.report import Outcome
from trainmaster.api.spec import Spec
from trainmaster.api.trials import Trial
from trainmaster_trainer.evaluation.intervals import Measurement, change
from trainmaster_trainer.output import metric_lines
from trainmaster_trainer.output.launches import LaunchLog
from trainmaster_trainer.output.record import stored_run
from trainmaster_trainer.output.replacing import missing_from, read_export, recover_renames, replacing
from trainmaster_trainer.output.results import Results
from trainmaster_trainer.output.sweep_record import SweepRecord
from trainmaster_trainer.run.finalize import hand_over
from trainmaster_trainer.run.state import Run
from trainmaster_trainer.run.sweep_folder import SweepFolder
from trainmaster_trainer.storage.paths import StoragePath


def _compare_with(record: SweepRecord, best: int) -> None:
    record.best = best
    for number, trial in enumerate(record.trials):
        trial.less_the_best = trial.within_noise = None
        if number != best and trial.rungs and not trial.problem:
            pair = (record.trials[best].rungs[len(trial.rungs) - 1], trial.rungs[-1])
            if gap := change(record.metric, *(Measurement.model_validate(each.measured) for each in pair)):
                trial.less_the_best, trial.within_noise = gap, (gap.low or 0) <= 0 <= (gap.high or 0)


def _copy_export(source: StoragePath, results: Results) -> None:
    target, world = results.output.root / source.name, results.world
    marker, present = world.on_leader(lambda: (read_export(source) or {}, read_export(target)))
    if present and present.get("digests") == marker["digests"] and not world.on_leader(lambda: missing_from(target)):
        return

    def copy() -> None:
        for name in marker["files"]:
            (file := staged.staging() / name).parent.mkdir(exist_ok=True)
            with (source / name).open() as content, file.open("wb") as written:
                shutil.copyfileobj(content, written, 8 << 20)
            staged.publish()

    with replacing(results.output, source.name, marker, world, results.reporter.warn) as staged:
        world.on_leader(copy)


def crown(spec: Spec, folder: SweepFolder, log: LaunchLog, trial: Trial, run: Run) -> Outcome:
    output, record, world, report = folder.output, folder.record, run.world, run.reporter.report
    own, earlier = run.results.output.root, world.on_leader(lambda: stored_run(output.root))
    kept = run.recorder.record.model_copy(update={"published": earlier.published if earlier else None})
    results = replace(
        run.results,
        spec=trial.spec.model_copy(update={"output": spec.output, "evaluation": spec.evaluation}),
        output=output,
        recorder=replace(run.recorder, output=output, record=kept),
    )

    def copy_records() -> None:
        recover_renames(output, run.reporter.warn)
        results.recorder.write()
        (output.root / metric_lines.NAME).write(b"".join(line for line, _ in metric_lines.read_lines(own)))
        run.evaluation.file.write(output.root, run.evaluation.asked)

    run.reporter.enter("Exporting")
    world.on_leader(copy_records)
    for name in results.folders:
        _copy_export(own / name, results)
    _compare_with(record, trial.number)
    folder.write()
    found = results.find()
    assert report.sweep and found
    report.sweep.best, report.sweep.running, report.sweep.left = trial.number, None, 1
    report.lost_steps = sum(each.lost_steps for each in record.trials)
    near = [str(number) for number, each in enumerate(record.trials) if each.within_noise]
    words = f"Of {len(record.trials)} trials, the best by {record.metric} is {trial}."
    words += f" Within noise of it: {', '.join(near)}." * bool(near)
    outcome = Outcome.of(Reason.COMPLETED, f"{words} {results.completed(*found).message}")
    return hand_over(results, log, outcome, output.root / results.folders[-1])
