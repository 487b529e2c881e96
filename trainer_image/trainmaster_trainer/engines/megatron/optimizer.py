"""Megatron's distributed optimizer, with the step taken apart so that a bad gradient is seen before it is applied."""

from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from trainmaster.api.recipe import Optimizer
from trainmaster_trainer.engines.megatron.optimizer_state import OptimizerTensors


class DistributedAdamW:
    def __init__(self, chunks: list[Any], settings: Optimizer, dtype: torch.dtype) -> None:
        self._settings = settings
        config = OptimizerConfig(
            lr=0.0,
            min_lr=0.0,
            # For fp16 too: it asks for fp32 masters, and for no loss scaling of Megatron's own.
            bf16=dtype != torch.float32,
            params_dtype=dtype,
            use_distributed_optimizer=True,
        )
        (self.megatron,) = get_megatron_optimizer(config, chunks).chained_optimizers
        self._tensors = OptimizerTensors(self.megatron)
        self._prepare_adam()

    def _prepare_adam(self) -> None:
        """Also after a load, which brings the saved settings along, and one step counter for all tensors to share."""
        settings, adam = self._settings, self.megatron.optimizer
        is_torchs = isinstance(adam, torch.optim.AdamW)  # or else Transformer Engine's, which counts steps by group
        for group in adam.param_groups:
            group.update(
                betas=tuple(settings.betas), eps=settings.epsilon, weight_decay=settings.weight_decay * group["wd_mult"]
            )
            # Made now, not at the first update, which a save may come before.
            for shard in group["params"]:
                state = adam.state[shard]
                state.update({key: torch.zeros_like(shard) for key in ("exp_avg", "exp_avg_sq") if key not in state})
                if is_torchs:
                    state["step"] = torch.tensor(float(state.get("step", 0)), device=shard.device)
            group.update({"fused": True} if is_torchs else {"step": group.get("step", 0)})

    @torch.no_grad()
    def squared_gradient_norm(self) -> torch.Tensor | float:
        """This rank's part; the sum over all ranks is the whole. Megatron's own waits for the GPU at each tensor."""
        self.megatron.prepare_grads()
        gradients = self.megatron.get_main_grads_for_grad_norm()
        return torch.stack(torch._foreach_norm(gradients)).double().square().sum() if gradients else 0.0

    @torch.no_grad()
    def update(self, learning_rate: float, gradient_factor: float) -> None:
        gradients = [shard.grad for shard in self.megatron.get_parameters() if shard.grad is not None]
        if gradients and gradient_factor != 1.0:
            torch._foreach_mul_(gradients, gradient_factor)
        for group in self.megatron.param_groups:
            group["lr"] = learning_rate
        self.megatron.step_with_ready_grads()

    def state(self, model_state: dict[str, Any], loading: bool) -> dict[str, Any]:
        tensors = self._tensors.empty(model_state) if loading else self._tensors.gather(model_state)
        return self.megatron.state_dict() | {"param_state": tensors, "param_state_sharding_type": "fully_reshardable"}

    def load(self, state: dict[str, Any]) -> None:
        tensors = state.pop("param_state", {})
        self.megatron.load_state_dict(state)
        self._tensors.scatter(tensors)
        self._prepare_adam()
