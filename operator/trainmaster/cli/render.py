"""`trainmaster render`."""

from dataclasses import replace
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated

import typer

from trainmaster.api.documents import dump_documents
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.status import Status
from trainmaster.cli.arguments import (
    INVALID,
    DefaultImage,
    File,
    JobName,
    Settings,
    Values,
    fail,
    read_job,
    read_sites,
)
from trainmaster.reconcile import preparation
from trainmaster.reconcile.admission import admit_job
from trainmaster.reconcile.attempts import next_status, reading_the_pod_template
from trainmaster.reconcile.model import Cluster
from trainmaster.rendering.children import render_attempt
from trainmaster.rendering.devices import stated_template
from trainmaster.rendering.launchers import LAUNCHERS
from trainmaster.rendering.namespace import Namespace
from trainmaster.rendering.pod import DEFAULT_IMAGE, TrainerImage
from trainmaster.rendering.volumes import claims_in

app = typer.Typer()
LauncherName = StrEnum("LauncherName", list(LAUNCHERS))  # type: ignore[misc]


@app.command()
def render(
    file: File,
    settings: Settings = None,
    launcher: Annotated[
        LauncherName | None, typer.Option(help="Default: the job's own, as on a cluster that has every kind.")
    ] = None,
    trainer_image: DefaultImage = DEFAULT_IMAGE,
    values: Values = None,
    name: JobName = None,
) -> None:
    """Print what the operator would create for the job's preparation, if it has one, and its first attempt."""
    job = read_job(file, [*(settings or ()), *([f"runPolicy.launcher={launcher}"] if launcher else [])], name)
    namespace = Namespace(read_sites(values).of(job.metadata.namespace))
    job = namespace.site.with_defaults(job)
    try:
        with reading_the_pod_template():
            # Without a cluster the claims' modes are not known, so they are taken to be open to every node.
            claims = job.spec.claims() + claims_in(stated_template(job.spec, namespace.site).get("spec", {}))
            namespace = replace(namespace, access_modes=dict.fromkeys(claims, ("ReadWriteMany",)))
        offline = Cluster(frozenset(LAUNCHERS), namespace=namespace)
        training = next_status(job, offline, Status(), admit_job(job, offline, Status()))
        with reading_the_pod_template():
            first = preparation.due(job, Status(), training, offline, datetime.now(UTC))
    except Failure as failure:
        fail(failure.message, 1 if failure.reason is Reason.DOES_NOT_FIT else INVALID)
    stages = [Status(plan=training.plan, preparation=first), training] if first else [training]
    objects = [each for stage in stages for each in render_attempt(job, stage, TrainerImage(trainer_image), namespace)]
    typer.echo(dump_documents(objects), nl=False)
