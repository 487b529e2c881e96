"""Where a classifier goes wrong: each class's precision and recall, the confusion matrix, and the worst rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from trainmaster.api.base import Json
from trainmaster_trainer.data.examples import Dataset, Example, draws_of
from trainmaster_trainer.engines.base import Engine
from trainmaster_trainer.evaluation.intervals import Measurement
from trainmaster_trainer.evaluation.pooled import pooled_outputs
from trainmaster_trainer.evaluation.validation import MOST_PARTS, GiveUp, LossValidation
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.runtime.world import World

_MOST_MISTAKES, _MOST_IN_A_MATRIX, _SHOWN_TOKENS = 20, 100, 400


def _by_class(names: list[str], said: np.ndarray, true: np.ndarray) -> list[Json]:
    """A ratio of no rows is left out."""
    found = []
    for name, right, predicted, rows in zip(
        names, *(each.sum(axis=0).tolist() for each in (said & true, said, true)), strict=True
    ):
        ratios = {key: right / count for key, count in (("precision", predicted), ("recall", rows)) if count}
        found.append({"label": name, "rows": rows} | ratios)
    return found


def _confusion(names: list[str], said: np.ndarray, true: np.ndarray) -> Json:
    """Of the commonest classes, if there are very many. A row is a true class."""
    shown = np.sort(np.argsort(-true.sum(axis=0), kind="stable")[:_MOST_IN_A_MATRIX])
    counts = true[:, shown].T.astype(np.float64) @ said[:, shown]
    return {"labels": [names[each] for each in shown], "counts": counts.astype(int).tolist()}


def details(model: ModelDescription, examples: Sequence[Example], logits: torch.Tensor) -> Json:
    def mistakes(badness: np.ndarray, expected: Callable[[int], str], predicted: Callable[[int], str]) -> list[Json]:
        return [
            {
                "row": (examples[row].row or {}).get("origin", ""),
                "text": model.tokenizer.decode(examples[row].tokens[:_SHOWN_TOKENS], skip_special_tokens=True),
                "expected": expected(row),
                "predicted": predicted(row),
            }
            for row in np.argsort(-badness, kind="stable")[:_MOST_MISTAKES]
            if badness[row] > 0
        ]

    if model.problem_type == "regression":
        numbers, wanted = logits[:, 0].numpy(), np.array([each.values for each in examples])[:, 0]
        return {
            "mistakes": mistakes(
                abs(numbers - wanted), lambda row: f"{wanted[row]:.6g}", lambda row: f"{numbers[row]:.6g}"
            )
        }
    names, classes = list(model.config.id2label.values()), np.arange(logits.shape[1])
    if model.problem_type == "multiLabel":
        chances, true = logits.sigmoid().numpy(), np.array([each.values for each in examples]) > 0
        said, margins, found = chances > 0.5, np.where(true, -logits.numpy(), logits.numpy()).clip(0).sum(axis=1), {}
    else:
        chances, true = logits.softmax(dim=1).numpy(), np.array([each.label for each in examples])[:, None] == classes
        said = chances.argmax(axis=1)[:, None] == classes
        margins, found = -logits.log_softmax(dim=1).numpy()[true], {"confusion": _confusion(names, said, true)}
    worst = mistakes(
        margins * (said != true).any(axis=1),
        lambda row: ", ".join(names[each] for each in classes[true[row]][:50]),
        lambda row: ", ".join(f"{names[each]} ({chances[row, each]:.0%})" for each in classes[said[row]][:50]),
    )
    return {"classes": _by_class(names, said, true), "mistakes": worst} | found


@dataclass(frozen=True)
class ClassifierValidation(LossValidation):
    world: World

    def in_parts(
        self, engine: Engine, give_up: GiveUp, rows: Dataset | None = None, most: int = MOST_PARTS
    ) -> tuple[dict[str, float], Measurement] | None:
        """Only the weights that are handed over get the details."""
        found = super().in_parts(engine, give_up, rows, most)
        if found is None or rows or most == 1 or "loss" not in found[1].scores:
            return found
        examples = [draw.group()[0] for draw in draws_of(self._rows)]
        if (logits := pooled_outputs(engine, self.world, examples, give_up)) is None:
            return None
        found[1].details = details(self.model, examples, logits)
        return found
