"""Arguments that several commands share."""

import importlib.util
import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from trainmaster.api.documents import InvalidManifest
from trainmaster.api.job import TrainingJob
from trainmaster.api.manifest import load_jobs
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.site import Sites
from trainmaster.local.pipeline import in_order
from trainmaster.reconcile.sources import expected_job

INVALID = 2

File = Annotated[Path, typer.Argument(metavar="FILE", help="A TrainingJob manifest.", show_default=False)]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="PATH=VALUE",
        help="Change a field below spec, as in training.maxSteps=5. With NAME: before it, in that job alone.",
    ),
]
JobName = Annotated[str | None, typer.Option("--job", metavar="NAME", help="Which job, in a file of several.")]
Volumes = Annotated[
    list[str] | None,
    typer.Option("--volume", metavar="CLAIM=DIR", help="The folder that stands for pvc://CLAIM."),
]
DefaultImage = Annotated[str, typer.Option(help="The image of jobs that name none.")]
Values = Annotated[
    Path | None, typer.Option("--values", metavar="FILE", help="The chart's values, for its jobs and namespaceJobs.")
]


class Style(StrEnum):
    text = "text"
    json = "json"


Format = Annotated[Style, typer.Option("--output", "-o")]


def fail(message: str, code: int = 1) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(code)


def fail_with(failure: Failure) -> NoReturn:
    fail(failure.message, INVALID if failure.reason is Reason.INVALID_SPEC else 1)


def read_jobs(file: Path, settings: list[str] | None, only: str | None) -> list[TrainingJob]:
    """In the order in which they can run."""
    try:
        return in_order(load_jobs(file, settings or ()), only)
    except (InvalidManifest, Failure) as problems:
        fail(str(problems), INVALID)


def as_expected(job: TrainingJob, jobs: list[TrainingJob], by_shape: bool) -> TrainingJob:
    """With the folders that its sources will write, or `by_shape` the models that those start from."""
    try:
        return expected_job(job, {each.metadata.name: each for each in jobs}, by_shape) or job
    except Failure as failure:
        fail(f"In job {job.metadata.name}: {failure.message}", INVALID)


def read_job(file: Path, settings: list[str] | None, name: str | None, by_shape: bool = False) -> TrainingJob:
    if len(jobs := read_jobs(file, settings, name)) > 1 and not name:
        names = ", ".join(each.metadata.name for each in jobs)
        fail(f"{file} holds several TrainingJobs. Say which is meant with --job: {names}", INVALID)
    return [as_expected(each, jobs, by_shape) for each in jobs][-1]


def read_sites(file: Path | None) -> Sites:
    try:
        return Sites.load(file) if file else Sites()
    except InvalidManifest as problems:
        fail(str(problems), INVALID)


def read_volumes(options: list[str] | None, claims: list[str]) -> dict[str, str]:
    volumes = {}
    for option in options or ():
        claim, _, folder = option.partition("=")
        if not claim or not folder:
            fail(f"--volume {option}: expected CLAIM=DIR", INVALID)
        volumes[claim] = str(Path(folder).expanduser().absolute())
    if missing := [claim for claim in claims if claim not in volumes]:
        flags = " ".join(f"--volume {claim}=DIR" for claim in missing)
        fail(f"The job names claims, which exist only in a cluster. Say which folders stand for them: {flags}", INVALID)
    return volumes


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        fail(f"This command needs {', '.join(missing)}. In Trainmaster's checkout, run: pip install '.[{extra}]'")


def printable(text: str) -> str:
    """Data must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
