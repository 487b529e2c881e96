"""The forward pass of a layer's experts. transformers' own has no place for an adapter's products."""

from collections.abc import Callable
from typing import Any

import torch
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, _unsort, _weighted_sum

from trainmaster_trainer.models.grouped import grouped_product

GROUPED_EXPERTS = "trainmaster_grouped"
# Takes the name of the experts' matrices, the rows sorted by expert, and where each expert's rows end.
Projection = Callable[[str, torch.Tensor, torch.Tensor], torch.Tensor]


def project(experts: Any, weights: torch.Tensor, rows: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    return grouped_product(rows.to(weights.dtype), weights if experts.is_transposed else weights.mT, ends)


def run_experts(
    experts: Any,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
    projection: Projection | None = None,
) -> torch.Tensor:
    chosen, order = top_k_index.flatten().sort()
    numbers = torch.arange(experts.num_experts, device=chosen.device)
    ends = torch.searchsorted(chosen, numbers, right=True, out_int32=True)

    def linear(name: str, rows: torch.Tensor) -> torch.Tensor:
        output = projection(name, rows, ends) if projection else project(experts, getattr(experts, name), rows, ends)
        return output + getattr(experts, f"{name}_bias")[chosen] if experts.has_bias else output

    rows = hidden_states[order // top_k_index.shape[-1]]
    if experts.has_gate:
        rows = linear("down_proj", experts._apply_gate(linear("gate_up_proj", rows)))
    else:
        rows = linear("down_proj", experts.act_fn(linear("up_proj", rows)))
    if experts.has_post_expert_norm:
        rows = experts._apply_post_expert_norm(rows.to(hidden_states.dtype), chosen)
    by_token = _unsort(rows, order).view(hidden_states.shape[0], top_k_index.shape[-1], -1)
    return _weighted_sum(by_token, top_k_weights.reshape(by_token.shape[:2])).to(hidden_states.dtype)


ALL_EXPERTS_FUNCTIONS.register(GROUPED_EXPERTS, run_experts)
