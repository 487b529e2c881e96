"""Calls the functions of evaluation.generate, as reward functions are called."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trainmaster.api.evaluation import Generate
from trainmaster.api.units import seconds
from trainmaster_trainer.data.tokenizing import encode
from trainmaster_trainer.evaluation.questions import Question
from trainmaster_trainer.functions.pool import FunctionPool, call_for
from trainmaster_trainer.functions.source import FunctionSource

_MOST_WORKERS = 8
_STATE = {"global_step": 1, "max_steps": 1, "epoch": 0.0}  # as at a last step, so that all models are measured alike


@dataclass(frozen=True)
class Scorers:
    settings: Generate
    sources: Sequence[FunctionSource]
    tokenizer: Any
    cores: int = 1

    def scores(self, questions: Sequence[Question], answers: Sequence[str]) -> dict[str, list[float | None]]:
        """For each function, of each answer. Raises a Failure."""
        if not self.sources:
            return {}
        records = [(each.record or {}) | {"right": each.right} for each in questions]
        columns = list(dict.fromkeys(name for each in records for name in each.get("columns", ())))
        calls = [
            call_for(record, [text], [tokens], columns, state=_STATE, seed=number)
            for number, (record, text, tokens) in enumerate(
                zip(records, answers, encode(self.tokenizer, list(answers)), strict=True)
            )
        ]
        found, limit = {}, seconds(self.settings.function_timeout)
        for name, source in zip(self.settings.function_names, self.sources, strict=True):
            pool = FunctionPool(
                source, min(_MOST_WORKERS, 2 * self.cores), limit, "evaluation.generate.functionTimeout"
            )
            try:
                found[name] = [each.values[0] for each in pool.map(calls)]
            finally:
                pool.close()
        return found
