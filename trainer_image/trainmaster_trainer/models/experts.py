"""The forward pass of a layer's experts. transformers' own has no place for an adapter's products."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, _unsort, _weighted_sum

from trainmaster_trainer.models.expert_exchange import ExpertGroup, exchange_rows, plan_route
from trainmaster_trainer.models.grouped import grouped_product

GROUPED_EXPERTS = "trainmaster_grouped"
# Takes the name of the experts' matrices, the rows sorted by expert, and where each expert's rows end.
Projection = Callable[[str, torch.Tensor, torch.Tensor], torch.Tensor]


def own_weights(experts: Any, name: str) -> torch.Tensor:
    """Under expert parallelism, those of this rank's experts."""
    weights = getattr(experts, name)
    return weights.to_local() if isinstance(weights, DTensor) else weights


def own_experts(experts: Any) -> slice:
    group: ExpertGroup | None = getattr(experts, "expert_group", None)
    return group.own(experts.num_experts) if group else slice(0, experts.num_experts)


def project(experts: Any, weights: torch.Tensor, rows: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    return grouped_product(rows.to(weights.dtype), weights if experts.is_transposed else weights.mT, ends)


def _through_experts(
    experts: Any, rows: torch.Tensor, chosen: torch.Tensor, projection: Projection | None
) -> torch.Tensor:
    """`chosen` is sorted, and has each row's expert."""
    own, dtype = own_experts(experts), rows.dtype
    ends = torch.searchsorted(chosen, torch.arange(own.start, own.stop, device=rows.device), right=True, out_int32=True)

    def linear(name: str, rows: torch.Tensor) -> torch.Tensor:
        output = (
            projection(name, rows, ends) if projection else project(experts, own_weights(experts, name), rows, ends)
        )
        return output + getattr(experts, f"{name}_bias")[chosen] if experts.has_bias else output

    if experts.has_gate:
        rows = linear("down_proj", experts._apply_gate(linear("gate_up_proj", rows)))
    else:
        rows = linear("down_proj", experts.act_fn(linear("up_proj", rows)))
    return experts._apply_post_expert_norm(rows.to(dtype), chosen) if experts.has_post_expert_norm else rows


def run_experts(
    experts: Any,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
    projection: Projection | None = None,
) -> torch.Tensor:
    (chosen, order), top_k = top_k_index.flatten().sort(), top_k_index.shape[-1]
    if group := getattr(experts, "expert_group", None):
        traffic, places, arriving = plan_route(chosen, experts.num_experts, group.name)
        rows = exchange_rows(hidden_states, order, places, traffic, True, top_k, group.name)
        rows = _through_experts(experts, rows, arriving, projection)
        rows = exchange_rows(rows, places, order, traffic, False, 1, group.name)
    else:
        rows = _unsort(_through_experts(experts, hidden_states[order // top_k], chosen, projection), order)
    by_token = rows.view(hidden_states.shape[0], top_k, -1)
    return _weighted_sum(by_token, top_k_weights.reshape(by_token.shape[:2])).to(hidden_states.dtype)


ALL_EXPERTS_FUNCTIONS.register(GROUPED_EXPERTS, run_experts)
