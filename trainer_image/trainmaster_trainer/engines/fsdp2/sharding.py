"""Shards a model from outside. Parameter names stay as they are."""

import contextlib
import itertools
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from trainmaster_trainer.adapters.base import PROMPTS
from trainmaster_trainer.engines.fsdp2.expert_parallel import placing_experts
from trainmaster_trainer.engines.fsdp2.meshes import Meshes
from trainmaster_trainer.engines.fsdp2.outputs import Root
from trainmaster_trainer.models.anatomy import find_blocks, towers


def shard(
    root: Root, meshes: Meshes, dtype: torch.dtype, keep_gathered: bool, experts: set[torch.nn.Parameter]
) -> None:
    """`experts`: the parameters that expert parallelism has split."""
    # Inputs keep their format: RoPE's tables lose too much in a short one.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    mesh, of_experts, blocks = meshes.weights, meshes.expert_weights, find_blocks(root.model)
    # With one shard FSDP would still copy each weight to use it, and each gradient to reduce it.
    is_plain = dist.get_world_size() == 1 and dtype == torch.float32
    in_place = {value for value in root.parameters() if mesh.shape[-1] == 1 and (is_plain or not value.requires_grad)}
    in_place |= {value for value in experts if of_experts and of_experts.shape[-1] == 1 and not value.requires_grad}
    others = [root.model.get_submodule(name) for name in towers(root.model) if name != PROMPTS]
    # Ranks run a tower for different numbers of images, so it must not gather. What it trains is in the root's group.
    in_place |= {value for tower in others for value in tower.parameters() if root.images and not value.requires_grad}
    wrap = partial(fully_shard, mesh=mesh, mp_policy=policy, ignored_params=in_place)
    placing = placing_experts(experts, of_experts) if of_experts else None
    units = [wrap(block, reshard_after_forward=not keep_gathered, shard_placement_fn=placing) for block in blocks]
    for unit, following in itertools.pairwise(units) if experts else ():
        # FSDP counts on the host running ahead to gather early, and here the host waits in each block.
        unit.set_modules_to_forward_prefetch([following])
    # Towers that never run are groups by themselves, so that no micro-batch gathers them.
    for tower in () if root.images else others:
        if not isinstance(tower, torch.nn.ModuleList | torch.nn.ModuleDict):
            wrap(tower, reshard_after_forward=True)
    if prompts := getattr(root.model, PROMPTS, None):
        fully_shard(prompts, mesh=mesh, reshard_after_forward=False)  # in fp32, as they are exported
    # Embeddings and head share the root's group, which keeps them tied.
    wrap(root, reshard_after_forward=False)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard, or all of a tensor that is not sharded."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class InitialCopy:
    """This rank's shards of the trained weights as they started. Under LoRA that is the adapter turned off.

    They take the place of the trained ones for a forward pass, so a reference needs no second model.
    """

    @torch.no_grad()
    def __init__(self, trained: dict[str, torch.Tensor], dtype: torch.dtype) -> None:
        self._trained = list(trained.values())
        self._initial = [local(each).to(dtype, copy=True) for each in self._trained]

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Between steps, when the gradients' memory is free to hold the trained ones."""
        present = [local(each).clone() for each in self._trained]
        self._fill(self._initial)
        yield
        self._fill(present)

    def _fill(self, values: list[torch.Tensor]) -> None:
        for parameter, value in zip(self._trained, values, strict=True):
            local(parameter).copy_(value)
