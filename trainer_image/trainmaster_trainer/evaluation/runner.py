"""Runs the evaluators before and after training, once each. Writes their scores, and validation's, for users."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trainmaster.api.base import Json
from trainmaster.api.identity import starting_identity
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.adapters.choice import adapter_for
from trainmaster_trainer.evaluation.base import Evaluator, Weights
from trainmaster_trainer.evaluation.intervals import Measurement
from trainmaster_trainer.evaluation.score_file import ScoreFile, as_status
from trainmaster_trainer.models.description import Origin
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.output.cache import cached, find_cached
from trainmaster_trainer.output.metric_lines import read_lines
from trainmaster_trainer.output.pages.facts import validation_metrics
from trainmaster_trainer.output.results import Results
from trainmaster_trainer.output.scores import WHEN, digest
from trainmaster_trainer.runtime.stopping import Stopped, StopRequest

_TRIES = 2  # that end with the process, after the one before training


@dataclass
class EvaluationRunner:
    evaluators: Sequence[Evaluator]
    file: ScoreFile
    results: Results
    source: ModelFiles | None
    volumes: dict[str, str]
    stop: StopRequest

    def __post_init__(self) -> None:
        results, spec = self.results, self.results.spec
        self._run = results.recorder.launch.fingerprint | (
            {} if spec.kind.trains else {"precision": results.plan.precision}
        )
        objective = [each.to_json() for each in (spec.preference, spec.distillation) if each]
        self._baseline_key = digest(self._run, spec.evaluation.max_examples, objective)
        # A sweep's trials begin with the same model, so what one has measured of it is in the cache for the others.
        self._start = starting_identity(self._run, results.plan.precision) if results.output.sweep else self._run
        self._shared_baseline = digest(self._start, spec.evaluation.max_examples, objective, "baseline")
        self.file.keep_only("before", {"validation": self._baseline_key} | self._keys(None))
        self.asked = [name for each in self.evaluators for name in each.deciding]
        results.reporter.report.evaluation = as_status(self.file.content(self.asked, with_after=False), self.asked)

    def _keys(self, weights: object, run: Json | None = None) -> dict[str, str]:
        return {each.name: digest(run or self._run, *each.key_parts(weights)) for each in self.evaluators}

    def lacks_baseline(self) -> bool:
        output, is_missing = self.results.output, "before.validation" not in self.file.measured
        if (
            is_missing
            and output.sweep
            and (found := self.results.world.on_leader(lambda: find_cached(output, self._shared_baseline)))
        ):
            self.note_baseline(Measurement.model_validate(found[1]))
        return "before.validation" not in self.file.measured

    def note_baseline(self, measured: Measurement) -> None:
        if (output := self.results.output).sweep:
            self.results.world.on_leader(lambda: cached(output, self._shared_baseline, lambda _: measured.to_json()))
        self.file.measured["before.validation"] = {"key": self._baseline_key} | measured.to_json()
        self._write(is_done=False)

    def note_result(self, measured: Measurement, step: int) -> None:
        """Of the weights that are about to be exported. It counts once they are."""
        self.file.measured["next.validation"] = {"key": self._result_key(step)} | measured.to_json()
        self._write(is_done=False)

    def _result_key(self, step: int) -> str:
        return digest(self._run, step, [each.to_json() for each in self.results.recorder.record.history_up_to(step)])

    def before_training(self) -> None:
        """Tried once. If that does not end well, training comes first, and it is tried again afterwards."""
        for each in self.evaluators:
            if f"before.{each.name}" not in self.file.measured:
                self._evaluate(each, "before", self._initial_weights(), self._keys(None)[each.name], 1)

    def without_training(self, validate: Callable[[], Measurement | None]) -> None:
        """For task: evaluate. It fails, where a job that has trained would only warn."""
        keys = self._keys(None)
        self.file.keep_only("after", {"validation": self._baseline_key} | keys)
        if "after.validation" not in self.file.measured and (measured := validate()):
            self.file.measured["after.validation"] = {"key": self._baseline_key} | measured.to_json()
            self._write(is_done=False)
        for each in self.evaluators:
            self._evaluate(each, "after", self._initial_weights(), keys[each.name], math.inf)
        self._write(is_done=True)

    def after_training(self, marker: Json, only_validation: bool = False) -> None:
        """`marker`: the export's."""
        results, step = self.results, marker["weightsStep"]
        measured, result_key = self.file.measured, self._result_key(step)
        if self.file.get("next.validation", result_key):
            measured["after.validation"] = measured.pop("next.validation")
        if not self.file.get("after.validation", result_key):  # the log has the scores too, though not row by row
            lines = results.world.on_leader(
                lambda: [each for _, each in read_lines(results.output.root) if each and each["step"] == step]
            )
            if lines and (scores := validation_metrics(lines[0])):
                measured["after.validation"] = {"key": result_key, "scores": scores}
        keys = self._keys(marker.get("digests", step))
        self.file.keep_only("after", {"validation": result_key} | keys)
        for each in () if only_validation else self.evaluators:
            self._evaluate(each, "after", self._exported_weights(), keys[each.name], _TRIES)
            self._evaluate(each, "before", self._initial_weights(), self._keys(None)[each.name], 1 + _TRIES)
        self._write(is_done=True)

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

    def _evaluate(self, evaluator: Evaluator, when: str, weights: Weights, key: str, most_tries: float) -> None:
        name, measured, reporter = f"{when}.{evaluator.name}", self.file.measured, self.results.reporter
        if "scores" in (known := self.file.get(name, key)):
            measured[name] = {"key": key} | evaluator.reuse(when, known)
            return self._write(is_done=False)
        job, missing = self.results.recorder.launch.job, f"There are no {evaluator.name} from {when} training"
        if (tries := known.get("tries", 0) if known.get("job") == job else 0) >= most_tries:
            return reporter.warn(f"{missing}: the ranks ended while writing them.")
        with self.stop.caught():  # or being told to stop would count as a try
            measured[name] = {"key": key, "job": job, "tries": tries + 1}
            self._write(is_done=False)
            reporter.enter("Evaluating")
            try:
                cache_key = self._keys(None, self._start)[evaluator.name] if when == "before" else key
                measured[name] = {"key": key} | evaluator.measure(when, weights, cache_key)
            except (Stopped, Failure) as error:
                measured[name]["tries"] = tries
                self._write(is_done=False)
                if isinstance(error, Stopped) or error.reason is Reason.FUNCTION_FAILED or not self.file.compares:
                    raise
                return reporter.warn(f"{missing}. {error}")
            return self._write(is_done=False)

    def _write(self, is_done: bool) -> None:
        results, content = self.results, self.file.content(self.asked, with_after=is_done)
        results.reporter.report.evaluation = as_status(content, self.asked)
        results.reporter.send()
        is_begun = any(f"after.{each.name}" in self.file.measured for each in self.evaluators)
        recorder, has_news = results.recorder, content["before"] or is_begun or not self.file.compares
        if has_news:
            recorder.launch.evaluation = {when: content[when] for when in WHEN}
        if is_recorded := has_news and (is_done or not recorder.record.history):
            recorder.record.evaluation = recorder.launch.evaluation

        def write() -> None:
            results.output.check_lock()
            self.file.write(results.output.root, self.asked)
            if is_recorded:
                recorder.write()

        results.world.on_leader(write)
