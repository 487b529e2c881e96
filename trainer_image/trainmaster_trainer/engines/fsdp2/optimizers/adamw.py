"""torch's fused AdamW."""

from collections.abc import Sequence

import torch
from torch.optim.adamw import adamw

from trainmaster.api.recipe import Optimizer
from trainmaster_trainer.engines.fsdp2.optimizers.base import Slot, State
from trainmaster_trainer.engines.fsdp2.sharding import local


class AdamW:
    together = 1

    def __init__(self, settings: Optimizer) -> None:
        self._settings = settings

    def state_like(self, parameter: torch.Tensor) -> State:
        moments = {key: torch.empty_like(local(parameter), device="meta") for key in ("exp_avg", "exp_avg_sq")}
        return moments | {"step": torch.empty((), device="meta")}

    def update(self, slots: Sequence[Slot], learning_rate: float) -> None:
        for is_matrix in (True, False):
            if own := [slot for slot in slots if (slot.parameter.ndim > 1) == is_matrix]:
                adamw(
                    [local(slot.parameter) for slot in own],
                    [slot.gradient for slot in own],
                    [slot.state["exp_avg"] for slot in own],
                    [slot.state["exp_avg_sq"] for slot in own],
                    [],
                    [slot.state["step"] for slot in own],
                    fused=True,
                    amsgrad=False,
                    beta1=self._settings.betas[0],
                    beta2=self._settings.betas[1],
                    lr=learning_rate,
                    weight_decay=self._settings.weight_decay * is_matrix,
                    eps=self._settings.epsilon,
                    maximize=False,
                )
