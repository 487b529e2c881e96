"""What training and `trainmaster preview` both do with the rows: check them, fit the model to them, split them."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster_trainer.data.chats.exporting import check_options, exported_template
from trainmaster_trainer.data.chats.tokenizer import THINKING_TURNED_ON
from trainmaster_trainer.data.holdout import Picks, Splits, hold_out, pick_rows
from trainmaster_trainer.data.order import Joined
from trainmaster_trainer.data.overlong import LengthLimit
from trainmaster_trainer.data.tally import Tally
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.run.inputs import Input
from trainmaster_trainer.tasks.base import Task
from trainmaster_trainer.tasks.pretraining import Pretraining

_LENGTH_MULTIPLE = 128  # which any split of a sequence over ranks divides


@dataclass(frozen=True)
class Loaded:
    item: Input
    tally: Tally
    dataset: Any  # None if no row is kept


def load_input(item: Input, task: Task, limit: LengthLimit, tokenize: Callable[[Task], tuple[Path, Tally]]) -> Loaded:
    folder, tally = tokenize(task)
    if tally.chats and tally.texts and not task.is_earlier_run:  # a model is prompted in one way or the other
        task = copy.copy(task)
        task.as_chats = True
        folder, tally = tokenize(task)
    if not (tally.kept or tally.drops):
        raise Failure(Reason.BAD_DATA, f"{item.field}: {item.entry.source}: it holds no rows.")
    if not task.is_earlier_run:
        item.check_mapping(tally)
    limit.check_loss(tally, item.field)
    return Loaded(item, tally, task.open(item.entry, item.source, folder) if tally.kept else None)


def datasets_of(loaded: Sequence[Loaded], role: str) -> list[Any]:
    return [each.dataset for each in loaded if each.item.role == role and each.dataset is not None]


def main_role(spec: Spec) -> str:
    return "train" if spec.kind.trains else "validation"


def _check_images(spec: Spec, model: ModelDescription) -> None:
    if model.images and spec.grpo and spec.grpo.uses_vllm:
        problem = "grpo.rollouts.engine: the rows have images, which only the built-in sampler takes. Leave it out"
    elif model.images and spec.grpo and spec.reference_model:
        problem = f"{spec.reference_model[0]}: a reward model is shown no images. Use a metric or a function"
    elif not model.images and spec.training.vision == "train" and spec.kind.trains:
        problem = "training.vision: no row has an image, so the tower would learn nothing. Leave it out"
    else:
        return
    raise Failure(Reason.INVALID_SPEC, f"spec.{problem}.")


def fit_model(spec: Spec, task: Task, model: ModelDescription, loaded: Sequence[Loaded]) -> ModelDescription:
    """With what the rows decide: its length, its classes, and how its export must prompt."""
    model = task.model_for(model, datasets_of(loaded, main_role(spec)), datasets_of(loaded, "validation"))
    _check_images(spec, model)
    tallies = [each.tally for each in loaded]
    if not (spec.training.sequence_length or spec.kind.reads_documents):
        longest = (
            math.ceil((max(each.longest for each in tallies) + spec.new_tokens) / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE
        )
        model = replace(model, sequence_length=min(longest, model.length_limit))
    if "chat" in task.formats:
        if not task.is_earlier_run:
            check_options(model)
        thinking = sum(each.notes[THINKING_TURNED_ON].count for each in tallies if THINKING_TURNED_ON in each.notes)
        mostly_thinks = 2 * thinking > sum(each.chats for each in tallies)
        model = replace(
            model, exported_template=exported_template(model, mostly_thinks), turns_thinking_on=mostly_thinks
        )
    return replace(model, cuts_inputs=any(each.truncated for each in tallies))


def split_rows(spec: Spec, loaded: Sequence[Loaded], picks_of: Callable[[Callable[[], Picks]], Picks] | None) -> Splits:
    """`picks_of` calls what it is given, or knows the result. Without it, rows are not compared."""
    train, validation = datasets_of(loaded, "train"), datasets_of(loaded, "validation")
    if not spec.kind.trains:  # they stand in for training rows, of which none is drawn
        return Splits(validation, {"validation": Joined(validation)}, {})
    is_apart = spec.kind.reads_documents or any(entry.weight for entry in spec.data.train or ())
    holds_out = validation or spec.data.validation_fraction or spec.data.test_fraction

    def pick() -> Picks:
        keys = [each.row_keys() for each in train]
        return pick_rows(keys if is_apart else [np.concatenate(keys)], [each.row_keys() for each in validation], spec)

    picks = (
        picks_of(pick) if picks_of and holds_out and not (spec.kind.reads_documents or spec.data.allow_overlap) else {}
    )
    return hold_out(train if is_apart else [Joined(train)], validation, spec, picks)


def split_mock(spec: Spec, task: Task, loaded: Sequence[Loaded]) -> Splits:
    assert isinstance(task, Pretraining)
    return hold_out([task.mock()], datasets_of(loaded, "validation"), spec, {})


def warnings_of(loaded: Sequence[Loaded], splits: Splits | None) -> list[str]:
    found = [text for each in loaded for text in each.tally.warnings(each.item.field.removeprefix("spec."))]
    seen = splits.seen.items() if splits else ()
    return found + [f"{count} {role} rows are also in data.train, and so are not scored." for role, count in seen]
