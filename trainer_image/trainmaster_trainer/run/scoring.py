"""task: evaluate. It is a run that takes no step, so its scores are made as a trained model's are."""

from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.report import Outcome
from trainmaster_trainer.evaluation.intervals import Measurement
from trainmaster_trainer.run.finalize import announce_scores, hand_over
from trainmaster_trainer.run.models import build_engine
from trainmaster_trainer.run.parts import batches_and_validation
from trainmaster_trainer.run.planning import require_variables
from trainmaster_trainer.run.state import Run
from trainmaster_trainer.run.telling import scored_folder
from trainmaster_trainer.runtime import liveness
from trainmaster_trainer.runtime.stopping import Stopped


def _validate(run: Run) -> Measurement | None:
    if run.job.spec.scored_task == "grpo" and not run.job.spec.grpo:  # bare prompts have no loss
        return None
    batches, validation = batches_and_validation(run, run.corpus, engine := build_engine(run, run.corpus, None))
    run.reporter.enter("Evaluating")
    try:
        with liveness.doing("slow"), run.reporter.timing("Validating"):
            found = validation.in_parts(engine, lambda: False)
    finally:
        batches.close()
    if found is None:
        raise Stopped
    if "loss" not in found[1].scores and not run.job.spec.grpo:
        raise Failure(Reason.NON_FINITE_LOSS, "The model's loss is not finite. In fp16, try bf16-mixed or fp32.")
    return found[1]


def score_model(run: Run) -> Outcome:
    spec, record, report = run.job.spec, run.recorder.record, run.reporter.report
    require_variables(run.results.plan, run.options, run.world)
    record.published = run.earlier.published if run.earlier else None
    run.world.on_leader(run.recorder.write)
    run.start_trackers()
    run.evaluation.without_training(lambda: _validate(run))
    run.check_sources()
    announce_scores(run, 0)
    record.result, record.warnings = {"step": 0}, report.warnings
    run.world.on_leader(run.recorder.write)
    export = scored_folder(spec, run.assignment.volumes) if spec.output.publish else None
    summary = report.evaluation.summary if report.evaluation else "none could be measured"
    return hand_over(run.results, run.launch_log, Outcome.of(Reason.COMPLETED, f"Scores: {summary}."), export)
