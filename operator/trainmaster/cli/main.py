"""The commands. Heavy libraries are imported inside those that need them."""

from datetime import UTC, datetime
from enum import StrEnum
from importlib.metadata import version
from typing import Annotated

import typer

from trainmaster.api.manifest import dump_documents
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.status import Status
from trainmaster.cli import cluster, compare, plan, run, tools
from trainmaster.cli.arguments import (
    INVALID,
    DefaultImage,
    File,
    Settings,
    Values,
    fail,
    read_job,
    read_sites,
)
from trainmaster.reconcile.admission import admit_job, new_attempt
from trainmaster.reconcile.model import Cluster
from trainmaster.rendering.children import render_attempt
from trainmaster.rendering.namespace import Namespace
from trainmaster.rendering.pod import DEFAULT_IMAGE, TrainerImage

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

for commands in (run, plan, tools, compare, cluster):
    app.add_typer(commands.app)


class LauncherName(StrEnum):
    pytorchjob = "pytorchjob"
    job = "job"


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(version("trainmaster"))
        raise typer.Exit


@app.callback()
def main(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Train language models, here or on Kubernetes."""


@app.command()
def render(
    file: File,
    settings: Settings = None,
    launcher: Annotated[
        LauncherName | None, typer.Option(help="Default: the job's own, and for auto a PyTorchJob.")
    ] = None,
    trainer_image: DefaultImage = DEFAULT_IMAGE,
    values: Values = None,
) -> None:
    """Print what the operator would create for the job's first attempt."""
    job = read_job(file, [*(settings or ()), *([f"runPolicy.launcher={launcher}"] if launcher else [])])
    namespace = Namespace(read_sites(values).of(job.metadata.namespace))
    job, offline = namespace.site.with_defaults(job), Cluster(serves_pytorchjob=True, namespace=namespace)
    try:
        status = Status(plan=admit_job(job, offline, Status()).plan)
    except Failure as failure:
        fail(failure.message, 1 if failure.reason is Reason.DOES_NOT_FIT else INVALID)
    status.attempts = [new_attempt(job, status, offline, datetime.now(UTC))]
    typer.echo(dump_documents(render_attempt(job, status, TrainerImage(trainer_image), namespace)), nl=False)
