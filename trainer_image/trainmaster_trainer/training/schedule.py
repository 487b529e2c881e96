"""The learning rate and the seed of each step."""

import math
from dataclasses import dataclass

from trainmaster.api.spec import Spec
from trainmaster_trainer.runtime.seeds import derive_seed

_DEFAULT_WARMUP_FRACTION = 0.05
_MAX_DEFAULT_WARMUP = 2000


def _default_peak(spec: Spec) -> float:
    kind = spec.kind
    if spec.freezes_model:
        return kind.adapter_learning_rate
    return kind.learning_rate if spec.model.pretrained else kind.scratch_learning_rate or kind.learning_rate


@dataclass(frozen=True)
class Schedule:
    shape: str
    peak: float
    floor: float
    warmup_steps: int
    decay_steps: int

    @classmethod
    def of(cls, spec: Spec, max_steps: int) -> "Schedule":
        optimizer = spec.optimizer
        peak = optimizer.learning_rate or _default_peak(spec)
        floor = peak / 10 if optimizer.min_learning_rate is None else optimizer.min_learning_rate
        decay_steps = optimizer.decay_steps or max_steps
        if optimizer.warmup_steps is not None:
            warmup = optimizer.warmup_steps
        elif optimizer.warmup_fraction is not None:
            warmup = round(optimizer.warmup_fraction * decay_steps)
        else:
            warmup = min(_MAX_DEFAULT_WARMUP, round(_DEFAULT_WARMUP_FRACTION * decay_steps))
        return cls(optimizer.schedule, peak, floor, warmup, decay_steps)

    def rate(self, step: int) -> float:
        """Steps count from 1, so the first is not wasted on a rate of zero."""
        if step <= self.warmup_steps:
            return self.peak * step / self.warmup_steps
        if self.shape == "constant":
            return self.peak
        done = min(1.0, (step - self.warmup_steps) / max(1, self.decay_steps - self.warmup_steps))
        left = (1 + math.cos(math.pi * done)) / 2 if self.shape == "cosine" else 1 - done
        return self.floor + (self.peak - self.floor) * left


def step_seed(spec: Spec, step: int) -> int:
    """For dropout."""
    return derive_seed(spec.training.seed, "step", step)
