"""A Hugging Face model, sharded, loaded and compiled."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from trainmaster.planning.sharing import keys_per_token
from trainmaster_trainer.data.batching import Batching
from trainmaster_trainer.engines.base import EngineInputs
from trainmaster_trainer.engines.context import ContextGroup
from trainmaster_trainer.engines.fsdp2.compiling import Blocks
from trainmaster_trainer.engines.fsdp2.expert_parallel import split_experts
from trainmaster_trainer.engines.fsdp2.loading import build_buffers, materialize
from trainmaster_trainer.engines.fsdp2.meshes import Meshes
from trainmaster_trainer.engines.fsdp2.outputs import Root
from trainmaster_trainer.engines.fsdp2.probe import choose_fast_paths, obstacle_in_a_forest, obstacle_to_splitting
from trainmaster_trainer.engines.fsdp2.routing import Routing
from trainmaster_trainer.engines.fsdp2.sharding import shard
from trainmaster_trainer.engines.fsdp2.tensor_parallel import split_tensors
from trainmaster_trainer.engines.head import ChunkedLogProbs, ChunkedLoss
from trainmaster_trainer.engines.images import ImageInputs
from trainmaster_trainer.models.anatomy import expert_modules, find_blocks, is_inside, towers
from trainmaster_trainer.models.packing import rope_depends_on_length


class ShardedModel:
    def __init__(self, inputs: EngineInputs, frozen: bool = False) -> None:
        plan, world, self._inputs = inputs.plan, inputs.world, inputs
        self._meshes = meshes = Meshes.of(plan, world.device.type)
        self.module = inputs.model.skeleton()
        build_buffers(self.module, world.device)
        if plan.tensor > 1:
            split_tensors(self.module, meshes.tensor)
        self._probing: Callable[[], Any] = contextlib.nullcontext
        if plan.precision == "fp8-mixed":
            from trainmaster_trainer.engines.fsdp2 import float8  # torchao takes a while to import

            layers = float8.convert_blocks(self.module, inputs.warn)
            self._probing = lambda: float8.without_float8(layers)
        self.towers, self._experts = towers(self.module), [] if frozen else list(expert_modules(self.module))
        is_frozen = inputs.adapter or frozen or not inputs.spec.kind.trains
        for name, parameter in self.module.named_parameters():
            if is_frozen or (
                is_inside(name, self.towers) and not inputs.model.tunes_towers
            ):  # what never changes needs no fp32 master
                parameter.requires_grad_(False).data = parameter.data.to(inputs.dtype)
        experts = expert_modules(self.module).values()
        if inputs.adapter:
            inputs.adapter.attach(self.module)
        split = split_experts(experts, meshes.expert) if meshes.expert else set()
        self.split_experts = [name for name, parameter in self.module.named_parameters() if parameter in split]
        self.root: Any = Root(
            self.module, inputs.model.sequence_length, inputs.kernel, inputs.model.classifies, inputs.model.pooling
        )
        self.root.images = ImageInputs(self.module, inputs.model, inputs.spec) if inputs.model.images else None
        shard(self.root, meshes, inputs.dtype, plan.keep_gathered, split)
        materialize(self.module, inputs.weights, inputs.adapter, world.device, inputs.frozen)

    def speed_up(self, want_packing: bool) -> str | None:
        """Once it has its weights: tries the fast paths, and compiles. Returns why it cannot be packed, if so."""
        inputs = self._inputs
        self.root.eval()
        if self.root.images and not self.root.images.has_trainable_tower:
            self.root.images.keep_features()
        with self._probing():
            obstacle = choose_fast_paths(
                self.root, inputs.world, inputs.dtype, inputs.model.sequence_length, want_packing
            )
            self.is_packed, self.why_not_shared = want_packing and not obstacle, inputs.plan.why_not_shared
            if inputs.plan.share_prefixes and self.is_packed:
                self.why_not_shared = obstacle_in_a_forest(
                    self.root, inputs.world, inputs.dtype, inputs.model.sequence_length
                )
            elif inputs.plan.share_prefixes:
                self.why_not_shared = "the model cannot be packed"
            self.why_not_split = self._split_context(obstacle)
        self.reshard()
        compiled, dynamic = inputs.compiled, inputs.shapes_vary
        recomputation = inputs.plan.activation_checkpointing
        if self._experts:
            self.root.routing = Routing(self.module, self._experts, bool(inputs.model.balancing_weight))
        blocks = find_blocks(self.module)
        self.blocks = Blocks(blocks, recomputation, compiled, dynamic, self.is_packed, self.root.routing)
        self.root.token_loss = ChunkedLoss(self.root.head.loss, compiled, dynamic)
        self.root.token_log_probs = ChunkedLogProbs(
            replace(self.root.head, temperature=inputs.objective.temperature), compiled
        )
        return obstacle

    def _split_context(self, obstacle_to_packing: str | None) -> str | None:
        """Returns why sequences cannot be split as the plan has it."""
        inputs, mesh = self._inputs, self._meshes.context
        if mesh is None or obstacle_to_packing:
            return obstacle_to_packing if mesh else None
        group = ContextGroup(mesh.get_group().group_name, mesh.size(), mesh.get_local_rank())
        return obstacle_to_splitting(self.root, group, inputs.world, inputs.dtype, inputs.model.sequence_length)

    def log_probs(self, batch: Any) -> torch.Tensor:
        found = self.root(batch, lambda outputs: outputs.log_probs())
        if self.root.routing:
            self.root.routing.found.clear()
        return found

    def batching(self) -> Batching:
        plan, world, length = self._inputs.plan, self._inputs.world, self._inputs.model.sequence_length
        rank, size = world.rank // (plan.tensor * plan.context), plan.micro_batch_size
        per_row = self._inputs.spec.kind.examples_per_row
        size *= per_row if self.is_packed else 1  # padded micro-batches count rows
        if self._inputs.shapes_vary and rope_depends_on_length(self._inputs.model.text_config, length):
            size = 1
        keys = keys_per_token(self._inputs.model.shape) if plan.share_prefixes and not self.why_not_shared else 0
        images = self.root.images.load if self.root.images else None
        batching = Batching(
            rank, plan.data_parallel, size, length, self.is_packed, 1, world.on_gpu, per_row > 1, keys, images
        )
        return (
            replace(batching, keeps_groups=False, is_distinct=True) if self._inputs.objective.reads_ahead else batching
        )

    def reshard(self) -> None:
        """A forward pass without a backward pass leaves the root's parameters gathered."""
        for module in self.root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
