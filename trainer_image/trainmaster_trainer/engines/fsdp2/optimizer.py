"""AdamW on each rank's own shards."""

import math

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from trainmaster.api.recipe import Optimizer
from trainmaster_trainer.engines.fsdp2.sharding import local


class ShardedAdamW:
    """Works on the plain tensors inside the DTensors, which spares each update the distributed dispatch."""

    def __init__(self, parameters: dict[str, torch.Tensor], settings: Optimizer) -> None:
        self._parameters = parameters
        with torch.no_grad():
            self._shards = {name: local(parameter).detach() for name, parameter in parameters.items()}
        decayed = [shard for name, shard in self._shards.items() if parameters[name].ndim > 1]
        others = [shard for name, shard in self._shards.items() if parameters[name].ndim <= 1]
        self._adam = torch.optim.AdamW(
            [{"params": decayed, "weight_decay": settings.weight_decay}, {"params": others, "weight_decay": 0.0}],
            betas=(settings.betas[0], settings.betas[1]),
            eps=settings.epsilon,
            fused=True,
        )
        # Made now, not at the first step, so that a checkpoint has something to load into.
        self.state: dict[str, torch.Tensor] = {}
        for name, shard in self._shards.items():
            moments = {key: torch.zeros_like(parameters[name]) for key in ("exp_avg", "exp_avg_sq")}
            step = torch.zeros((), device=shard.device)
            self.state |= {f"{name}.{key}": tensor for key, tensor in (moments | {"step": step}).items()}
            self._adam.state[shard] = {key: local(moment) for key, moment in moments.items()} | {"step": step}

    def _gradients(self) -> dict[str, torch.Tensor]:
        return {name: value.grad for name, value in self._parameters.items() if value.grad is not None}

    @torch.no_grad()
    def squared_gradient_norm(self) -> torch.Tensor:
        """This rank's part; the sum over all ranks is the whole."""
        gradients = list(self._gradients().values())
        norms = torch.stack(torch._foreach_norm([local(gradient) for gradient in gradients]))
        shares = torch.tensor([_shard_count(gradient) / dist.get_world_size() for gradient in gradients])
        return (norms.double().square() * shares.to(norms.device, non_blocking=True)).sum()

    @torch.no_grad()
    def update(self, learning_rate: float, gradient_factor: float) -> None:
        gradients = {name: local(gradient) for name, gradient in self._gradients().items()}
        if gradient_factor != 1.0:
            torch._foreach_mul_(list(gradients.values()), gradient_factor)
        for name, gradient in gradients.items():
            # FSDP moves an uneven shard into padded memory when it first gathers it.
            self._shards[name].data = local(self._parameters[name])
            self._shards[name].grad = gradient
        for group in self._adam.param_groups:
            group["lr"] = learning_rate
        self._adam.step()

    def clear_gradients(self) -> None:
        for tensor in (*self._parameters.values(), *self._shards.values()):
            tensor.grad = None


def _shard_count(tensor: torch.Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())
