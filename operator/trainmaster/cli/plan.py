"""`trainmaster plan`."""

import json
import math
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from trainmaster.api.base import Json
from trainmaster.api.inputs import Model
from trainmaster.api.locations import Location
from trainmaster.api.placement import Gpu
from trainmaster.api.reasons import Failure
from trainmaster.api.report import Plan
from trainmaster.api.site import ClusterDefaults
from trainmaster.api.spec import Spec
from trainmaster.api.status import Cost
from trainmaster.api.trials import trials_of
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
    printable,
    read_job,
    read_sites,
    read_volumes,
    require_extra,
)
from trainmaster.cli.plan_text import show_plan, show_suggestions
from trainmaster.cli.tools import call_tool, load_tool
from trainmaster.planning.advice import fewest_gpus, refusal
from trainmaster.planning.cost import cost_at, duration_of, set_time
from trainmaster.planning.gpus import CARDS
from trainmaster.planning.plan import Planner
from trainmaster.planning.shapes import Shape
from trainmaster.planning.sweeps import plan_trials, whole_runs
from trainmaster.planning.verdict import Verdict
from trainmaster.reconcile.attempts import spec_on_devices
from trainmaster.rendering.namespace import Namespace

app = typer.Typer()


def _at_hand(location: str, volumes: dict[str, str]) -> Path | None:
    parsed = Location.parse(location)
    folder = {"": ".", "pvc": volumes.get(parsed.root)}.get(parsed.scheme)
    return None if folder is None else Path(folder, Path(parsed.path).expanduser())


def _stored_shape(model: Model, volumes: dict[str, str]) -> Shape | None:
    """From config.json, if the model is in a folder that is at hand. The trainer measures what has no formula."""
    folder = _at_hand(model.source or "hf://none", volumes)
    if folder is None or not (file := folder / "config.json").is_file():
        return None
    try:
        shape = Shape.of(dict(json.loads(file.read_bytes())), model.config)
        if (shape and shape.understood) or not find_spec("transformers"):
            return shape
        return load_tool("measure")(model, file.parent)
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


def _is_prepared(spec: Spec, volumes: dict[str, str]) -> bool:
    return bool(
        (folder := _at_hand(spec.output.location, volumes))
        and all((folder / name).is_dir() for name in ("cache", "writers"))
    )


def _planner_if_readable(spec: Spec, folders: dict[str, str], prepared: str) -> Planner | None:
    """Nobody has asked for the rows, so a plan without them will do."""
    if not find_spec("transformers"):
        return None
    require_extra("trainer", "torch")
    try:
        return load_tool("count")(spec, folders, prepared)
    except (Failure, OSError) as error:
        typer.echo(printable(f"Planned without the rows. {error}"), err=True)
        return None


def _suggestions(planner: Planner, site: ClusterDefaults, runs: float) -> list[tuple[str, Plan, Cost | None]]:
    """The cheapest first, then those without a price."""
    options: list[tuple[str, Plan, Cost | None]] = []
    for kind in CARDS:
        if found := fewest_gpus(planner, kind):
            if (plan := found.verdict().plan).estimated_time:
                set_time(plan, runs * duration_of(plan))
            options.append((kind, plan, cost_at(site, Gpu(type=kind), plan)))
    return sorted(
        options, key=lambda each: each[2].estimated if each[2] and each[2].estimated is not None else math.inf
    )


def _as_json(plan: Plan, cost: Cost | None) -> Json:
    return plan.to_json() | ({"cost": cost.to_json()} if cost else {})


@app.command()
def plan(
    file: File,
    settings: Settings = None,
    volumes: Volumes = None,
    suggest: Annotated[
        bool, typer.Option("--suggest", help="List the fewest GPUs of each type that fit, the cheapest first.")
    ] = False,
    rows: Annotated[
        bool | None,
        typer.Option("--rows/--no-rows", help="Count the real rows. Default: if the output is here and prepared."),
    ] = None,
    style: Format = Style.text,
    values: Values = None,
    name: JobName = None,
) -> None:
    """Check a job, choose its layout and estimate its cost. Exits with 1 if it does not fit."""
    job, folders = read_job(file, settings, name, by_shape=True), read_volumes(volumes, [])
    site, planned = read_sites(values).of(job.metadata.namespace), list[tuple[Planner, Verdict]]()
    prepared = job.spec.output.location if _is_prepared(job.spec, folders) else None
    has_rows = job.spec.kind.trains and not job.spec.data.mock

    def plan_one(spec: Spec) -> Verdict:
        planner = None
        if has_rows and rows:
            planner = call_tool("count", spec, folders, prepared)
        elif has_rows and prepared and rows is None:
            planner = _planner_if_readable(spec, folders, prepared)
        planner = planner or _planner_at_hand(spec, folders)
        planned.append((planner, planner.verdict()))
        return planned[-1][1]

    try:
        spec = spec_on_devices(job.spec, Namespace(site))
        verdict = plan_trials(spec, plan_one)
    except Failure as failure:
        fail(failure.message, INVALID)
    planner = next(each for each, own in planned if own.plan.memory_bytes == verdict.plan.memory_bytes)
    problem = None if verdict.fits else refusal(planner, verdict).message
    cost = cost_at(site, job.spec.resources.gpu, verdict.plan)
    options = _suggestions(planner, site, whole_runs(spec)) if suggest and verdict.plan.memory_bytes else []

    if style is Style.json:
        answer = _as_json(verdict.plan, cost) | {"fits": verdict.fits, "warnings": verdict.warnings}
        answer |= {"message": problem} if problem else {}
        answer |= {"suggestions": [{"type": each[0]} | _as_json(*each[1:]) for each in options]} if suggest else {}
        typer.echo(json.dumps(answer, indent=2))
    else:
        if trials := trials_of(spec):
            typer.echo(f"Sweep        {len(trials)} trials. Memory is the heaviest one's; the rest is for all")
        show_plan(planner, verdict.plan, cost)
        show_suggestions(options)
        for line in (*(f"Warning: {text}" for text in verdict.warnings), *filter(None, [problem])):
            typer.echo(line)
    raise typer.Exit(0 if verdict.fits else 1)
