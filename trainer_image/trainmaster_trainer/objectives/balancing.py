"""Adds to any objective a mixture of experts' balancing loss, and the experts' loads."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol, cast

import numpy as np
import torch

from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster_trainer.data.batches import MicroBatch
from trainmaster_trainer.data.examples import GroupSize
from trainmaster_trainer.models.anatomy import expert_modules
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.objectives.base import Batch, Counts, Factors, ModelOutputs, Objective, Step, as_sums

_USUAL_WEIGHT = 0.001  # as in the configs of Mixtral and Qwen


class RoutedOutputs(Protocol):
    def routing(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """For each layer with experts: each token's chosen ones, and if the loss is on, the router's logits."""

    def sum_by_example(self, members: torch.Tensor, per_token: Iterable[torch.Tensor]) -> torch.Tensor:
        """Of values that follow from `routing`. `members` has a row for each example, with a 1 at its tokens."""


def with_balancing(spec: Spec, model: ModelDescription) -> ModelDescription:
    """Random routers soon send all tokens to a few experts, so from random weights the loss is on by default."""
    config, skeleton = model.text_config, model.skeleton()
    has_experts, stated = bool(expert_modules(skeleton)), spec.model.config | spec.model.config.get("text_config", {})
    weight = model.balancing_weight
    if not (spec.model.pretrained or "output_router_logits" in stated):
        weight = getattr(config, "router_aux_loss_coef", None) or _USUAL_WEIGHT * has_experts
        weight *= stated.get("router_aux_loss_coef") != 0
    if weight and not (has_experts and "router_logits" in (skeleton.get_decoder()._can_record_outputs or {})):
        raise Failure(
            Reason.UNSUPPORTED_MODEL,
            "spec.model: its experts need a balancing loss, and transformers does not show this model's routing. "
            "To train without one, set model.config: {output_router_logits: false}.",
        )
    return replace(model, balancing_weight=weight) if weight != model.balancing_weight else model


def with_routing(objective: Objective, model: ModelDescription) -> Objective:
    experts = list(expert_modules(model.skeleton()).values())
    return Balanced(objective, model.balancing_weight, len(experts), experts[0].num_experts) if experts else objective


@dataclass
class Balanced(Objective):
    """The loss is a product of two means over tokens. They are taken within each example, so no batching changes it."""

    inner: Objective
    weight: float
    layers: int
    experts: int

    def __post_init__(self) -> None:
        self.width = self.inner.width + 1 + self.layers * self.experts
        self.temperature, self.needs_initial_weights = self.inner.temperature, self.inner.needs_initial_weights
        self.reads_ahead = self.inner.reads_ahead

    def begin(self, step: Step | None) -> None:
        self.inner.begin(step)

    @property
    def unwrapped(self) -> Objective:
        return self.inner

    def counts(self, group: GroupSize) -> Counts:
        return self.inner.counts(group) | {"routedTokens": sum(size.tokens for size in group)}

    def loss(self, outputs: ModelOutputs, batch: Batch, factors: Factors) -> tuple[torch.Tensor, torch.Tensor]:
        routed, rows = cast(RoutedOutputs, outputs), cast(MicroBatch, batch)
        choices, logits = routed.routing()
        loss, sums = self.inner.loss(outputs, batch, factors)
        paths = rows.example_places()  # padding is in none, and a shared token in several
        members = np.zeros((len(paths), rows.tokens.numel()), np.float32)
        for row, path in zip(members, paths, strict=True):
            row[path] = 1
        owns = torch.from_numpy(members).to(loss.device, non_blocking=True)
        marks = (owns.new_zeros(len(each), self.experts).scatter_(1, each, 1.0) for each in choices)
        chosen = routed.sum_by_example(owns, marks)
        balance = owns.new_zeros(())  # each example's loss, times its tokens
        if logits:
            mean = torch.stack([each.float().softmax(dim=-1) for each in logits]).mean(dim=0)
            likely = routed.sum_by_example(owns, [mean])[0]
            balance = self.experts * ((chosen.mean(dim=0) * likely).sum(dim=1) / owns.sum(dim=1)).sum()
        return loss + self.weight * factors["routedTokens"] * balance, as_sums(sums, balance, chosen.sum(dim=1))

    def metrics(self, sums: list[float], counts: Counts) -> dict[str, Any]:
        found: dict[str, Any] = self.inner.metrics(sums[: self.inner.width], counts)
        balance, *chosen = sums[self.inner.width :]
        if self.weight:
            found["balancingLoss"] = balance / counts["routedTokens"]
            found["loss"] += self.weight * found["balancingLoss"]
        loads = np.reshape(chosen, (self.layers, self.experts))
        shares = loads / loads.sum(axis=1, keepdims=True).clip(1)
        return found | {
            "expertLoad": shares.mean(axis=0).round(5).tolist(),
            "maxExpertLoad": float(shares.max() * self.experts),
        }
