"""`trainmaster plan`."""

import json
from dataclasses import replace
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from trainmaster.api.inputs import Model
from trainmaster.api.locations import Location
from trainmaster.api.reasons import Failure
from trainmaster.api.report import Plan
from trainmaster.api.spec import Spec
from trainmaster.api.trials import trials_of
from trainmaster.api.units import format_bytes
from trainmaster.cli.arguments import (
    INVALID,
    File,
    Format,
    JobName,
    Settings,
    Style,
    Values,
    Volumes,
    fail,
    read_job,
    read_sites,
    read_volumes,
)
from trainmaster.planning.advice import fewest_gpus, refusal
from trainmaster.planning.gpus import CARDS
from trainmaster.planning.plan import Planner
from trainmaster.planning.shapes import Shape
from trainmaster.planning.sweeps import plan_trials
from trainmaster.planning.verdict import Verdict
from trainmaster.reconcile.attempts import spec_on_devices
from trainmaster.rendering.namespace import Namespace

app = typer.Typer()
_BAR_WIDTH = 40
_COLOURS = ("blue", "cyan", "magenta", "green", "yellow", "bright_blue", "bright_magenta", "white")


def _stored_shape(model: Model, volumes: dict[str, str]) -> Shape | None:
    """From config.json, if the model is in a folder that is at hand. The trainer measures what has no formula."""
    source = Location.parse(model.source or "hf://none")
    folder = {"": ".", "pvc": volumes.get(source.root)}.get(source.scheme)
    if folder is None or not (file := Path(folder, Path(source.path).expanduser(), "config.json")).is_file():
        return None
    try:
        shape = Shape.of(dict(json.loads(file.read_bytes())), model.config)
        if (shape and shape.understood) or not find_spec("transformers"):
            return shape
        return entry_points(group="trainmaster.tools")["measure"].load()(model, file.parent)
    except (OSError, ValueError, TypeError) as error:
        fail(f"spec.model.source: {file} cannot be read as a config ({error}).", INVALID)
    except Failure as failure:
        fail(failure.message, INVALID)


def _planner_at_hand(spec: Spec, folders: dict[str, str]) -> Planner:
    planner = Planner.of(spec)
    teacher = _stored_shape(Model(source=spec.resident_model.source), folders) if spec.resident_model else None
    return replace(
        planner, shape=_stored_shape(spec.model, folders) or planner.shape, teacher=teacher or planner.teacher
    )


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


def _show(planner: Planner, plan: Plan) -> None:
    spec = planner.spec
    typer.echo(f"Layout       {_layout(plan)}\n             {plan.why}")
    typer.echo(f"Prefixes     {'computed once' if plan.share_prefixes else f'not shared: {plan.why_not_shared}'}")
    if (rollouts := plan.rollouts) and rollouts.rows_at_once:
        typer.echo(f"Rollouts     by the trainer, {rollouts.rows_at_once} rows at once on each rank")
    elif rollouts:
        need = f", which each need {rollouts.memory_per_gpu}" if rollouts.memory_per_gpu else ""
        typer.echo(f"Rollouts     by vLLM, tensor {rollouts.tensor}, on {rollouts.gpus} of the GPUs{need}")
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
        typer.echo(
            f"Time         roughly {plan.estimated_time}, {plan.gpu_hours:,g} GPU-hours, if all examples are full"
        )
    else:
        typer.echo("Time         not estimated: that needs resources.gpu.type and training.maxSteps")
    if plan.checkpoint_size:
        verdict = "within" if plan.save_fits_grace_period else "longer than"
        grace = f"{verdict} the grace period of {spec.run_policy.grace_period}"
        typer.echo(f"Checkpoint   {plan.checkpoint_size}; at 500 MB/s a node it takes {plan.save_time}, {grace}")
    pinned = f", of which {plan.pinned_memory} pinned" if plan.pinned_memory else ""
    typer.echo(f"Disk         {plan.disk} in the output\nHost memory  {plan.host_memory} for each node{pinned}")


@app.command()
def plan(
    file: File,
    settings: Settings = None,
    volumes: Volumes = None,
    suggest: Annotated[bool, typer.Option("--suggest", help="List the fewest GPUs of each type that fit.")] = False,
    style: Format = Style.text,
    values: Values = None,
    name: JobName = None,
) -> None:
    """Check a job and choose its layout, offline. Exits with 1 if it does not fit."""
    job, folders = read_job(file, settings, name, by_shape=True), read_volumes(volumes, [])
    planned: list[tuple[Planner, Verdict]] = []

    def plan_one(spec: Spec) -> Verdict:
        planner = _planner_at_hand(spec, folders)
        planned.append((planner, planner.verdict()))
        return planned[-1][1]

    try:
        spec = spec_on_devices(job.spec, Namespace(read_sites(values).of(job.metadata.namespace)))
        verdict = plan_trials(spec, plan_one)
    except Failure as failure:
        fail(failure.message, INVALID)
    planner = next(each for each, own in planned if own.plan.memory_bytes == verdict.plan.memory_bytes)
    problem = None if verdict.fits else refusal(planner, verdict).message
    kinds = CARDS if suggest and verdict.plan.memory_bytes else ()
    options = {kind: found.verdict().plan for kind in kinds if (found := fewest_gpus(planner, kind))}
    if style is Style.json:
        answer = verdict.plan.to_json() | {"fits": verdict.fits, "warnings": verdict.warnings}
        answer |= {"message": problem} if problem else {}
        answer |= (
            {"suggestions": [{"type": kind} | each.to_json() for kind, each in options.items()]} if suggest else {}
        )
        typer.echo(json.dumps(answer, indent=2))
    else:
        if trials := trials_of(spec):
            typer.echo(f"Sweep        {len(trials)} trials. Memory is the heaviest one's; time and disk are for all")
        _show(planner, verdict.plan)
        for number, (kind, each) in enumerate(options.items()):
            cost = f"{each.gpu_hours:>9,g} GPU-hours  " if each.gpu_hours is not None else ""
            title = "" if number else "Fewest GPUs"
            typer.echo(f"{title:<11} {each.gpus:>4} {kind:<10} {each.memory_per_gpu:>8}  {cost}{_layout(each)}")
        for line in (*(f"Warning: {text}" for text in verdict.warnings), *filter(None, [problem])):
            typer.echo(line)
    raise typer.Exit(0 if verdict.fits else 1)
