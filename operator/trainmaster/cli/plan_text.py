"""A plan in words."""

import typer

from trainmaster.api.report import Plan
from trainmaster.api.status import Cost
from trainmaster.api.units import format_bytes
from trainmaster.planning.plan import Planner

_BAR_WIDTH = 40
_COLOURS = ("blue", "cyan", "magenta", "green", "yellow", "bright_blue", "bright_magenta", "white")


def _layout(plan: Plan) -> str:
    degrees = {"tensor": plan.tensor, "pipeline": plan.pipeline, "context": plan.context}
    degrees |= {"expert": plan.expert, "replicate": plan.replicate}
    parts = [plan.engine, f"data {plan.data_parallel}", *(f"{name} {n}" for name, n in degrees.items() if n > 1)]
    parts += [f"micro-batch {plan.micro_batch_size}", f"recomputation {plan.activation_checkpointing}"]
    return ", ".join([*parts, *(["kept gathered"] if plan.keep_gathered else []), plan.precision])


def describe_plan(plan: Plan) -> str:
    available = f" of {plan.memory_available}" if plan.memory_available else ""
    return f"Plan: {_layout(plan)}" + (
        f"; {plan.memory_per_gpu}{available} for each rank" if plan.memory_per_gpu else ""
    )


def show_plan(planner: Planner, plan: Plan, cost: Cost | None) -> None:
    spec = planner.spec
    typer.echo(f"Layout       {_layout(plan)}\n             {plan.why}")
    typer.echo(f"Prefixes     {'computed once' if plan.share_prefixes else f'not shared: {plan.why_not_shared}'}")
    if (rollouts := plan.rollouts) and rollouts.rows_at_once:
        typer.echo(f"Rollouts     by the trainer, {rollouts.rows_at_once} rows at once on each rank")
    elif rollouts:
        need = f", which each need {rollouts.memory_per_gpu}" if rollouts.memory_per_gpu else ""
        typer.echo(f"Rollouts     by vLLM, tensor {rollouts.tensor}, on {rollouts.gpus} of the GPUs{need}")
    if run := describe_run(plan):
        typer.echo(f"Run          {run}")
    if not plan.memory_bytes:
        return
    typer.echo(f"Model        {plan.parameters:,} parameters, of which {plan.trained_parameters:,} are trained")
    parts = plan.memory_bytes.model_dump()
    full = max(sum(parts.values()), planner.hardware.memory or 0)
    available = f" of {plan.memory_available}" if plan.memory_available else ""
    typer.echo(f"Memory       {plan.memory_per_gpu}{available} for each rank, at sequence length {planner.length}")
    before = 0
    for (name, size), colour in zip(parts.items(), _COLOURS, strict=True):
        start, end = (round(_BAR_WIDTH * edge / full) for edge in (before, before + size))
        bar = "\u00b7" * start + typer.style("\u2588" * (end - start), fg=colour) + "\u00b7" * (_BAR_WIDTH - end)
        typer.echo(f"  {name:<12} {bar} {format_bytes(size):>8}")
        before += size
    if plan.reserved_bytes:
        typer.echo(f"Reserved     {format_bytes(plan.reserved_bytes)}, with the allocator's cache")
    if plan.estimated_time:
        typer.echo(f"Time         {describe_time(plan, cost)}{'' if planner.totals else ', if all examples are full'}")
    elif spec.kind.trains:
        needs = {"resources.gpu.type": planner.hardware.card, "the rows: add --rows": plan.steps}
        typer.echo(f"Time         not estimated. That needs {', and '.join(name for name in needs if not needs[name])}")
    if plan.checkpoint_size:
        verdict = "within" if plan.save_fits_grace_period else "longer than"
        grace = f"{verdict} the grace period of {spec.run_policy.grace_period}"
        typer.echo(f"Checkpoint   {plan.checkpoint_size}; at 500 MB/s a node it takes {plan.save_time}, {grace}")
    pinned = f", of which {plan.pinned_memory} pinned" if plan.pinned_memory else ""
    typer.echo(f"Disk         {plan.disk} in the output\nHost memory  {plan.host_memory} for each node{pinned}")


def describe_run(plan: Plan) -> str:
    tokens = f", {'' if plan.tokens_exact else 'about '}{plan.tokens:,} tokens" if plan.tokens else ""
    return f"{plan.steps:,} step{'s' * (plan.steps > 1)}{tokens}" if plan.steps else ""


def _money(cost: Cost | None) -> str:
    if cost is None or cost.estimated is None:
        return ""
    return f"{cost.estimated:,.2f} {cost.currency}" if cost.estimated >= 0.01 else f"under 0.01 {cost.currency}"


def describe_time(plan: Plan, cost: Cost | None) -> str:
    parts = (f"roughly {plan.estimated_time}", f"{plan.gpu_hours:,g} GPU-hours", _money(cost))
    return ", ".join(filter(None, parts)) if plan.estimated_time else ""


def show_suggestions(options: list[tuple[str, Plan, Cost | None]]) -> None:
    width = max((len(_money(cost)) for _, _, cost in options), default=0)
    for number, (kind, plan, cost) in enumerate(options):
        time = f"{plan.estimated_time:>7} {plan.gpu_hours:>9,g} GPU-hours  " if plan.estimated_time else ""
        money = f"{_money(cost):>{width}}  " if width else ""
        title = "" if number else "Fewest GPUs"
        typer.echo(f"{title:<11} {plan.gpus:>4} {kind:<12} {plan.memory_per_gpu:>8}  {time}{money}{_layout(plan)}")
