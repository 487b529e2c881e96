"""The evaluator for evaluation.generate: it has the model answer held-out rows, and scores the answers."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainmaster.api.base import Json
from trainmaster_trainer.evaluation.answer_scores import measure_answers
from trainmaster_trainer.evaluation.base import Evaluator, Weights
from trainmaster_trainer.evaluation.generation import Generation
from trainmaster_trainer.evaluation.score_file import ScoreFile
from trainmaster_trainer.evaluation.scorers import Scorers
from trainmaster_trainer.output.scores import digest
from trainmaster_trainer.sampling.plain import greedy_settings

_SAMPLES_WITH_PICTURES = 20  # those that the report shows


@dataclass
class AnswerEvaluator(Evaluator):
    generation: Generation
    file: ScoreFile  # which keeps the answers, so that other metrics need no new ones
    is_squad: bool
    scorers: Scorers

    name = "answers"

    def __post_init__(self) -> None:
        settings, self._asked = self.generation.settings, self.generation.questions.asked
        self.deciding = [*settings.metrics, *settings.function_names]

    def key_parts(self, weights: object) -> Sequence[object]:
        generation, asked = self.generation, self._asked
        # These two are left out where they are as in format version 2, whose answers then still count.
        more = greedy_settings(generation.model.generation), len(asked) if asked[-1].row + 1 < len(asked) else None
        return (generation.settings.max_examples, generation.questions.most_tokens), weights, *filter(None, more)

    def measure(self, when: str, weights: Weights, key: str) -> Json:
        generation, model = self.generation, self.generation.model
        whose = f", as the model was {when} training" * generation.results.spec.kind.trains
        generation.results.reporter.say(f"Writing {len(self._asked)} answers to held-out rows{whose}")
        written = generation.answers(weights, key)
        others = self.file.samples if len(self.file.samples) == len(written) else [{}] * len(written)
        self.file.samples = [
            other | {"prompt": model.shown(question.prompt), "expected": question.right[0], when: text}
            for other, question, (text, _) in zip(others, self._asked, written, strict=True)
        ]
        for sample, question in zip(self.file.samples[:_SAMPLES_WITH_PICTURES], self._asked, strict=False):
            sample |= {"images": model.images.thumbnails(question.prompt)[:4]} if model.images else {}
        return self.reuse(when, {"cut": sum(is_cut for _, is_cut in written)})

    def reuse(self, when: str, stored: Json) -> Json:
        right, rows = [each.right for each in self._asked], [each.row for each in self._asked]
        written, rows_key = [each[when] for each in self.file.samples], digest(right, rows, self.is_squad)
        last, metrics = self.generation.questions.last_of_rows, self.generation.settings.metrics
        # A function may be slow, cost money or vary, so it sees each answer once.
        scored_by = digest([each.digest for each in self.scorers.sources])
        own = stored.get("ofFunctions") if stored.get("scoredBy") == scored_by else None

        def measure() -> Json:
            values = own or self.scorers.scores([self._asked[each] for each in last], [written[each] for each in last])
            sets = [self._asked[each].set_name for each in last]
            key = digest(rows_key, scored_by) if values else rows_key
            measured = measure_answers(metrics, written, right, self.is_squad, rows, key, values, sets)
            return measured.to_json() | ({"scoredBy": scored_by, "ofFunctions": values} if values else {})

        return {"cut": stored.get("cut")} | self.generation.world.on_leader(measure)
