"""`trainmaster deploy`."""

from typing import Annotated

import typer

from trainmaster.api.reasons import Failure
from trainmaster.api.writing import manifest_text
from trainmaster.cli.arguments import DefaultImage, File, JobName, Settings, Values, fail_with, read_job, read_sites
from trainmaster.reconcile.attempts import reading_the_pod_template
from trainmaster.rendering.pod import DEFAULT_IMAGE
from trainmaster.serving.objects import deployment, inference_service
from trainmaster.serving.pod import Options

app = typer.Typer()


@app.command()
def deploy(
    file: File,
    settings: Settings = None,
    kserve: Annotated[bool, typer.Option("--kserve", help="Print a KServe InferenceService.")] = False,
    gpus: Annotated[
        int | None, typer.Option(min=0, max=72, help="Default: the fewest of the job's card that hold the model.")
    ] = None,
    image: Annotated[str | None, typer.Option(help="vLLM's. Default: jobs.vllmImage.")] = None,
    arguments: Annotated[
        list[str] | None, typer.Option("--arg", help="One more for vLLM, as in --arg=--max-num-seqs=64. Repeatable.")
    ] = None,
    trainer_image: DefaultImage = DEFAULT_IMAGE,
    values: Values = None,
    name: JobName = None,
) -> None:
    """Print a Deployment and a Service that serve the job's model or adapter with vLLM, within the cluster."""
    job = read_job(file, settings, name)
    site, options = read_sites(values).of(job.metadata.namespace), Options(trainer_image, image, gpus, arguments or ())
    try:
        with reading_the_pod_template():
            (first, *others), notes = (inference_service if kserve else deployment)(job, site, options)
    except Failure as failure:
        fail_with(failure)
    typer.echo("---\n".join([manifest_text(first, notes), *map(manifest_text, others)]), nl=False)
