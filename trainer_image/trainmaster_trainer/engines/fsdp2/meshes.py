"""The groups of ranks that a layout needs. Ranks that exchange the most are neighbours, and so share a node."""

import functools
from dataclasses import dataclass

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from trainmaster.api.report import Plan


@functools.cache
def _mesh(device: str, _: object, **sizes: int) -> DeviceMesh:
    """Once for each process group, since its communicators hold GPU memory for good."""
    return init_device_mesh(device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def _for_fsdp(mesh: DeviceMesh) -> DeviceMesh:
    return mesh["replicate", "shard"] if mesh.shape[0] > 1 else mesh["shard"]


@dataclass(frozen=True)
class Meshes:
    weights: DeviceMesh  # what FSDP shards over. The ranks of a context group are among them
    tensor: DeviceMesh
    context: DeviceMesh | None
    expert: DeviceMesh | None
    expert_weights: DeviceMesh | None  # the ranks that have the same experts

    @classmethod
    def of(cls, plan: Plan, device: str) -> "Meshes":
        build, ranks = functools.partial(_mesh, device, dist.group.WORLD), dist.get_world_size()
        shards, context, expert, expert_weights = ranks // (plan.replicate * plan.tensor), None, None, None
        mesh = build(replicate=plan.replicate, shard=shards, tensor=plan.tensor)
        if plan.context > 1:
            context = build(data=plan.data_parallel, context=plan.context, tensor=plan.tensor)["context"]
        if plan.expert > 1:
            of_experts = build(replicate=plan.replicate, shard=shards // plan.expert, expert=plan.expert)
            expert, expert_weights = of_experts["expert"], _for_fsdp(of_experts)
        return cls(_for_fsdp(mesh), mesh["tensor"], context, expert, expert_weights)
