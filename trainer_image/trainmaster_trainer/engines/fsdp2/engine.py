"""One optimizer step of a Hugging Face model under FSDP2."""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer import liveness
from trainmaster_trainer.data.batches import Batching, Share
from trainmaster_trainer.data.order import derive_seed
from trainmaster_trainer.engines.base import EngineInputs, PendingSave
from trainmaster_trainer.engines.fsdp2.compiling import Blocks
from trainmaster_trainer.engines.fsdp2.loading import build_buffers, materialize
from trainmaster_trainer.engines.fsdp2.objective import Objective
from trainmaster_trainer.engines.fsdp2.optimizer import ShardedAdamW
from trainmaster_trainer.engines.fsdp2.probe import choose_fast_paths
from trainmaster_trainer.engines.fsdp2.sharding import find_blocks, shard
from trainmaster_trainer.engines.fsdp2.staging import HostCopy
from trainmaster_trainer.engines.fsdp2.tensor_parallel import split_tensors
from trainmaster_trainer.engines.fsdp2.writing import write_state
from trainmaster_trainer.engines.head import ChunkedLoss
from trainmaster_trainer.engines.stepping import SteppingEngine
from trainmaster_trainer.models.weights import tied_groups
from trainmaster_trainer.storage import Place


class Fsdp2Engine(SteppingEngine):
    def __init__(self, inputs: EngineInputs) -> None:
        super().__init__(inputs)
        plan, world, length = inputs.plan, inputs.world, inputs.model.sequence_length
        sizes = {"replicate": plan.replicate, "shard": plan.data_parallel // plan.replicate, "tensor": plan.tensor}
        mesh = init_device_mesh(world.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        self._model = inputs.model.skeleton()
        build_buffers(self._model, world.device)
        self._adapter = inputs.adapter
        self._has_dropout = inputs.spec.prompt_learning is None  # prompts are for the model as it will be used
        if plan.tensor > 1:
            split_tensors(self._model, mesh["tensor"])
        probing: Any = contextlib.nullcontext()
        if plan.precision == "fp8-mixed":
            from trainmaster_trainer.engines.fsdp2 import float8  # torchao takes a while to import

            probing = float8.without_float8(float8.convert_blocks(self._model, not world.on_gpu, inputs.warn))
        if self._adapter:
            # Weights that never change need no fp32 master.
            for parameter in self._model.parameters():
                parameter.requires_grad_(False).data = parameter.data.to(inputs.dtype)
            self._adapter.attach(self._model)
        self._objective: Any = Objective(self._model, length, inputs.kernel)
        self._keep_gathered = plan.keep_gathered
        data_mesh = mesh["replicate", "shard"] if plan.replicate > 1 else mesh["shard"]
        shard(self._objective, data_mesh, inputs.dtype, plan.keep_gathered)
        materialize(self._model, inputs.weights, self._adapter, world.device)

        self._trained = {name: value for name, value in self._model.named_parameters() if value.requires_grad}
        self._optimizer = ShardedAdamW(self._trained, inputs.spec.optimizer)
        self._host_copy = HostCopy(world.on_gpu)
        if inputs.checkpoint:
            self.load(inputs.checkpoint)
        with probing:
            packed = self._choose_fast_paths(inputs)
        compiled, dynamic = inputs.compiled, inputs.shapes_vary
        self._blocks = Blocks(find_blocks(self._model), plan.activation_checkpointing, compiled, dynamic, packed)
        self._objective.token_loss = ChunkedLoss(self._objective.head.loss, compiled, dynamic)
        self._warn = functools.cache(inputs.warn)  # each text once
        self.batching = Batching(
            world.rank // plan.tensor, plan.data_parallel, plan.micro_batch_size, length, packed, pinned=world.on_gpu
        )

    def _choose_fast_paths(self, inputs: EngineInputs) -> bool:
        stated = inputs.spec.training.packing
        self._objective.eval()
        obstacle = choose_fast_paths(
            self._objective, self._world, inputs.dtype, inputs.model.sequence_length, stated is not False
        )
        self._reshard()
        if obstacle and stated:
            raise Failure(
                Reason.INVALID_SPEC, f"spec.training.packing: not for this model, because {obstacle}. Leave it out."
            )
        if obstacle and inputs.spec.task != "pretrain":  # whose sequences need no padding
            inputs.warn(f"Examples are padded, not packed: this model does not allow it, because {obstacle}.")
        return stated is not False and not obstacle

    def _reshard(self) -> None:
        """A forward pass without a backward pass leaves the root's parameters gathered."""
        for module in self._objective.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _announce_pass(self, is_last: bool) -> None:
        """Puts off until the last pass whatever communication there is memory to put off."""
        if self._keep_gathered:
            self._objective.set_reshard_after_backward(is_last)
            self._objective.set_requires_gradient_sync(is_last)
        self._objective.set_requires_all_reduce(is_last)

    def _accumulate(self, share: Share, factors: dict[str, float], seed: int) -> tuple[float, float]:
        self._objective.train(self._has_dropout)
        self._optimizer.clear_gradients()
        torch.manual_seed(derive_seed(seed, self.batching.data_rank))
        # FSDP averages gradients over ranks, and the objective is a sum over all of them.
        factors = {term: factor * self.batching.data_size for term, factor in factors.items()}
        total = torch.zeros((), dtype=torch.float64, device=self._world.device)
        for batch in share.micro_batches:
            self._announce_pass(is_last=batch is share.micro_batches[-1])
            loss = torch.stack(list(self._objective(batch.to(self._world.device), factors).values())).sum()
            loss.backward()
            total += loss.detach()
            liveness.tick()
        sums = torch.stack([total / self._world.size, self._optimizer.squared_gradient_norm()])
        dist.all_reduce(sums)
        global_loss, squared_norm = sums.tolist()
        if shortfall := self._blocks.shortfall(self._world.on_gpu):
            self._warn(shortfall)
        return global_loss, math.sqrt(squared_norm)

    def _update(self, learning_rate: float, gradient_factor: float) -> None:
        self._optimizer.update(learning_rate, gradient_factor)
        self._optimizer.clear_gradients()

    @torch.no_grad()
    def evaluate(self, share: Share) -> dict[str, float]:
        self._objective.eval()
        factors = dict.fromkeys(share.global_terms, self.batching.data_size / self._world.size)
        sums = torch.zeros(len(factors), dtype=torch.float64, device=self._world.device)
        for batch in share.micro_batches:
            terms = self._objective(batch.to(self._world.device), factors)
            sums += torch.stack([terms[name] for name in factors])
            liveness.tick()
        self._reshard()
        dist.all_reduce(sums)
        return dict(zip(factors, sums.tolist(), strict=True))

    def _stored_tensors(self) -> dict[str, torch.Tensor]:
        """Parameters and persistent buffers, with a tied tensor under its first name only."""
        aliases = {name for names in tied_groups(self._model) for name in names[1:]}
        return {name: tensor for name, tensor in self._model.state_dict().items() if name not in aliases}

    def _state(self) -> dict[str, Any]:
        scale = torch.tensor(self._scale.state(), dtype=torch.float64)
        tensors = {
            name: tensor
            for name, tensor in self._stored_tensors().items()
            if not self._adapter or name in self._trained
        }
        return {"model": tensors, "optimizer": self._optimizer.state, "loss_scale": scale}

    def save(self, folder: Place, background: bool) -> PendingSave:
        state = self._state()
        if self._world.on_gpu:
            torch.cuda.synchronize()  # the copy runs on a stream of its own, which would overtake the update

        def copy() -> None:
            if background:
                state.update(self._host_copy.of(state))

        return PendingSave(copy, lambda: write_state(state, folder, self._world.background))

    def load(self, folder: Place) -> None:
        state = self._state()
        dcp.load(state, checkpoint_id=folder.url, process_group=self._world.control)
        self._scale.restore(state["loss_scale"].tolist())

    @torch.no_grad()
    def adapter_weights(self) -> dict[str, torch.Tensor]:
        return {name: parameter.full_tensor().cpu() for name, parameter in self._trained.items()}

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        # A module at a time, because some models store several of its tensors as one, or one as several.
        tensors = self._stored_tensors().items()
        self._model._weight_conversions = None  # the same names whether or not this launch read the source
        for _, group in itertools.groupby(tensors, key=lambda item: re.sub(r"(\.\d+)\..*", r"\1", item[0])):
            whole = {name: tensor.full_tensor() if isinstance(tensor, DTensor) else tensor for name, tensor in group}
            yield from revert_weight_conversion(
                self._model, self._adapter.merged(whole) if self._adapter else whole
            ).items()
