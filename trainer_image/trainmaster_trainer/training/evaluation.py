"""Losses on held-out data, and when they end a run."""

from collections.abc import Callable

import numpy as np

from trainmaster.api.spec import Spec
from trainmaster_trainer.data.examples import Dataset
from trainmaster_trainer.engines.base import Engine
from trainmaster_trainer.output.checkpoints import LoopState
from trainmaster_trainer.training.corpus import Corpus


def evaluate(engine: Engine, corpus: Corpus, dataset: Dataset, give_up: Callable[[], bool]) -> dict[str, float] | None:
    """The objective's metrics, or None if it gave up. All ranks call `give_up` before each batch."""
    sums, sizes = np.zeros(engine.objective.width), []
    for draws in corpus.batches(dataset):
        if give_up():
            return None
        rank_batch = engine.batching.rank_batch(draws)
        sums += engine.evaluate(rank_batch)
        sizes += rank_batch.sizes
    return engine.objective.metrics(sums.tolist(), engine.objective.total_counts(sizes))


def prefixed(prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    return {prefix + name[0].upper() + name[1:]: value for name, value in metrics.items()}


def validation_is_due(step: int, spec: Spec, corpus: Corpus) -> bool:
    every = spec.evaluation.every_steps
    return step == corpus.max_steps or (step % every == 0 if every else corpus.ends_epoch(step))


def note_validation(state: LoopState, loss: float, spec: Spec) -> None:
    margin = spec.evaluation.early_stopping.min_delta if spec.evaluation.early_stopping else 0.0
    state.validation_loss, state.validated_step, state.owes_validation = loss, state.step, False
    if state.lowest_loss is None or loss < state.lowest_loss - margin:
        state.lowest_loss, state.validations_since_lowest = loss, 0
    else:
        state.validations_since_lowest += 1


def is_finished(state: LoopState, spec: Spec, corpus: Corpus) -> bool:
    stopping = spec.evaluation.early_stopping
    return state.step >= corpus.max_steps or bool(
        stopping and state.validations_since_lowest >= stopping.patience_evaluations
    )
