"""One optimizer step of a Hugging Face model under FSDP2."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.batches import MicroBatch
from trainmaster_trainer.data.batching import RankBatch
from trainmaster_trainer.engines.base import EngineInputs, PendingSave
from trainmaster_trainer.engines.fsdp2.exporting import exported_tensors, stored_tensors
from trainmaster_trainer.engines.fsdp2.lookahead import Lookahead, read_each
from trainmaster_trainer.engines.fsdp2.model import ShardedModel
from trainmaster_trainer.engines.fsdp2.optimizers.sharded import ShardedOptimizer
from trainmaster_trainer.engines.fsdp2.sharding import InitialCopy, whole
from trainmaster_trainer.engines.fsdp2.staging import HostCopy
from trainmaster_trainer.engines.fsdp2.writing import stored_keys, write_state
from trainmaster_trainer.engines.stepping import SteppingEngine
from trainmaster_trainer.models.anatomy import is_inside, text_only_naming
from trainmaster_trainer.objectives.base import Batch, Factors, Read
from trainmaster_trainer.runtime import liveness
from trainmaster_trainer.runtime.backends import cudnn_attention
from trainmaster_trainer.runtime.seeds import derive_seed
from trainmaster_trainer.storage.paths import StoragePath


def _go_without_context(inputs: EngineInputs, problem: str) -> None:
    if inputs.spec.parallelism.context:
        raise Failure(Reason.INVALID_SPEC, f"spec.parallelism.context: {problem}. Leave it out.")
    plan = inputs.plan
    inputs.warn(f"The plan had a context size of {plan.context}, but {problem}. It may run out of memory.")
    plan.micro_batch_size = inputs.spec.training.micro_batch_size or max(1, plan.micro_batch_size // plan.context)
    plan.data_parallel, plan.context = plan.data_parallel * plan.context, 1


class Fsdp2Engine(SteppingEngine):
    def __init__(self, inputs: EngineInputs) -> None:
        super().__init__(inputs)
        plan, world, self._adapter = inputs.plan, inputs.world, inputs.adapter
        self._sharded, self._source = (
            ShardedModel(inputs),
            inputs.weights if inputs.weights and inputs.weights.carried else None,
        )
        self._model, self._root = self._sharded.module, self._sharded.root
        self._has_dropout = inputs.spec.kind.has_dropout
        self.trainable = {name: value for name, value in self._model.named_parameters() if value.requires_grad}
        if inputs.spec.kind.trains:
            self._optimizer = ShardedOptimizer(self._model, inputs.spec.optimizer, plan)
        self._plan = plan
        self._host_copy = HostCopy(world.on_gpu)
        self._dtype, self.version = inputs.dtype, 0
        self._initial = InitialCopy(self.trainable, inputs.dtype) if inputs.objective.needs_initial_weights else None
        if inputs.checkpoint:
            self.load(inputs.checkpoint)
        self._speed_up(inputs)
        self._warn = functools.cache(inputs.warn)  # each text once
        self.batching = self._sharded.batching()

    def _speed_up(self, inputs: EngineInputs) -> None:
        stated = inputs.spec.training.packing
        obstacle = self._sharded.speed_up(want_packing=stated is not False)
        if inputs.plan.share_prefixes and (why := self._sharded.why_not_shared):
            inputs.plan.share_prefixes, inputs.plan.why_not_shared = False, why
            if inputs.spec.training.share_prefixes:
                inputs.warn(f"spec.training.sharePrefixes has no effect: {why}.")
        if why := self._sharded.why_not_split:
            _go_without_context(inputs, f"this model's sequences cannot be split, because {why}")
        if obstacle and stated:
            raise Failure(
                Reason.INVALID_SPEC, f"spec.training.packing: not for this model, because {obstacle}. Leave it out."
            )
        if obstacle and not inputs.spec.kind.reads_documents:  # whose sequences need no padding
            inputs.warn(f"Examples are padded, not packed: this model does not allow it, because {obstacle}.")

    def _announce_micro_batch(self, is_last: bool) -> None:
        """Puts off until the last micro-batch whatever communication there is memory to put off."""
        if self._plan.keep_gathered:
            self._root.set_reshard_after_backward(is_last)
            self._root.set_requires_gradient_sync(is_last)
        self._root.set_requires_all_reduce(is_last)

    def _forward(self, batch: MicroBatch, factors: Factors) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss, and its share of the objective's sums. Ranks that share a micro-batch have the same ones."""
        batch = batch.to(self._world.device)
        loss, sums = self._root(batch, lambda outputs: self.objective.loss(outputs, batch, factors))
        liveness.tick()
        return loss, sums * (self.batching.data_size / self._world.size)

    def _accumulate(self, rank_batch: RankBatch, factors: Factors, seed: int) -> tuple[float, float, list[float]]:
        self._root.train(self._has_dropout)
        self._optimizer.clear_gradients()
        torch.manual_seed(own_seed := derive_seed(seed, self._world.rank // self._plan.tensor))

        def seed_dropout(number: int) -> None:
            if self.objective.reads_ahead:  # so that both passes over a micro-batch drop the same
                torch.manual_seed(derive_seed(own_seed, number))

        self.objective.begin(Lookahead(self._sharded, self.batching, rank_batch, self._world, seed_dropout))
        # FSDP averages gradients over ranks, and the objective is a sum over all of them.
        factors = {name: factor * self.batching.data_size for name, factor in factors.items()}
        totals = torch.zeros(2 + self.objective.width, dtype=torch.float64, device=self._world.device)
        for number, batch in enumerate(rank_batch.micro_batches):
            seed_dropout(number)
            self._announce_micro_batch(is_last=batch is rank_batch.micro_batches[-1])
            loss, sums = self._forward(batch, factors)
            loss.backward()
            totals[0] += loss.detach()
            totals[2:] += sums
        # An expert's gradient is already a sum over its group, which FSDP's average has not counted.
        self._optimizer.scale_gradients(1 / self._plan.expert, self._sharded.split_experts)
        totals[0] /= self._world.size
        totals[1] += self._optimizer.squared_gradient_norm()
        dist.all_reduce(totals)
        global_loss, squared_norm, *global_sums = totals.tolist()
        if shortfall := self._sharded.blocks.shortfall(self._world.on_gpu):
            self._warn(shortfall)
        return global_loss, math.sqrt(squared_norm), global_sums

    def apply_update(self, learning_rate: float, gradient_factor: float) -> None:
        self._optimizer.update(learning_rate, gradient_factor)
        self._optimizer.clear_gradients()
        self.version += 1

    def _evaluate(self, rank_batch: RankBatch, factors: Factors) -> list[float]:
        self._root.eval()
        self.objective.begin(None)
        sums = torch.stack([self._forward(batch, factors)[1] for batch in rank_batch.micro_batches]).sum(dim=0)
        self._sharded.reshard()
        dist.all_reduce(sums)
        return sums.tolist()

    def read(self, rank_batch: RankBatch, read: Read) -> list[tuple[Batch, torch.Tensor]]:
        self._root.eval()
        with cudnn_attention(self._shapes_repeat):
            return read_each(self._sharded, rank_batch.micro_batches, read, self._world.device)

    @torch.no_grad()
    def initial_log_probs(self, rank_batch: RankBatch) -> list[torch.Tensor]:
        assert self._initial
        self._root.eval()
        self.before_update()  # a save may still be copying the weights
        with self._initial.swapped_in():
            found = [self._sharded.log_probs(batch.to(self._world.device)) for batch in rank_batch.micro_batches]
            self._sharded.reshard()
        return found

    @torch.no_grad()
    def whole_tensors(self) -> dict[str, torch.Tensor]:
        parameters = {
            name: whole(value.to(self._dtype) if value.is_floating_point() else value).detach()
            for name, value in self._model.named_parameters()
            if self._root.images or not is_inside(name, self._sharded.towers)
        }
        return parameters | dict(self._model.named_buffers())

    def _state(self) -> dict[str, Any]:
        scale = torch.tensor(self._scale.state(), dtype=torch.float64)
        tensors = {
            name: tensor
            for name, tensor in stored_tensors(self._model).items()
            if name in self.trainable or not (self._adapter or is_inside(name, self._sharded.towers))
        }
        return {"model": tensors, "optimizer": self._optimizer.state, "loss_scale": scale}

    def save(self, folder: StoragePath, background: bool) -> PendingSave:
        state = self._state()
        if self._world.on_gpu:
            torch.cuda.synchronize()  # the copy runs on a stream of its own, which would overtake the update

        def copy() -> None:
            if background:
                state.update(self._host_copy.of(state))

        return PendingSave(copy, lambda: write_state(state, folder, self._world.background))

    def load(self, folder: StoragePath) -> None:
        state = self._state()
        if (
            self._sharded.towers
            and not self._root.images
            and f"model.{next(iter(self.trainable))}" not in stored_keys(folder)
        ):
            rename = text_only_naming(self._model)  # the first release trained some in their text-only class
            state |= {
                part: {rename(name): value for name, value in state[part].items()} for part in ("model", "optimizer")
            }
        if self._world.on_gpu:
            torch.cuda.synchronize()  # an offloaded state may still be on its way to the host
        dcp.load(state, checkpoint_id=folder.url, process_group=self._world.control)
        self._scale.restore(state["loss_scale"].tolist())
        self.version += 1

    @torch.no_grad()
    def adapter_weights(self) -> dict[str, torch.Tensor]:
        return {name: whole(parameter).detach().to("cpu", copy=True) for name, parameter in self.trainable.items()}

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        def gathered(group: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            return {name: whole(tensor) for name, tensor in group.items()}

        return exported_tensors(self._model, gathered, self._adapter, self._source)
