"""Fills a model on the meta device. Of a sharded model's pretrained weights each rank keeps only its own shards."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.core_model_loading import DtensorShardOperation, _dtensor_from_local_like

from trainmaster_trainer.adapters.base import Adapter, Tensors, plain_name
from trainmaster_trainer.models.weights import InitialWeights, assign, tied_groups
from trainmaster_trainer.runtime import liveness


def build_buffers(model: Any, device: torch.device) -> None:
    """Buffers such as RoPE's frequencies are in no weights file. Parameters must still be on the meta device."""
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        assign(model, name, torch.zeros_like(buffer, device=device))
    model.initialize_weights()


@torch.no_grad()
def materialize(
    model: Any,
    weights: InitialWeights | None,
    adapter: Adapter | None,
    device: torch.device,
    kept: Tensors | None = None,
) -> None:
    """Without weights it only allocates, for a checkpoint to be loaded into. `kept`: frozen weights to use again."""
    for names in tied_groups(model):
        meta, plain = model.get_parameter(names[0]), plain_name(names[0])
        value = kept.pop(plain, None) if kept else None
        if value is None or meta.requires_grad or _form(value) != _form(meta):
            value = (
                first_value(names[0], meta, weights, adapter, device)
                if weights
                else torch.empty_like(meta, device=device)
            )
        parameter = torch.nn.Parameter(value.detach(), meta.requires_grad)
        if kept is not None and weights and not meta.requires_grad and weights.stored(plain):
            kept[plain] = parameter
        for name in names:
            assign(model, name, parameter)
        liveness.tick()
    for name, buffer in model.named_buffers() if weights else ():
        if weights and (stored := weights.stored(plain_name(name))):
            buffer.copy_(stored[...])


def _form(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.dtype, isinstance(tensor, DTensor) and (tensor.device_mesh, tensor.placements)


def first_value(
    name: str, meta: torch.Tensor, weights: InitialWeights, adapter: Adapter | None, device: torch.device
) -> torch.Tensor:
    own = {"device": device, "dtype": meta.dtype, "copy": True, "memory_format": torch.contiguous_format}
    if adapter and (meta.requires_grad or plain_name(name) in adapter.quantized):
        whole = adapter.first_value(name, meta.shape, weights)
    elif not (stored := weights.stored(plain_name(name))):
        whole = weights.whole(plain_name(name))
    elif isinstance(meta, DTensor):
        return _dtensor_from_local_like(DtensorShardOperation(meta).shard_tensor(stored).to(**own), meta)
    else:
        whole = stored[...]
    if not isinstance(meta, DTensor):
        return whole.to(**own)  # type: ignore[call-overload]
    return distribute_tensor(
        whole.to(device, meta.dtype), meta.device_mesh, meta.placements, src_data_rank=None
    ).clone()
