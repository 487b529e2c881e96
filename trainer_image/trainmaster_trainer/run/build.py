"""Builds the trainer, from where the run starts."""

from dataclasses import replace
from functools import partial

from trainmaster_trainer.output.checkpoints import TrainerState
from trainmaster_trainer.output.metrics import MetricsLog, rewind_log
from trainmaster_trainer.output.profiles import Profiler
from trainmaster_trainer.output.saving import Saver
from trainmaster_trainer.run.models import build_engine
from trainmaster_trainer.run.parts import batches_and_validation, callbacks_of
from trainmaster_trainer.run.planning import require_variables
from trainmaster_trainer.run.resume import Fresh, Resume
from trainmaster_trainer.run.starting import rewind_to
from trainmaster_trainer.run.state import Run
from trainmaster_trainer.training.progress import ProgressLog
from trainmaster_trainer.training.save_policy import SavePolicy
from trainmaster_trainer.training.trainer import Trainer
from trainmaster_trainer.training.validating import Validator


def build_trainer(run: Run, start: Fresh | Resume, profiler: Profiler, pause_at: float) -> Trainer:
    job, world, reporter, results, recorder = run.job, run.world, run.reporter, run.results, run.recorder
    spec, plan, output, corpus = job.spec, results.plan, results.output, run.corpus
    require_variables(plan, run.options, world)
    saved, exported = start.checkpoint if isinstance(start, Resume) else None, results.exported_step()
    state, lost = run.as_own(saved.state if saved else TrainerState()), rewind_to(run, saved, exported)
    if isinstance(start, Resume) and start.left_over:
        corpus = replace(corpus, left_over=(state.step + 1, start.left_over))
    run.start_trackers()
    if not saved:
        run.evaluation.before_training()

    callbacks = callbacks_of(run, profiler)
    engine = build_engine(run, corpus, saved.folder if saved else None)
    if saved:
        reporter.say(f"Resuming after step {state.step}, from {saved.folder.location}")
    rewind = partial(rewind_log, output, state.step, exported, reporter.warn)
    log = MetricsLog(output, run.trackers, rewind) if world.is_leader else None
    saver = Saver(results.checkpoints, recorder, engine, spec.checkpoints.background, world, reporter)
    batches, validation = batches_and_validation(run, corpus, engine)
    return Trainer(
        engine=engine,
        corpus=corpus,
        batches=batches,
        checkpointer=SavePolicy(spec, plan, corpus, results.checkpoints, saver),
        validator=Validator(validation, run.evaluation, engine, reporter),
        results=results,
        progress=ProgressLog.of(log, spec, job.model.shape, corpus.max_steps, world, reporter),
        stop=run.stop,
        state=state,
        callbacks=callbacks,
        reached_before=state.step + lost,
        pause_at=pause_at,
    )
