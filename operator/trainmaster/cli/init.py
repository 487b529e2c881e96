"""`trainmaster init`."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from trainmaster.api.base import Json, describe_errors
from trainmaster.api.documents import InvalidManifest
from trainmaster.api.inputs import DataSource, Model
from trainmaster.api.job import API_VERSION, KIND
from trainmaster.api.locations import Location
from trainmaster.api.manifest import validate_job, with_settings
from trainmaster.api.placement import GpuType
from trainmaster.api.reasons import Failure
from trainmaster.api.writing import manifest_text
from trainmaster.cli.arguments import INVALID, Settings, Volumes, fail, printable, read_volumes
from trainmaster.cli.tools import call_tool, load_tool
from trainmaster.planning.advice import fewest_gpus

app = typer.Typer()
_USUAL_CARD: GpuType = "h100-sxm"
_PLAIN_NAMES = ("train", "data", "")


class Task(StrEnum):
    sft = "sft"
    preference = "preference"
    reward = "reward"
    classify = "classify"
    embed = "embed"
    pretrain = "pretrain"


def _as_location(text: str) -> str:
    """A spec takes no `..`."""
    return str(Path(text).resolve()) if "://" not in text and ".." in Path(text).parts else text


def _as_model(text: str) -> str:
    is_hub_name = re.fullmatch(r"[A-Za-z0-9][\w.-]*/[\w.-]+", text) and not Path(text).parent.exists()
    return f"hf://{text}" if is_hub_name else _as_location(text)


def _name_for(source: str) -> str:
    parts = (part.partition(".")[0].lower() for part in reversed(source.rpartition("://")[2].split("/")))
    words = (re.sub(r"[^a-z0-9]+", "-", part)[:40].strip("-") for part in parts)
    return next((word for word in words if word not in _PLAIN_NAMES), "my-model")


def _manifest(name: str, spec: Json, settings: list[str]) -> Json:
    document = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name}, "spec": spec}
    try:
        validate_job(document := with_settings(document, settings))
    except InvalidManifest as problems:
        fail(str(problems), INVALID)
    return document


def _try_out(document: Json, volumes: dict[str, str], notes: list[str]) -> str | None:
    """Reads all rows as training would, and settles the GPUs. Returns what is wrong."""
    try:
        planner = load_tool("count")(validate_job(document).spec, volumes, None)
    except (Failure, OSError) as error:
        return str(error)
    if document["spec"].get("resources") == {"gpu": {}} and (found := fewest_gpus(planner, _USUAL_CARD)):
        nodes, gpus = found.spec.resources.nodes, found.spec.resources.gpus
        gpu = {"type": _USUAL_CARD, "perNode": gpus // nodes}
        document["spec"]["resources"] = ({"nodes": nodes} if nodes > 1 else {}) | {"gpu": gpu}
        notes.append("These are the fewest H100s that fit. `trainmaster plan FILE --suggest` has other cards.")
    return None


@app.command()
def init(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A file, folder or glob, or a data set on the hub.")],
    model: Annotated[str | None, typer.Option(metavar="SOURCE", help="Default: a small one for the task.")] = None,
    task: Annotated[Task | None, typer.Option(help="Default: told from the rows.")] = None,
    columns: Annotated[
        list[str] | None, typer.Option("--column", metavar="OURS=THEIRS", help="As in prompt=question. Repeatable.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The job's. Default: the data's.")] = None,
    settings: Settings = None,
    volumes: Volumes = None,
) -> None:
    """Read a data set, and print a manifest that trains on it. Exits with 1 if that needs mending before it can run."""
    mapping = dict(each.partition("=")[::2] for each in columns or ())
    source: Json = {"source": _as_location(data)} | ({"columns": mapping} if mapping else {})
    # How a file is to be read must be known before it is.
    own = [each for each in settings or () if each.removeprefix("spec.").startswith("data.train[0].")]
    try:
        source = with_settings({"spec": {"data": {"train": [source]}}}, own)["spec"]["data"]["train"][0]
        entry, model = DataSource.model_validate(source), model and Model(source=_as_model(model)).source
    except ValidationError as error:
        fail("\n".join(describe_errors(error)), INVALID)
    except InvalidManifest as problems:
        fail(str(problems), INVALID)
    claims = [each.root for each in map(Location.parse, (entry.source, model or "")) if each.scheme == "pvc"]
    folders, name = read_volumes(volumes, claims), name or _name_for(entry.source)

    spec, notes = call_tool("init", entry, model, task and task.value, folders)
    place = Location.parse(entry.source)
    storage = "" if place.scheme in ("", "hf") else f"{place.scheme}://{place.root}/"  # which a cluster can reach too
    document = _manifest(name, spec | {"output": {"location": f"{storage}runs/{name}"}}, settings or [])
    problem = _try_out(document, folders, notes)
    typer.echo(
        manifest_text(document, [*notes, *([f"It cannot run as it is: {problem}"] if problem else [])]), nl=False
    )
    if problem:
        fail(printable(f"The manifest cannot run as it is: {problem}"))
