"""Loads a Hugging Face model to write answers with, whole on each rank or sharded over all."""

from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from trainmaster_trainer.adapters.base import Adapter
from trainmaster_trainer.engines.fsdp2.loading import build_buffers, materialize
from trainmaster_trainer.models.anatomy import find_blocks
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.models.weights import InitialWeights


def without_weights(model: ModelDescription, adapter: Adapter | None, dtype: torch.dtype, device: torch.device) -> Any:
    module = model.skeleton(dtype).requires_grad_(False)
    build_buffers(module, device)
    if adapter:
        adapter.attach(module)
    for parameter in module.parameters():
        if parameter.is_floating_point():  # and not quantized
            parameter.data = parameter.data.to(dtype)
    return module.eval()


def load_for_inference(
    model: ModelDescription,
    weights: InitialWeights,
    adapter: Adapter | None,
    dtype: torch.dtype,
    device: torch.device,
    shards: int = 1,
) -> Any:
    module = without_weights(model, adapter, dtype, device)
    if shards > 1:
        mesh = init_device_mesh(device.type, (shards,))
        for part in (*find_blocks(module), module):
            fully_shard(part, mesh=mesh)
    materialize(module, weights, adapter, device)
    return module
