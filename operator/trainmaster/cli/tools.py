"""The commands that work on data and models, through the trainer's libraries."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from trainmaster.api.base import Json, describe_errors
from trainmaster.api.inputs import DataSource
from trainmaster.api.locations import BUCKET_FORMS, BUCKET_SCHEMES, Location
from trainmaster.api.reasons import Failure
from trainmaster.cli.arguments import (
    INVALID,
    File,
    Format,
    JobName,
    Settings,
    Style,
    Volumes,
    fail,
    fail_with,
    printable,
    read_job,
    read_volumes,
    require_extra,
)
from trainmaster.cli.pictures import picture

app = typer.Typer()


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        fail_with(failure)
    except OSError as error:
        fail(str(error))


def load_tool(tool: str) -> Any:
    return entry_points(group="trainmaster.tools")[tool].load()


def call_tool(tool: str, *arguments: object) -> Any:
    require_extra("trainer", "torch", "transformers")
    with explained():
        return load_tool(tool)(*arguments)


@app.command()
def tokenize(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help="Files, folders, globs or hub data sets.")],
    tokenizer: Annotated[str, typer.Option(help="hf://org/name, or a folder.")],
    output: Annotated[
        str, typer.Option(metavar="PREFIX", help="Writes PREFIX.bin and PREFIX.idx: here, on a claim or in a bucket.")
    ],
    column: Annotated[str, typer.Option(help="The column that holds the text.")] = "text",
    encoding: Annotated[str | None, typer.Option(help="Of the files. Default: UTF-8.")] = None,
    volumes: Volumes = None,
) -> None:
    """Turn text into Megatron's token files, for data.format: tokens."""
    try:
        settings = {"format": "text", "columns": {"text": column}, "encoding": encoding}
        entries = [DataSource.model_validate({"source": source} | settings) for source in sources]
    except ValidationError as error:
        fail("\n".join(describe_errors(error)), INVALID)
    if Location.parse(output).scheme not in ("", "pvc", *BUCKET_SCHEMES):
        fail(f"--output: must be pvc://claim/path, {BUCKET_FORMS} or a path", INVALID)
    locations = map(Location.parse, (*sources, tokenizer, output))
    folders = read_volumes(volumes, [location.root for location in locations if location.scheme == "pvc"])
    documents, tokens = call_tool("tokenize", entries, tokenizer, output, folders)
    typer.echo(f"Wrote {tokens:,} tokens of {documents:,} documents to {output}.bin and {output}.idx")


@app.command()
def preview(
    file: File,
    settings: Settings = None,
    volumes: Volumes = None,
    count: Annotated[int, typer.Option("--count", "-n", min=0, help="Examples to show of each source.")] = 3,
    style: Format = Style.text,
    name: JobName = None,
) -> None:
    """Read all the data, and show the first examples with what is trained on marked."""
    spec = read_job(file, settings, name, by_shape=True).spec
    folders = read_volumes(volumes, [location.root for location in spec.inputs() if location.scheme == "pvc"])
    found = call_tool("preview", spec, folders, count)
    if style is Style.json:
        typer.echo(json.dumps(found, indent=2))
        return
    for number, example in enumerate(found["examples"], start=1):
        more = "".join(f", {key} {example[key]}" for key in ("side", "label", "reference") if key in example)
        typer.secho(printable(f"Example {number}: {example['source']}, {example['tokens']} tokens{more}"), bold=True)
        for image in example.get("images", ()):
            typer.echo(picture(image) if sys.stdout.isatty() else "[image]")
        for segment in example["segments"]:
            text = printable(segment["text"])
            typer.echo(typer.style(f"\u27e6{text}\u27e7", fg="green") if segment["trained"] else text, nl=False)
        typer.echo("\n")
    typer.echo(
        f"{found['kept']:,} rows kept ({found['truncated']:,} of them cut), {found['dropped']:,} dropped. "
        + (
            "The loss is on the answers that the model writes."
            if spec.grpo
            else "The loss is on each text as a whole."
            if spec.kind.pools
            else "The loss is on what is \u27e6marked\u27e7."
        )
    )
    for line in _summary(found):
        typer.echo(printable(line))


def _summary(found: Json) -> Iterator[str]:
    if lengths := found.get("lengths"):
        spread = ", ".join(f"{name} {value:,}" for name, value in lengths.items())
        share = f" {found['trainedShare']:.1%} of them are trained on." if found.get("trainedShare") else ""
        yield f"Tokens in an example: {spread}.{share}"
    if "classes" in found:
        yield "Rows of each class: " + ", ".join(f"{name} {count:,}" for name, count in found["classes"].items())
    if "sharedTokens" in found:
        yield f"{found['sharedTokens']:.1%} of a step's tokens are in shared prefixes, and are not computed again."
    if "whyNotShared" in found:
        yield f"Shared prefixes are computed for each example: {found['whyNotShared']}."
    if found["unusedColumns"]:
        yield f"Unused columns: {', '.join(found['unusedColumns'])}"
    yield from (f"Left out: {name} ({reason})" for name, reason in list(found["leftOut"].items())[:50])
    yield from (f"Warning: {text}" for text in found["warnings"])


@app.command()
def export(
    output: Annotated[str, typer.Argument(metavar="OUTPUT_DIR", help="A job's output.location, or a checkpoint.")],
    to: Annotated[str, typer.Option(metavar="DIR", help="A new folder: here, on a claim or in a bucket.")],
    step: Annotated[int | None, typer.Option(min=1, help="Default: the latest that is kept.")] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Write a whole model in place of an adapter.")] = False,
    volumes: Volumes = None,
) -> None:
    """Write the model or adapter of a kept checkpoint. It needs no GPU, and the job may still be running."""
    if Location.parse(to).scheme not in ("", "pvc", *BUCKET_SCHEMES):
        fail(f"--to: must be pvc://claim/path, {BUCKET_FORMS} or a path", INVALID)
    typer.echo(printable(call_tool("export", output, step, to, merge, read_volumes(volumes, []))))


@app.command()
def doctor(
    only: Annotated[
        list[str] | None, typer.Option(metavar="TRIAL", help="Make this trial and no others. May be repeated.")
    ] = None,
    style: Format = Style.text,
) -> None:
    """Check this machine's GPUs against the plain path, on tiny models. Exits with 0 only if all checks hold."""

    def show(check: Json) -> None:
        colour = {"ok": "green", "failed": "red", "unfinished": "red"}.get(check["status"])
        text = printable(" ".join(filter(None, (check["found"], check.get("change")))))
        status = typer.style(f"{check['status']:<11}", fg=colour)
        typer.echo(f"{status}{check['name']:<24} {text}", err=style is Style.json)

    report = call_tool("doctor", show, only or ())
    if report["notMade"]:
        typer.echo(f"Not made: {'; '.join(report['notMade'])}.", err=style is Style.json)
    if style is Style.json:
        typer.echo(json.dumps(report, indent=2))
    raise typer.Exit(0 if report["ok"] else 1)
