"""The part of a step that is the same on every engine: scaling, the check before the update, and clipping."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch

from trainmaster_trainer.data.batching import RankBatch
from trainmaster_trainer.engines.base import EngineInputs, StepResult
from trainmaster_trainer.engines.scaling import LossScale
from trainmaster_trainer.objectives.base import Factors
from trainmaster_trainer.runtime.backends import cudnn_attention


class SteppingEngine(ABC):
    def __init__(self, inputs: EngineInputs) -> None:
        self._world, self.objective = inputs.world, inputs.objective
        self.before_update: Callable[[], None] = lambda: None
        self._clip = inputs.spec.optimizer.gradient_clip
        self._scale = LossScale.for_precision(inputs.plan.precision, inputs.spec.training.loss_scale)
        self._shapes_repeat = not inputs.shapes_vary

    @abstractmethod
    def _accumulate(self, rank_batch: RankBatch, factors: Factors, seed: int) -> tuple[float, float, list[float]]:
        """Computes the gradient from zero. Returns the loss, the gradient's norm and the objective's sums."""

    @abstractmethod
    def _evaluate(self, rank_batch: RankBatch, factors: Factors) -> list[float]: ...

    @abstractmethod
    def apply_update(self, learning_rate: float, gradient_factor: float) -> None: ...

    @torch.no_grad()
    def evaluate(self, rank_batch: RankBatch) -> list[float]:
        with cudnn_attention(self._shapes_repeat):
            return self._evaluate(rank_batch, dict.fromkeys(self.objective.total_counts(rank_batch.sizes), 1.0))

    def step(self, rank_batch: RankBatch, learning_rate: float, seed: int) -> StepResult:
        counts = self.objective.total_counts(rank_batch.sizes)
        while True:
            scale = self._scale.value
            factors = {name: scale / count for name, count in counts.items()}
            with cudnn_attention(self._shapes_repeat):
                loss, norm, sums = self._accumulate(rank_batch, factors, seed)
            loss, norm = loss / scale, norm / scale
            if math.isfinite(loss) and math.isfinite(norm):
                self.before_update()
                self.apply_update(learning_rate, (min(1.0, self._clip / (norm + 1e-6)) if self._clip else 1.0) / scale)
                self._scale.note_good_step()
            elif math.isfinite(loss) and self._scale.back_off():
                continue
            return StepResult(
                loss, norm, self.objective.metrics(sums, counts), scale if self._scale.growth_interval else None
            )
