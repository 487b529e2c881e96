"""The part of a step that is the same on every engine: scaling, the check before the update, and clipping."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch

from trainmaster_trainer.data.batches import Share
from trainmaster_trainer.engines.base import EngineInputs, StepResult
from trainmaster_trainer.engines.scaling import LossScale


class SteppingEngine(ABC):
    def __init__(self, inputs: EngineInputs) -> None:
        self._world = inputs.world
        self.before_update: Callable[[], None] = lambda: None
        self._clip = inputs.spec.optimizer.gradient_clip
        self._scale = LossScale.for_precision(inputs.plan.precision, inputs.spec.training.loss_scale)
        if inputs.spec.task != "pretrain":
            # Examples differ in length, and cuDNN's attention compiles a kernel for each new shape.
            torch.backends.cuda.enable_cudnn_sdp(False)

    @abstractmethod
    def _accumulate(self, share: Share, factors: dict[str, float], seed: int) -> tuple[float, float]:
        """From no gradient to that of the terms' sums times their factors.

        Returns that loss, and the gradient's norm.
        """

    @abstractmethod
    def _update(self, learning_rate: float, gradient_factor: float) -> None: ...

    def step(self, share: Share, learning_rate: float, seed: int) -> StepResult:
        while True:
            scale = self._scale.value
            factors = {term: scale / max(1, count) for term, count in share.global_terms.items()}
            loss, norm = (value / scale for value in self._accumulate(share, factors, seed))
            if math.isfinite(loss) and math.isfinite(norm):
                self.before_update()
                self._update(learning_rate, (min(1.0, self._clip / (norm + 1e-6)) if self._clip else 1.0) / scale)
                self._scale.note_good_step()
            elif math.isfinite(loss) and self._scale.back_off():
                continue
            return StepResult(loss, norm, scale if self._scale.growth_interval else None)
