"""Which callbacks, batches and validation a job has."""

from trainmaster_trainer.data.corpus import Corpus
from trainmaster_trainer.engines.base import Engine
from trainmaster_trainer.evaluation.classes import ClassifierValidation
from trainmaster_trainer.evaluation.retrieval import RetrievalValidation
from trainmaster_trainer.evaluation.validation import LossValidation, Validation
from trainmaster_trainer.output.compiled import CompileCache
from trainmaster_trainer.output.profiles import Profiler
from trainmaster_trainer.run.reinforcement import build_reinforcement
from trainmaster_trainer.run.state import Run
from trainmaster_trainer.training.batches import BatchSource, CorpusBatches
from trainmaster_trainer.training.callbacks import Callback, CollectGarbage, KeepCompiledCode, LogLaunch, Profiling


def callbacks_of(run: Run, profiler: Profiler) -> list[Callback]:
    callbacks: list[Callback] = [Profiling(profiler), LogLaunch(run.launch_log, run.world), CollectGarbage()]
    if run.results.plan.compiled:
        (cache := CompileCache(run.results.output, run.world)).restore()
        callbacks.append(KeepCompiledCode(cache))
    return callbacks


def batches_and_validation(run: Run, corpus: Corpus, engine: Engine) -> tuple[BatchSource, Validation]:
    job = run.job
    if job.spec.grpo:
        return build_reinforcement(run, corpus, engine)
    return CorpusBatches(corpus, engine.batching, run.world), _validation(run, corpus)


def _validation(run: Run, corpus: Corpus) -> Validation:
    job = run.job
    if job.spec.kind.embeds:
        return RetrievalValidation(corpus, run.world)
    if job.spec.kind.has_classes:
        return ClassifierValidation(job.spec, job.model, corpus, job.identity.contents, run.world)
    return LossValidation(job.spec, job.model, corpus, job.identity.contents)
