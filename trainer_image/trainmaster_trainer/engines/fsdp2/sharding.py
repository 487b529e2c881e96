"""Shards a model from outside. Parameter names stay as they are."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from trainmaster_trainer.adapters.base import PROMPTS
from trainmaster_trainer.engines.fsdp2.outputs import Root


def find_blocks(model: Any) -> list[torch.nn.Module]:
    """The members of the outermost lists of modules, which is where every architecture keeps its layers."""
    lists: dict[str, torch.nn.ModuleList] = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.ModuleList) and not any(name.startswith(f"{outer}.") for outer in lists):
            lists[name] = module
    return [block for blocks in lists.values() for block in blocks if any(block.children())]


def shard(root: Root, mesh: DeviceMesh, dtype: torch.dtype, keep_gathered: bool) -> None:
    # Inputs keep their format: RoPE's tables lose too much in a short one.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for block in find_blocks(root.model):
        fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=not keep_gathered)
    if prompts := getattr(root.model, PROMPTS, None):
        fully_shard(prompts, mesh=mesh, reshard_after_forward=False)  # in fp32, as they are exported
    # Embeddings and head share the root's group, which keeps them tied.
    fully_shard(root, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
