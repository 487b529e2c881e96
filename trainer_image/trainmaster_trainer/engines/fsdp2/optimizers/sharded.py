"""Holds the optimizer's state, on the GPU or offloaded, and hands each parameter to its algorithm."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map

from trainmaster.api.recipe import Optimizer
from trainmaster.api.report import Plan
from trainmaster_trainer.engines.fsdp2.optimizers.adamw import AdamW
from trainmaster_trainer.engines.fsdp2.optimizers.base import Algorithm, Slot, State, sharded_like
from trainmaster_trainer.engines.fsdp2.sharding import local
from trainmaster_trainer.engines.fsdp2.staging import zeros_on_host


def _algorithms(
    model: Any, parameters: State, settings: Optimizer, plan: Plan, device: torch.device
) -> dict[Algorithm, list[str]]:
    """Each one's parameters. AdamW has all that no other takes."""
    found: dict[Algorithm, list[str]] = {}
    if settings.name == "muon":
        from trainmaster_trainer.engines.fsdp2.optimizers.muon import Muon, hidden_matrices

        hidden = hidden_matrices(model)
        # Matrices of one size are neighbours, so that the ranks which take them end together.
        names = (name for name, value in parameters.items() if value in hidden)
        found[Muon(settings)] = sorted(names, key=lambda name: parameters[name].shape)
    elif settings.name == "adamw8bit":
        from trainmaster_trainer.engines.fsdp2.optimizers.adamw8bit import AdamW8bit, is_quantized

        names = (name for name, value in parameters.items() if is_quantized(value))
        found[AdamW8bit(settings, device, bool(plan.compiled))] = list(names)
    taken = {name for names in found.values() for name in names}
    return found | {AdamW(settings): [name for name in parameters if name not in taken]}


class ShardedOptimizer:
    """Works on the plain tensors inside the DTensors, which spares each update the distributed dispatch."""

    def __init__(self, model: Any, settings: Optimizer, plan: Plan) -> None:
        self._parameters = parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self._device, self._offloads = next(iter(parameters.values())).device, plan.offload_optimizer
        self._algorithms = _algorithms(model, parameters, settings, plan, self._device)
        # Made now, not at the first step, so that a checkpoint has something to load into.
        forms = {name: each.state_like(parameters[name]) for each, names in self._algorithms.items() for name in names}
        if self._offloads:
            self._states: dict[str, State] = zeros_on_host(forms, self._device, self)
        else:
            self._states = tree_map(lambda form: torch.zeros_like(form, device=self._device), forms)
        self.state = {
            f"{name}.{key}": sharded_like(parameters[name], shard)
            for name, state in self._states.items()
            for key, shard in state.items()
        }

    def _gradients(self, names: Iterable[str]) -> State:
        return {
            name: value.grad
            for name in names
            if (value := self._parameters.get(name)) is not None and value.grad is not None
        }

    @torch.no_grad()
    def squared_gradient_norm(self) -> torch.Tensor:
        """This rank's part; the sum over all ranks is the whole."""
        gradients = list(self._gradients(self._parameters).values())
        norms = torch.stack(torch._foreach_norm([local(gradient) for gradient in gradients]))
        shares = torch.tensor([_shard_count(gradient) / dist.get_world_size() for gradient in gradients])
        return (norms.double().square() * shares.to(norms.device, non_blocking=True)).sum()

    @torch.no_grad()
    def scale_gradients(self, factor: float, names: Iterable[str]) -> None:
        if factor != 1.0 and (gradients := self._gradients(names)):
            torch._foreach_mul_(list(map(local, gradients.values())), factor)

    @torch.no_grad()
    def update(self, learning_rate: float, gradient_factor: float) -> None:
        self.scale_gradients(gradient_factor, self._parameters)
        for algorithm, names in self._algorithms.items():
            slots = [
                Slot(self._parameters[name], local(gradient), self._states[name])
                for name, gradient in self._gradients(names).items()
            ]
            if not self._offloads:
                algorithm.update(slots, learning_rate)
                continue
            for start in range(0, len(slots), algorithm.together):
                self._update_offloaded(algorithm, slots[start : start + algorithm.together], learning_rate)

    def _update_offloaded(self, algorithm: Algorithm, slots: list[Slot], learning_rate: float) -> None:
        """The update still runs on the GPU: it needs no cores, and its result is the same to the bit."""
        fetched = tree_map(
            lambda each: each.to(self._device, non_blocking=True, copy=True), [slot.state for slot in slots]
        )
        algorithm.update(
            [slot._replace(state=state) for slot, state in zip(slots, fetched, strict=True)], learning_rate
        )
        for slot, state in zip(slots, fetched, strict=True):
            for key, tensor in state.items():
                slot.state[key].copy_(tensor, non_blocking=True)

    def clear_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None


def _shard_count(tensor: torch.Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())
