"""Decides what a launch does with what the output holds. It reads no file."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainmaster.api.base import Json
from trainmaster.api.identity import differences
from trainmaster.api.objectives import Preference
from trainmaster.api.reasons import Reason
from trainmaster.api.spec import Spec
from trainmaster_trainer.data.corpus import Corpus
from trainmaster_trainer.output.checkpoints import Saved, TrainerState
from trainmaster_trainer.output.record import RunRecord
from trainmaster_trainer.output.settings import flat_settings
from trainmaster_trainer.training.early_stopping import is_finished
from trainmaster_trainer.training.schedule import Schedule


@dataclass(frozen=True)
class Fresh:
    """From step 1."""


@dataclass(frozen=True)
class Resume:
    checkpoint: Saved
    left_over: int = 0  # examples that its step did not draw, and the next one must


@dataclass(frozen=True)
class Finished:
    state: TrainerState
    marker: Json  # of the export


@dataclass(frozen=True)
class Conflict:
    reason: Reason
    message: str


def _examples_drawn(state: TrainerState, record: RunRecord, corpus: Corpus) -> int:
    """Format version 1 does not store it, but its settings tell."""
    if state.examples is not None:
        return state.examples
    whole = state.step * corpus.batch_size
    training = next((entry.spec["training"] for entry in record.history_up_to(state.step)[-1:]), {"maxSteps": 1})
    planned = whole if training.get("maxSteps") else training.get("epochs", 1) * corpus.train.epoch_size
    return planned if whole - corpus.batch_size < planned < whole else whole


def _is_complete(state: TrainerState, spec: Spec, record: RunRecord, corpus: Corpus) -> bool:
    return is_finished(state, spec, corpus) and _examples_drawn(state, record, corpus) >= corpus.examples_after(
        state.step
    )


def _what_shapes_weights(spec: Spec, steps: int, precision: str) -> Json:
    """Besides the run's fingerprint. A default that is written out is no edit."""
    schedule, objective = Schedule.of(spec, steps), spec.distillation or spec.preference or Preference()
    resolved = {"learningRate": schedule.peak, "minLearningRate": schedule.floor}
    settings = {
        "optimizer": spec.optimizer.to_json() | resolved,
        "training": {"precision": spec.training.precision or precision},
        "lora": {"dropout": spec.lora.dropout if spec.lora and spec.kind.has_dropout else 0.0},
        "distillation" if spec.distillation else "preference": objective.to_json(),
        "grpo": spec.grpo.model_dump(by_alias=True, include={"temperature", "beta", "clip", "mask_truncated"})
        if spec.grpo
        else {},
    }
    return {key: value for key, value in flat_settings(settings).items() if key.count(".") == 1}


def edit_conflict(spec: Spec, corpus: Corpus, record: RunRecord, states: Sequence[TrainerState]) -> Conflict | None:
    """For a spec that the steps so far do not match, and that leaves none to train. `states`: of all that is saved."""
    state = max(states, key=lambda each: each.step, default=None)
    if state is None or not (history := record.history_up_to(state.step)):
        return None
    elsewhere = "or give output.location a new folder to train with it"
    if _examples_drawn(state, record, corpus) > corpus.total_examples:
        return Conflict(
            Reason.OUTPUT_CONFLICT,
            f"spec.training: the run has reached step {state.step}, and this spec ends at step {corpus.max_steps}. "
            f"Set training.maxSteps: {state.step} to end it there, {elsewhere}.",
        )
    specs, precision = (Spec.model_validate(history[-1].spec), spec), history[-1].plan["precision"]
    changed = differences(*(_what_shapes_weights(each, state.step, precision) for each in specs))
    if not (changed and _is_complete(state, spec, record, corpus)):
        return None
    return Conflict(
        Reason.OUTPUT_CONFLICT,
        f"The run ended at step {state.step}, so nothing would be trained with this edit: {changed}. "
        f"Undo it, raise training.maxSteps or training.epochs, {elsewhere}.",
    )


def decide(
    spec: Spec,
    corpus: Corpus,
    record: RunRecord,
    checkpoints: Sequence[Saved],
    export: Finished | None,
    missing: Sequence[str],
) -> Fresh | Resume | Finished | Conflict:
    """`checkpoints`: oldest first. `export`: one that this spec would write, and `missing` the files that it lacks."""
    latest = checkpoints[-1].state if checkpoints else TrainerState()
    if export and latest.step <= export.state.step and _is_complete(export.state, spec, record, corpus):
        if not missing:
            return export
        if latest.step < export.state.step:
            return Conflict(
                Reason.CHECKPOINT_CORRUPT,
                f"The result lacks {', '.join(missing)[:600]}, and no checkpoint is left to write it again from. "
                "Restore that, or give output.location a new folder to train again.",
            )
    if not checkpoints:
        return Fresh()
    if (left := corpus.examples_after(latest.step) - _examples_drawn(latest, record, corpus)) <= 0:
        return Resume(checkpoints[-1])
    # The run was made longer after it had ended on a short step. If the step before is saved, the short one is
    # trained again with a full batch. Otherwise the next step also takes the examples that it lacked.
    before = [each for each in checkpoints if each.state.step == latest.step - 1]
    return Resume(before[-1]) if before else Resume(checkpoints[-1], left)
