"""The evaluator for evaluation.generate: it has the model answer held-out rows, and scores the answers."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainmaster.api.base import Json
from trainmaster_trainer.evaluation.answer_scores import measure_answers
from trainmaster_trainer.evaluation.base import Evaluator, Weights
from trainmaster_trainer.evaluation.generation import Generation
from trainmaster_trainer.evaluation.score_file import ScoreFile
from trainmaster_trainer.output.scores import digest
from trainmaster_trainer.sampling.plain import greedy_settings


@dataclass
class AnswerEvaluator(Evaluator):
    generation: Generation
    file: ScoreFile  # which keeps the answers, so that other metrics need no new ones
    is_squad: bool

    name = "answers"

    def __post_init__(self) -> None:
        self.deciding, self._asked = list(self.generation.settings.metrics), self.generation.questions.asked

    def key_parts(self, weights: object) -> Sequence[object]:
        generation, asked = self.generation, self._asked
        # These two are left out where they are as in format version 2, whose answers then still count.
        more = greedy_settings(generation.model.generation), len(asked) if asked[-1].row + 1 < len(asked) else None
        return (generation.settings.max_examples, generation.questions.most_tokens), weights, *filter(None, more)

    def measure(self, when: str, weights: Weights, key: str) -> Json:
        generation, decode = self.generation, self.generation.model.tokenizer.decode
        generation.results.reporter.say(
            f"Writing {len(self._asked)} answers to held-out rows, as the model was {when} training"
        )
        written = generation.answers(weights, key)
        others = self.file.samples if len(self.file.samples) == len(written) else [{}] * len(written)
        self.file.samples = [
            other | {"prompt": decode(question.prompt), "expected": question.right[0], when: text}
            for other, question, (text, _) in zip(others, self._asked, written, strict=True)
        ]
        return self.reuse(when, {"cut": sum(is_cut for _, is_cut in written)})

    def reuse(self, when: str, stored: Json) -> Json:
        right, rows = [each.right for each in self._asked], [each.row for each in self._asked]
        written, rows_key = [each[when] for each in self.file.samples], digest(right, rows, self.is_squad)
        measured = self.generation.world.on_leader(
            lambda: measure_answers(list(self.deciding), written, right, self.is_squad, rows, rows_key)
        )
        return {"cut": stored.get("cut")} | measured.to_json()
