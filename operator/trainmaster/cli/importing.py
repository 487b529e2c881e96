"""`trainmaster import`."""

from pathlib import Path
from typing import Annotated

import typer

from trainmaster.api.documents import InvalidManifest
from trainmaster.cli.arguments import INVALID, fail
from trainmaster.importing.draft import Options, Refused
from trainmaster.planning.gpus import CARDS

app = typer.Typer()


@app.command("import")
def import_config(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The config, in YAML or JSON.", show_default=False)],
    gpus: Annotated[
        int | None,
        typer.Option(
            min=1, max=4096, help="The GPUs that it ran on, which decide the batch. The job asks for as many."
        ),
    ] = None,
    gpu: Annotated[str | None, typer.Option(metavar="TYPE", help="The card to ask for, such as h100-sxm.")] = None,
    row_tokens: Annotated[
        int | None, typer.Option(min=1, help="The mean tokens of a row, to turn packed sequences into rows.")
    ] = None,
) -> None:
    """Print the TrainingJob for a config of Axolotl or LLaMA-Factory. Exits with 2 if a key has no equal."""
    from trainmaster.importing.translate import translate

    if gpu and gpu not in CARDS:
        fail(f"--gpu: choose one of {', '.join(CARDS)}.", INVALID)
    try:
        imported = translate(file, Options(gpus, gpu, row_tokens))
    except Refused as refusal:
        fail(f"{file} cannot be imported as it is.\n{refusal}", INVALID)
    except InvalidManifest as problem:
        fail(str(problem), INVALID)
    typer.echo(imported.manifest, nl=False)
    for line in imported.warnings:  # the manifest often goes to a file or to kubectl, where nobody reads it
        typer.echo(line, err=True)
