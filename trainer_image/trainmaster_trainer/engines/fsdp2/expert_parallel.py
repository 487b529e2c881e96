"""Gives each rank of an expert group its share of every layer's experts. Their biases and adapters stay whole."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from trainmaster_trainer.models.expert_exchange import ExpertGroup


def split_experts(modules: Collection[Any], mesh: DeviceMesh) -> set[torch.nn.Parameter]:
    """Comes after any adapter. Returns the parameters that it has split."""
    group, split = ExpertGroup(mesh.get_group().group_name, mesh.size(), mesh.get_local_rank()), set()
    for module in modules:
        module.expert_group = group
        for name, whole in list(module.named_parameters(recurse=False)):
            if whole.ndim == 3 or whole.dtype == torch.uint8:  # quantized experts lie one after the other
                own = distribute_tensor(whole.detach(), mesh, [Shard(0)], src_data_rank=None)
                setattr(module, name, torch.nn.Parameter(own, whole.requires_grad))
                split.add(getattr(module, name))
    return split


def placing_experts(split: set[torch.nn.Parameter], mesh: DeviceMesh) -> Callable[[Any], Any]:
    """Tells FSDP to shard them only over the ranks that have the same experts, within their block's own unit."""
    from torch.distributed.fsdp._fully_shard._fsdp_common import ShardPlacementResult
    from torch.distributed.fsdp._fully_shard._fsdp_init import _get_mesh_info

    info: Any = _get_mesh_info(mesh)

    def placement(parameter: Any) -> Any:
        if parameter not in split:
            return None
        # A rank may have fewer experts than there are ranks to shard them over.
        sizes, shards = parameter.to_local().shape, mesh.shape[-1]
        return ShardPlacementResult(Shard(int(len(sizes) > 1 and sizes[0] % shards > sizes[1] % shards == 0)), info)

    return placement


def can_split_experts() -> bool:
    """Older releases of torch shard all of a block's parameters over the same ranks."""
    from torch.distributed.fsdp._fully_shard import _fsdp_common

    return hasattr(_fsdp_common, "ShardPlacementResult")
