"""All that needs the rows and no GPU, which both a preparation and a launch do once they hold the output's lock."""

from dataclasses import dataclass

from trainmaster.api.reasons import Failure
from trainmaster.planning.cost import RowTotals
from trainmaster.planning.plan import Planner
from trainmaster_trainer.adapters.lora.stop_token import check_stop_token
from trainmaster_trainer.data.corpus import Corpus
from trainmaster_trainer.evaluation.questions import Questions, check_questions, questions_of
from trainmaster_trainer.evaluation.scorers import Scorers
from trainmaster_trainer.output.checkpoints import TrainerState
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.output.record import markers_of
from trainmaster_trainer.output.replacing import recover_renames
from trainmaster_trainer.rl.rewards import try_functions
from trainmaster_trainer.run.corpus import load_corpus
from trainmaster_trainer.run.counting import counted_once
from trainmaster_trainer.run.planning import with_rows
from trainmaster_trainer.run.resolve import ResolvedJob
from trainmaster_trainer.run.resume import edit_conflict
from trainmaster_trainer.runtime.channel import Reporter
from trainmaster_trainer.runtime.world import World


@dataclass(frozen=True)
class JobWithData:
    job: ResolvedJob
    corpus: Corpus
    questions: Questions | None
    totals: RowTotals | None  # if it trains

    @property
    def planner(self) -> Planner:
        return with_rows(self.job.planner, self.corpus, self.totals)


def load_data(job: ResolvedJob, output: OutputFolder, world: World, reporter: Reporter) -> JobWithData:
    reporter.enter("PreparingData")
    world.on_leader(lambda: recover_renames(output, reporter.warn))
    world.on_leader(lambda: job.identity.digests.keep_in(output.home))
    corpus, model = load_corpus(job, output, world, reporter.note_rows)
    job = job.with_model(model, world)
    world.on_leader(lambda: _check_results(job, corpus, output))
    has_frozen_head = (
        job.spec.kind.trains
        and job.spec.lora
        and job.spec.model.pretrained
        and not getattr(job.adapter, "trains_head", True)
    )
    if (files := job.identity.model) and has_frozen_head and "chat" in corpus.formats and not job.earlier:
        world.on_leader(lambda: check_stop_token(model, files))
    if (grpo := job.spec.grpo) and not job.earlier:
        world.on_leader(
            lambda: try_functions(grpo, job.identity.functions, corpus.train.draw(0).group()[0], corpus.columns)
        )
    questions, settings = None, job.spec.evaluation.generate
    if settings and corpus.to_answer:
        questions = questions_of(corpus.to_answer, model, settings, job.spec.new_tokens)
        if not job.is_earlier_run:
            check_questions(questions, settings)
        if job.identity.scorers and not job.earlier:  # once each, so that one which cannot work takes no GPU
            first, scorers = (
                questions.asked[questions.last_of_rows[0]],
                Scorers(settings, job.identity.scorers, model.tokenizer),
            )
            world.on_leader(lambda: scorers.scores([first], [first.right[0] or "An answer."]))
    reporter.report.data = corpus.counts
    for warning in corpus.warnings:
        reporter.warn(warning)
    totals = None
    if job.spec.kind.trains:
        totals = world.on_leader(lambda: counted_once(job.spec, model, job.plan, corpus, output, world.on_gpu))
    return JobWithData(job, corpus, questions if questions and questions.asked else None, totals)


def _check_results(job: ResolvedJob, corpus: Corpus, output: OutputFolder) -> None:
    job.check_output(output.root)  # again, since the rows may have given it another length
    record, states = job.record_in(output.root), list(map(TrainerState.model_validate, markers_of(output.root)))
    if record and (conflict := edit_conflict(job.spec, corpus, record, states)):
        raise Failure(conflict.reason, conflict.message)
