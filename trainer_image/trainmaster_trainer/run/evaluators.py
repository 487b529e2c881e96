"""The list of a job's evaluators."""

from trainmaster_trainer.evaluation.answers import AnswerEvaluator
from trainmaster_trainer.evaluation.base import Evaluator
from trainmaster_trainer.evaluation.generation import Generation
from trainmaster_trainer.evaluation.runner import EvaluationRunner
from trainmaster_trainer.evaluation.score_file import ScoreFile
from trainmaster_trainer.evaluation.scorers import Scorers
from trainmaster_trainer.output.results import Results
from trainmaster_trainer.run.data import JobWithData
from trainmaster_trainer.runtime.stopping import StopRequest


def build_evaluation(
    data: JobWithData, results: Results, volumes: dict[str, str], stop: StopRequest
) -> EvaluationRunner:
    job, file = (
        data.job,
        results.world.on_leader(lambda: ScoreFile.read(results.output.root, data.job.spec.kind.trains)),
    )
    evaluators: list[Evaluator] = []
    if data.questions:
        generation = Generation(results, data.questions, job.planner.hardware.memory, stop)
        scorers = Scorers(generation.settings, job.identity.scorers, job.model.tokenizer, results.world.node_cores)
        evaluators.append(AnswerEvaluator(generation, file, data.corpus.is_squad, scorers))
    source = job.identity.model if job.spec.model.pretrained else None
    return EvaluationRunner(evaluators, file, results, source, volumes, stop)
