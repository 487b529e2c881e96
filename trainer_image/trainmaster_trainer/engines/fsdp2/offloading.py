"""What `activationCheckpointing: offloaded` adds to full recomputation."""

import inspect
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from trainmaster.planning.activations import MLP_CHUNKS
from trainmaster_trainer.engines.fsdp2.routing import forward_of
from trainmaster_trainer.models.anatomy import is_experts

FEWEST_CHUNKED_TOKENS = 1024


def with_input_on_host(forward: Callable[..., Any], hidden: torch.Tensor, *others: Any, **named: Any) -> Any:
    """For a recomputed block. torch's save_on_cpu would also move the weights that compiled code saves."""
    address, device = hidden.data_ptr(), hidden.device

    def pack(tensor: torch.Tensor) -> tuple[torch.Tensor, bool]:
        if type(tensor) is not torch.Tensor or tensor.data_ptr() != address:
            return tensor.detach(), False
        copy = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
        return copy.copy_(tensor, non_blocking=True), True

    def unpack(packed: tuple[torch.Tensor, bool]) -> torch.Tensor:
        return packed[0].to(device, non_blocking=True) if packed[1] else packed[0]

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return forward(hidden, *others, **named)


def _in_chunks(forward: Callable[..., torch.Tensor], hidden: torch.Tensor) -> torch.Tensor:
    if (tokens := hidden.shape[1]) < FEWEST_CHUNKED_TOKENS:
        return forward(hidden)
    # The compiler recomputes each chunk only when its gradient is due. Without it, that must be asked for.
    run = forward if torch.compiler.is_compiling() else partial(checkpoint, forward, use_reentrant=False)
    bounds = [tokens * number // MLP_CHUNKS for number in range(MLP_CHUNKS + 1)]
    return torch.cat([run(hidden[:, start:end]) for start, end in itertools.pairwise(bounds)], dim=1)


def chunk_mlp(block: torch.nn.Module) -> None:
    """Its inside is the widest of a block's activations. Experts are left alone: each chunk would need a route."""
    mlp = getattr(block, "mlp", None)
    if mlp and not any(map(is_experts, mlp.modules())) and len(inspect.signature(type(mlp).forward).parameters) == 2:
        mlp.forward = partial(_in_chunks, forward_of(mlp))
