"""Measures the model before and after training, once each, and tells status, run.json and evaluation.json."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure
from trainmaster_trainer.adapters.choice import adapter_for
from trainmaster_trainer.models.description import Origin
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.output.metric_lines import read_lines
from trainmaster_trainer.output.pages.facts import validation_metrics
from trainmaster_trainer.output.results import Results
from trainmaster_trainer.output.scores import WHEN, ScoreFile, as_status, digest
from trainmaster_trainer.startup.answering import Answering, Stopped, Weights
from trainmaster_trainer.training.answer_scores import score_answers

_TRIES = 2  # that end with the process, after the one before training


@dataclass
class Assessment:
    results: Results
    answering: Answering | None
    source: ModelFiles | None
    volumes: dict[str, str]
    _file: ScoreFile = field(init=False)

    def __post_init__(self) -> None:
        results, spec = self.results, self.results.spec
        self._file = results.world.on_leader(lambda: ScoreFile.read(results.output.root))
        self._run = results.record.launch["fingerprint"]
        objective = [each.to_json() for each in (spec.preference, spec.distillation) if each]
        self._baseline_key = digest(self._run, spec.evaluation.max_examples, objective)
        self._file.get("before.validation", self._baseline_key)
        self._file.get("before.answers", self._answers_key(None))
        results.reporter.report.evaluation = as_status(self._file.scores("before"), {})

    def _answers_key(self, weights: object) -> str:
        answering = self.answering
        return digest(self._run, answering and (answering.settings.max_examples, answering.most_tokens), weights)

    @property
    def lacks_baseline(self) -> bool:
        return "before.validation" not in self._file.measured

    def note_baseline(self, metrics: Json) -> None:
        scores = {name: value for name, value in metrics.items() if isinstance(value, float) and math.isfinite(value)}
        self._file.measured["before.validation"] = {"key": self._baseline_key, "scores": scores}
        self._tell(is_done=False)

    def before_training(self) -> None:
        """Tried once. If that does not end well, training comes first, and it is tried again afterwards."""
        if "before.answers" not in self._file.measured:
            self._answer("before", self._first_weights(), self._answers_key(None), 1)

    def after_training(self, marker: Json) -> Json:
        """`marker`: the export's. Returns the scores."""
        results, step = self.results, marker["weightsStep"]
        lines = results.world.on_leader(
            lambda: [each for _, each in read_lines(results.output.root) if each and each["step"] == step]
        )
        self._file.measured.pop("after.validation", None)
        if lines and (scores := validation_metrics(lines[0])):
            self._file.measured["after.validation"] = {"key": step, "scores": scores}
        self._file.get("after.answers", key := self._answers_key(marker.get("digests", step)))
        self._answer("after", self._exported_weights(), key, _TRIES)
        self._answer("before", self._first_weights(), self._answers_key(None), 1 + _TRIES)
        self._tell(is_done=True)
        return {when: self._file.scores(when) for when in WHEN}

    def _first_weights(self) -> Weights:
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
        answering, reporter, name = self.answering, self.results.reporter, f"{when}.answers"
        if answering is None:
            return None
        if not answering.questions:
            return reporter.warn("spec.evaluation.generate has no effect: no held-out row has a prompt.")
        known, decode = self._file.get(name, key), answering.model.tokenizer.decode
        if "scores" not in known:
            if (tries := known.get("tries", 0)) >= most_tries:
                return reporter.warn(f"There are no answers from {when} training: the ranks ended while writing them.")
            self._file.measured[name] = {"key": key, "tries": tries + 1}
            self._tell(is_done=False)
            reporter.enter("Evaluating")
            reporter.say(f"Answering {len(answering.questions)} held-out rows, as the model was {when} training")
            try:
                written = answering.answers(weights, key)
            except (Stopped, Failure) as error:
                self._file.measured[name]["tries"] = tries
                self._tell(is_done=False)
                if isinstance(error, Stopped):
                    raise
                return reporter.warn(f"There are no answers from {when} training. {error}")
            others = self._file.samples if len(self._file.samples) == len(written) else [{}] * len(written)
            self._file.samples = [
                other | {"prompt": decode(question.prompt), "expected": question.right[0], when: text}
                for other, question, text in zip(others, answering.questions, written, strict=True)
            ]
        metrics, right = answering.settings.metrics, [question.right for question in answering.questions]
        scores = self.results.world.on_leader(
            lambda: score_answers(metrics, [each[when] for each in self._file.samples], right, answering.is_squad)
        )
        if "toolCall" in metrics and "toolCall" not in scores:
            reporter.warn("evaluation.generate: toolCall is not scored, because no held-out row ends in a call.")
        self._file.measured[name] = {"key": key, "scores": scores}
        return self._tell(is_done=False)

    def _tell(self, is_done: bool) -> None:
        results, (before, after) = self.results, map(self._file.scores, WHEN)
        after = after if is_done else {}
        results.reporter.report.evaluation = as_status(before, after)
        results.reporter.send()
        recorded = (
            {"evaluation": {"before": before, "after": after}}
            if before or "after.answers" in self._file.measured
            else {}
        )
        results.record.launch |= recorded

        def write() -> None:
            results.output.check_lock()
            self._file.write(results.output.root)
            if recorded and (is_done or not results.record.content["history"]):
                results.record.write(**recorded)

        results.world.on_leader(write)
