"""Where the loop gets each step's batch."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from trainmaster_trainer.data.batching import Batching, RankBatch
from trainmaster_trainer.data.corpus import Corpus
from trainmaster_trainer.output.checkpoints import TrainerState
from trainmaster_trainer.runtime.world import World


class BatchSource(Protocol):
    def batch_for(self, step: int, state: TrainerState) -> RankBatch:
        """Called on all ranks, step after step. What it must remember goes into `state`. May raise NoBatch."""

    def close(self) -> None: ...


class CorpusBatches:
    """They do not depend on the weights, so each is built during the step before."""

    def __init__(self, corpus: Corpus, batching: Batching, world: World) -> None:
        self._corpus, self._batching, self._ahead = corpus, batching, dict[int, Future[RankBatch]]()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="data", initializer=world.use_own_device)

    def _build(self, step: int) -> RankBatch:
        return self._batching.rank_batch(self._corpus.step_draws(step))

    def batch_for(self, step: int, state: TrainerState) -> RankBatch:
        batch = self._ahead.pop(step).result() if step in self._ahead else self._build(step)
        if step < self._corpus.max_steps:
            self._ahead = {step + 1: self._thread.submit(self._build, step + 1)}
        return batch

    def close(self) -> None:
        self._thread.shutdown(wait=False)
