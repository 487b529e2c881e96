"""Splits each block's matrices over the ranks of a tensor group. Embeddings, norms and the head stay whole."""

import re
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

_COLUMNS = re.compile(r"\.(q_proj|k_proj|v_proj|gate_proj|up_proj|query|key|value|intermediate\.dense|c_fc|c_attn)$")
_ROWS = re.compile(r"\.(o_proj|down_proj|output\.dense|c_proj)$")
# What attention modules reshape by.
_SIZES = ("split_size", "all_head_size", "num_attention_heads", "num_heads")


def split_tensors(model: Any, mesh: DeviceMesh) -> None:
    """Layers compute on their plain local shards. torch's own parallel styles cannot be compiled for any length."""
    owners = set()
    for name, module in list(model.named_modules()):
        for size in _SIZES:
            if size in vars(module):
                setattr(module, size, getattr(module, size) // mesh.size())
        if _COLUMNS.search(name):
            _split(module, mesh, by_columns=True)
            module.forward = partial(_columns, module, mesh, name.endswith("c_attn"))
            owners.add(model.get_submodule(name.rpartition(".")[0]))
        elif _ROWS.search(name):
            _split(module, mesh, by_columns=False)
            module.forward = partial(_rows, module, mesh)
    for owner in owners:
        owner.forward = partial(_with_shared_input, owner, mesh)


def _split(layer: Any, mesh: DeviceMesh, by_columns: bool) -> None:
    is_linear = isinstance(layer, torch.nn.Linear)  # or else GPT-2's Conv1D, whose weight is stored as (in, out)
    placements = {"weight": Shard(0 if by_columns == is_linear else 1), "bias": Shard(0) if by_columns else Replicate()}
    for name, placement in placements.items():
        if (whole := getattr(layer, name)) is not None:
            setattr(layer, name, torch.nn.Parameter(distribute_tensor(whole, mesh, [placement], src_data_rank=None)))
    layer.product = F.linear if is_linear else torch.matmul  # FP8 replaces it


def _with_shared_input(owner: Any, mesh: DeviceMesh, hidden_states: torch.Tensor, *others: Any, **named: Any) -> Any:
    """The ranks' gradients of the input are summed once, for all the layers that read it."""
    shared = DTensor.from_local(hidden_states, mesh, [Replicate()]).to_local(grad_placements=[Partial()])
    # The compiler tells bound methods apart by identity, and would make a graph for each block.
    return type(owner).forward(owner, shared, *others, **named)


def _columns(layer: Any, mesh: DeviceMesh, fused: bool, hidden: torch.Tensor) -> torch.Tensor:
    def own(tensor: DTensor) -> torch.Tensor:
        if not fused:
            return tensor.to_local()
        # Query, key and value lie side by side, and this rank needs its heads of each.
        whole = tensor.full_tensor(grad_placements=[Partial()])
        return whole.unflatten(-1, (3, mesh.size(), -1))[..., mesh.get_local_rank(), :].flatten(-2)

    output = layer.product(hidden, own(layer.weight))
    return output if layer.bias is None else output + own(layer.bias)


def _rows(layer: Any, mesh: DeviceMesh, hidden: torch.Tensor) -> torch.Tensor:
    output = DTensor.from_local(layer.product(hidden, layer.weight.to_local()), mesh, [Partial()]).full_tensor()
    return output if layer.bias is None else output + layer.bias.to_local()
