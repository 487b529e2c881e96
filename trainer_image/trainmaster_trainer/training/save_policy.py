"""When a checkpoint is due."""

import math
import time

from trainmaster.api.report import Plan
from trainmaster.api.spec import Spec
from trainmaster.api.units import seconds
from trainmaster_trainer.data.corpus import Corpus
from trainmaster_trainer.output.checkpoints import CheckpointStore, TrainerState
from trainmaster_trainer.output.saving import Saver

_DEFAULT_INTERVAL = "15m"
_QUICKLY_SAVED = 1e8  # trained parameters


class SavePolicy:
    def __init__(self, spec: Spec, plan: Plan, corpus: Corpus, store: CheckpointStore, saver: Saver) -> None:
        self._settings, self._corpus, self._store, self.saver = spec.checkpoints, corpus, store, saver
        self._is_quick = (plan.trained_parameters or math.inf) < _QUICKLY_SAVED
        self._saved_at, self.saved_step = time.monotonic(), 0

    def interval_has_passed(self) -> bool:
        """By this rank's clock."""
        interval = self._settings.interval or (None if self._settings.every_steps else _DEFAULT_INTERVAL)
        return interval is not None and time.monotonic() - self._saved_at >= seconds(interval)

    def is_due(self, state: TrainerState) -> bool:
        every = self._settings.every_steps
        is_regular = every is not None and state.step % every == 0
        return self.is_among_best(state) or is_regular or self._precedes_a_short_step(state)

    def is_among_best(self, state: TrainerState) -> bool:
        if state.own_validation_loss is not None and self._store.keeps_best:
            self.saver.finalize()  # the save in flight may have the lower loss
        return self._store.is_among_best(state)

    def _precedes_a_short_step(self, state: TrainerState) -> bool:
        """If the run is later made longer, it can then do that step again whole. That is worth a quick save only."""
        left = self._corpus.total_examples - state.step * self._corpus.batch_size
        return 0 < left < self._corpus.batch_size and self._settings.keep_last > 1 and self._is_quick

    def save(self, state: TrainerState) -> None:
        if self._settings.enabled:
            self.saver.start(state)
        self._saved_at, self.saved_step = time.monotonic(), state.step
