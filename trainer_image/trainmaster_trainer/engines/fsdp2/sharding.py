"""Shards a model from outside. Parameter names stay as they are."""

import contextlib
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from trainmaster_trainer.adapters.base import PROMPTS
from trainmaster_trainer.engines.fsdp2.outputs import Root
from trainmaster_trainer.models.anatomy import find_blocks, towers


def shard(root: Root, mesh: DeviceMesh, dtype: torch.dtype, keep_gathered: bool) -> None:
    # Inputs keep their format: RoPE's tables lose too much in a short one.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    # With one shard FSDP would still copy each weight to use it, and each gradient to reduce it.
    is_plain = dist.get_world_size() == 1 and dtype == torch.float32
    in_place = {value for value in root.parameters() if mesh.shape[-1] == 1 and (is_plain or not value.requires_grad)}
    wrap = partial(fully_shard, mesh=mesh, mp_policy=policy, ignored_params=in_place)
    for block in find_blocks(root.model):
        wrap(block, reshard_after_forward=not keep_gathered)
    # Towers are groups by themselves, so that no micro-batch gathers them.
    for tower in (root.model.get_submodule(name) for name in towers(root.model) if name != PROMPTS):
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
