"""Tells how `task: evaluate` is to score its rows, from the job that trained the model, the model, and the rows."""

from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from trainmaster.api.base import Json, describe_errors
from trainmaster.api.fields import set_field
from trainmaster.api.locations import Location
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.scoring import take_over_scoring
from trainmaster.api.spec import Spec
from trainmaster.planning.architectures import ARCHITECTURES
from trainmaster_trainer.data import formats, pairs
from trainmaster_trainer.data.rows import Row
from trainmaster_trainer.data.sources import TokenSource, find_source
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.output.record import run_in
from trainmaster_trainer.run.locating import find_model
from trainmaster_trainer.storage.locations import locate
from trainmaster_trainer.storage.markers import read_marker
from trainmaster_trainer.storage.paths import StoragePath

_SECTIONS = {"preference": "preference", "distillation": "distill", "grpo": "grpo"}
_SHAPES = [
    *formats.shapes_of(None),
    *pairs.SHAPES,
    ("prompt",),
    ("instruction",),
    ("anchor", "positive"),
    ("text", "label"),
]


def scored_folder(spec: Spec, volumes: dict[str, str]) -> StoragePath:
    """For publishing, which takes only what Trainmaster has written."""
    location = (spec.lora and spec.lora.start) or spec.model.source or "hf://none"
    if Location.parse(location).scheme == "hf" or not read_marker(folder := locate(location, volumes)):
        raise Failure(
            Reason.INVALID_SPEC,
            f"spec.output.publish: {location} is no result of a job, and so is not uploaded. Leave publish out.",
        )
    return folder


def _trained_by(folder: StoragePath) -> Json:
    """Without its functions: nothing that an output folder names is run."""
    trained = run.spec if (run := run_in(read_marker(folder) or {})) else {}
    if (generate := trained.get("evaluation", {}).get("generate", {})).pop("functions", None) and not generate[
        "metrics"
    ]:
        del trained["evaluation"]["generate"]
    if any("function" in each for each in trained.get("grpo", {}).get("rewards", ())):
        del trained["grpo"]
    return trained


def _of_rows(row: Row) -> str:
    if any(row.has(chosen) for chosen, _ in pairs.SHAPES) and not row.has("completion"):
        return "preference"
    try:
        row_format = formats.tell_format(row)
    except Failure:
        return "grpo" if row.has("prompt") or row.has("instruction") else "sft"  # whose reader says what is wrong
    last = turns[-1] if row_format == "chat" and isinstance(turns := row.nested("messages"), list) and turns else {}
    if isinstance(last, dict) and last.get("role") == "user":
        return "grpo"
    return "pretrain" if row_format == "text" else "sft"


def _first_row(spec: Spec, volumes: dict[str, str]) -> Row | Literal["documents"] | None:
    if not spec.data.validation:
        return None
    entry = spec.data.validation[0]
    entry = entry.model_copy(update={"format": entry.format or spec.data.format})
    source = find_source(entry, "spec.data.validation[0]", "validation", volumes, {})
    return (
        "documents" if isinstance(source, TokenSource) or entry.format == "text" else next(source.rows(_SHAPES), None)
    )


def _tell(spec: Spec, config: Json, scored: StoragePath | None, first: Row | Literal["documents"] | None) -> str:
    """`scored`: the folder of the model, or of its adapter."""
    row, names = first if isinstance(first, Row) else None, config.get("architectures") or ()
    if (scored and (scored / "labels.json").exists()) or any(
        str(name).endswith("ForSequenceClassification") for name in names
    ):
        return "reward" if row and any(row.has(chosen) for chosen, _ in pairs.SHAPES) else "classify"
    if (scored and (scored / "modules.json").exists()) or (row and row.has("anchor", "positive")):
        return "embed"
    if (known := ARCHITECTURES.get(config.get("model_type", ""))) and known.is_encoder:
        return "pretrain"
    if spec.grpo or spec.distillation:
        return "grpo" if spec.grpo else "distill"
    if row and row.has("label") and spec.preference and spec.preference.loss == "kto":
        return "preference"
    return _of_rows(row) if row else "pretrain" if first else "sft"


def _complete(stated: Json, task: str) -> None:
    """Leaves only the sections of that task, and gives it what it cannot do without."""
    set_field(stated, "evaluation.task", task)
    for section in (section for section, own in _SECTIONS.items() if own != task):
        stated.pop(section, None)
    generate, problem = stated["evaluation"].get("generate"), None
    if task == "preference" and "reference" not in (preference := stated.setdefault("preference", {})):
        if stated.get("lora", {}).get("from"):
            preference["reference"] = {
                key: value for key, value in stated["model"].items() if key in ("source", "revision")
            }
        elif preference.setdefault("loss", "simpo") != "simpo":
            problem = "preference.reference: against itself, a model ties in every pair. Name a model, or use simpo."
    elif task == "distill" and "distillation" not in stated:
        problem = "distillation: scoring against a teacher needs one. Name it, or set evaluation.task: sft."
    elif task == "grpo" and "grpo" not in stated and generate is None:
        problem = "evaluation.generate: these rows are prompts, and have no loss. Set it, with metrics or functions."
    elif task == "grpo" and generate and "functions" in generate:
        generate.setdefault("metrics", [])  # the usual ones would need a reference
    if problem:
        raise Failure(Reason.INVALID_SPEC, f"spec.{problem}")


def _validated(stated: Json) -> Spec:
    try:
        return Spec.model_validate(stated)
    except ValidationError as error:
        problems = "; ".join(describe_errors(error, "spec")[:3])
        raise Failure(Reason.INVALID_SPEC, f"With the settings that trained the model: {problems}") from error


def _local(folder: Path) -> StoragePath:
    return StoragePath(str(folder), str(folder))


def with_its_task(spec: Spec, volumes: dict[str, str], reads_rows: bool = True) -> Spec:
    stated, start = spec.stated(), spec.lora and spec.lora.start
    base = _local(files.fetch_description()) if (files := find_model(spec, volumes, {})) else None
    scored = _local(ModelFiles("spec.lora.from", start, volumes).pinned().fetch_description()) if start else base
    if scored and (trained := _trained_by(scored)):
        take_over_scoring(stated, trained)
    own, config = _validated(stated), (base and (base / "config.json").read_json()) or {}
    _complete(
        stated, own.evaluation.task or _tell(own, config, scored, _first_row(own, volumes) if reads_rows else None)
    )
    told = _validated(stated)
    for claim in (claim for claim in told.claims() if claim not in (*spec.claims(), *volumes)):
        raise Failure(
            Reason.INVALID_SPEC,
            f"spec.model: it was trained against a model on claim {claim}, which this job does not name. Name the job "
            "as job://NAME, or that model in preference.reference or distillation.teacher.",
        )
    if spec.output.publish:
        scored_folder(spec, volumes)
    return told
