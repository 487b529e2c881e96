"""When a run is validated, and when that ends it."""

from trainmaster.api.spec import Spec
from trainmaster_trainer.data.corpus import Corpus
from trainmaster_trainer.output.checkpoints import TrainerState
from trainmaster_trainer.rl.signal import has_converged


def validation_is_due(state: TrainerState, spec: Spec, corpus: Corpus) -> bool:
    every, step = spec.evaluation.every_steps, state.step
    is_last = step == corpus.max_steps or has_converged(state.rewards, spec)
    return bool(corpus.validation) and (is_last or (step % every == 0 if every else corpus.ends_epoch(step)))


def note_validation(state: TrainerState, loss: float, spec: Spec) -> None:
    margin = spec.evaluation.early_stopping.min_delta if spec.evaluation.early_stopping else 0.0
    state.validation_loss, state.validated_step, state.owes_validation = loss, state.step, False
    if state.lowest_loss is None or loss < state.lowest_loss - margin:
        state.lowest_loss, state.validations_since_lowest = loss, 0
    else:
        state.validations_since_lowest += 1


def is_finished(state: TrainerState, spec: Spec, corpus: Corpus) -> bool:
    stopping = spec.evaluation.early_stopping
    return (
        state.step >= corpus.max_steps
        or has_converged(state.rewards, spec)
        or bool(stopping and state.validations_since_lowest >= stopping.patience_evaluations)
    )
