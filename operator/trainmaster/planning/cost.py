"""What a whole run will take: steps, tokens, GPU hours and money."""

import math
from dataclasses import dataclass, replace

from trainmaster.api.placement import Gpu
from trainmaster.api.report import Plan
from trainmaster.api.site import ClusterDefaults
from trainmaster.api.spec import Spec
from trainmaster.api.status import Cost
from trainmaster.api.units import format_duration, seconds
from trainmaster.planning.gpus import Card
from trainmaster.planning.speed import with_rollouts
from trainmaster.planning.workload import Choice, Workload

_MOST = 2**62  # that status can hold


@dataclass(frozen=True)
class RowTotals:
    """What a run draws from its rows."""

    epoch_examples: int
    examples: int
    tokens: int  # under GRPO, of the prompts
    is_exact: bool
    shared: float  # the share of those tokens that lies in shared prefixes


def examples_of(spec: Spec, epoch_examples: int) -> int:
    training = spec.training
    return (training.max_steps or 0) * training.global_batch_size or (training.epochs or 1) * epoch_examples


def add_totals(plan: Plan, spec: Spec, totals: RowTotals | None) -> None:
    plan.steps = spec.training.max_steps
    if totals:
        plan.examples, plan.epoch_examples = min(totals.examples, _MOST), totals.epoch_examples
        plan.steps = math.ceil(totals.examples / spec.training.global_batch_size)
    if totals and not spec.grpo:
        plan.tokens, plan.tokens_exact = min(totals.tokens, _MOST), totals.is_exact


def add_time(plan: Plan, work: Workload, choice: Choice, card: Card, totals: RowTotals | None) -> None:
    spec, steps = work.spec, float(plan.steps or 0)
    if totals:
        computed = totals.tokens / totals.examples * (1 - totals.shared * bool(plan.share_prefixes))
        work = replace(work, typical_length=max(1, round(computed / spec.kind.examples_per_row + spec.new_tokens / 2)))
        steps = totals.examples / spec.training.global_batch_size
    if steps:
        set_time(plan, steps * with_rollouts(work, choice, card))


def set_time(plan: Plan, duration: float) -> None:
    plan.estimated_time, plan.gpu_hours = format_duration(duration), _rounded(duration * plan.gpus / 3600)


def _rounded(value: float) -> float:
    """A short job must not seem free."""
    return round(value, 2) if value >= 0.1 else float(f"{value:.2g}")


def for_edited_length(plan: Plan, spec: Spec) -> Plan:
    """An edit of maxSteps or epochs needs no new preparation, so the prepared totals are scaled."""
    if not (plan.examples and plan.epoch_examples) or examples_of(spec, plan.epoch_examples) == plan.examples:
        return plan
    examples, edited = examples_of(spec, plan.epoch_examples), plan.model_copy()
    ratio = examples / plan.examples
    tokens = round((plan.tokens or 0) * ratio)
    add_totals(edited, spec, RowTotals(plan.epoch_examples, examples, tokens, is_exact=False, shared=0))
    if plan.estimated_time:
        set_time(edited, duration_of(plan) * ratio)
    return edited


def duration_of(plan: Plan) -> float:
    """`estimated_time` has only its two largest units."""
    return plan.gpu_hours * 3600 / plan.gpus if plan.gpu_hours and plan.gpus else seconds(plan.estimated_time or "")


def cost_at(site: ClusterDefaults, gpu: Gpu | None, plan: Plan | None) -> Cost | None:
    price = site.price_of(gpu)
    return None if price is None else priced(Cost(currency=site.currency, gpu_hour=price), plan)


def priced(cost: Cost, plan: Plan | None, runs: float = 1) -> Cost:
    hours = runs * plan.gpu_hours if plan and plan.gpu_hours is not None else None
    return cost.model_copy(update={"estimated": None if hours is None else _rounded(min(hours, 1e15) * cost.gpu_hour)})
