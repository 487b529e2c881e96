"""Measures the model before and after training, once each, and tells status, run.json and evaluation.json."""

from dataclasses import dataclass, field, replace
from typing import Any

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure
from trainmaster_trainer.adapters.choice import adapter_for
from trainmaster_trainer.evaluation.answer_scores import measure_answers
from trainmaster_trainer.evaluation.generation import Generation, Weights
from trainmaster_trainer.evaluation.intervals import Measurement
from trainmaster_trainer.evaluation.score_file import ScoreFile, as_status
from trainmaster_trainer.models.description import Origin
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.output.metric_lines import read_lines
from trainmaster_trainer.output.pages.facts import validation_metrics
from trainmaster_trainer.output.results import Results
from trainmaster_trainer.output.scores import WHEN, digest
from trainmaster_trainer.runtime.stopping import Stopped
from trainmaster_trainer.sampling.greedy import greedy_settings

_TRIES = 2  # that end with the process, after the one before training


@dataclass
class Evaluator:
    results: Results
    generation: Generation | None
    source: ModelFiles | None
    volumes: dict[str, str]
    _file: ScoreFile = field(init=False)

    def __post_init__(self) -> None:
        results, spec = self.results, self.results.spec
        self._file = results.world.on_leader(lambda: ScoreFile.read(results.output.root))
        self._run = results.recorder.launch.fingerprint
        objective = [each.to_json() for each in (spec.preference, spec.distillation) if each]
        self._baseline_key = digest(self._run, spec.evaluation.max_examples, objective)
        self._file.get("before.validation", self._baseline_key)
        self._file.get("before.answers", self._answers_key(None))
        self._asked: list[str] = list(self.generation.settings.metrics) if self.generation else []
        results.reporter.report.evaluation = as_status(self._file.content(self._asked, with_after=False))

    def _answers_key(self, weights: object) -> str:
        if not (generation := self.generation):
            return ""
        asked = generation.questions.asked
        # These two are left out where they are as in format version 2, whose answers then still count.
        more = greedy_settings(generation.model.generation), len(asked) if asked[-1].row + 1 < len(asked) else None
        return digest(
            self._run,
            (generation.settings.max_examples, generation.questions.most_tokens),
            weights,
            *filter(None, more),
        )

    @property
    def lacks_baseline(self) -> bool:
        return "before.validation" not in self._file.measured

    def note_baseline(self, measured: Measurement) -> None:
        self._file.measured["before.validation"] = {"key": self._baseline_key} | measured.to_json()
        self._tell(is_done=False)

    def note_result(self, measured: Measurement, step: int) -> None:
        """Of the weights that are about to be exported. It counts once they are."""
        self._file.measured["next.validation"] = {"key": self._result_key(step)} | measured.to_json()
        self._tell(is_done=False)

    def _result_key(self, step: int) -> str:
        return digest(self._run, step, [each.to_json() for each in self.results.recorder.record.history_up_to(step)])

    def before_training(self) -> None:
        """Tried once. If that does not end well, training comes first, and it is tried again afterwards."""
        if "before.answers" not in self._file.measured:
            self._answer("before", self._initial_weights(), self._answers_key(None), 1)

    def after_training(self, marker: Json) -> Json:
        """`marker`: the export's. Returns the scores."""
        results, step = self.results, marker["weightsStep"]
        measured, result_key = self._file.measured, self._result_key(step)
        if self._file.get("next.validation", result_key):
            measured["after.validation"] = measured.pop("next.validation")
        if not self._file.get("after.validation", result_key):  # the log has the scores too, though not row by row
            lines = results.world.on_leader(
                lambda: [each for _, each in read_lines(results.output.root) if each and each["step"] == step]
            )
            if lines and (scores := validation_metrics(lines[0])):
                measured["after.validation"] = {"key": result_key, "scores": scores}
        self._file.get("after.answers", key := self._answers_key(marker.get("digests", step)))
        self._answer("after", self._exported_weights(), key, _TRIES)
        self._answer("before", self._initial_weights(), self._answers_key(None), 1 + _TRIES)
        self._tell(is_done=True)
        content = self._file.content(self._asked)
        return {when: content[when] for when in WHEN}

    def _initial_weights(self) -> Weights:
        return Weights(self.results.model, self.source, lambda: self.results.adapter)

    def _exported_weights(self) -> Weights:
        results, spec = self.results, self.results.spec
        files = ModelFiles(
            "spec.output.location", (results.output.root / ("adapter" if spec.lora else "model")).location, self.volumes
        )
        if not spec.lora:
            return Weights(replace(results.model, origin=Origin(), new_tokens=()), files, lambda: None)

        def adapter() -> Any:
            results.world.on_each_node(lambda: files.fetch_weights("adapter_model.safetensors"))
            return adapter_for(spec, results.model, self.source, None, files)

        return Weights(results.model, self.source, adapter)

    def _answer(self, when: str, weights: Weights, key: str, most_tries: int) -> None:
        generation, reporter, name = self.generation, self.results.reporter, f"{when}.answers"
        if generation is None:
            return None
        known, asked = self._file.get(name, key), generation.questions.asked
        if "scores" not in known:
            job = self.results.recorder.launch.job
            if (tries := known.get("tries", 0) if known.get("job") == job else 0) >= most_tries:
                return reporter.warn(f"There are no answers from {when} training: the ranks ended while writing them.")
            with generation.stop.caught():  # or being told to stop would count as a try
                self._file.measured[name] = {"key": key, "job": job, "tries": tries + 1}
                self._tell(is_done=False)
                try:
                    known = {"cut": self._write_samples(generation, when, weights, key)}
                except (Stopped, Failure) as error:
                    self._file.measured[name]["tries"] = tries
                    self._tell(is_done=False)
                    if isinstance(error, Stopped):
                        raise
                    return reporter.warn(f"There are no answers from {when} training. {error}")
        right, rows = [each.right for each in asked], [each.row for each in asked]
        written, rows_key = [each[when] for each in self._file.samples], digest(right, rows, generation.is_squad)
        measured = self.results.world.on_leader(
            lambda: measure_answers(self._asked, written, right, generation.is_squad, rows, rows_key)
        )
        self._file.measured[name] = {"key": key, "cut": known.get("cut")} | measured.to_json()
        return self._tell(is_done=False)

    def _write_samples(self, generation: Generation, when: str, weights: Weights, key: str) -> int:
        """Returns how many of the answers were cut."""
        reporter, asked, decode = self.results.reporter, generation.questions.asked, generation.model.tokenizer.decode
        reporter.enter("Evaluating")
        reporter.say(f"Writing {len(asked)} answers to held-out rows, as the model was {when} training")
        written = generation.answers(weights, key)
        others = self._file.samples if len(self._file.samples) == len(written) else [{}] * len(written)
        self._file.samples = [
            other | {"prompt": decode(question.prompt), "expected": question.right[0], when: text}
            for other, question, (text, _) in zip(others, asked, written, strict=True)
        ]
        return sum(is_cut for _, is_cut in written)

    def _tell(self, is_done: bool) -> None:
        results, content = self.results, self._file.content(self._asked, with_after=is_done)
        results.reporter.report.evaluation = as_status(content)
        results.reporter.send()
        recorder, has_news = results.recorder, content["before"] or "after.answers" in self._file.measured
        if has_news:
            recorder.launch.evaluation = {when: content[when] for when in WHEN}
        if is_recorded := has_news and (is_done or not recorder.record.history):
            recorder.record.evaluation = recorder.launch.evaluation

        def write() -> None:
            results.output.check_lock()
            self._file.write(results.output.root, self._asked)
            if is_recorded:
                recorder.write()

        results.world.on_leader(write)
