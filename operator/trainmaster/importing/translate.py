"""From a config's file to the text of a TrainingJob."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trainmaster.api.base import Json
from trainmaster.api.documents import InvalidManifest
from trainmaster.api.job import API_VERSION, KIND
from trainmaster.api.manifest import validate_job
from trainmaster.api.spec import Spec
from trainmaster.api.writing import manifest_text
from trainmaster.importing.axolotl import job as axolotl
from trainmaster.importing.draft import Draft, Options, Refused
from trainmaster.importing.files import read_mapping
from trainmaster.importing.keys import Keys
from trainmaster.importing.llama_factory import job as llama_factory

AXOLOTL, LLAMA_FACTORY = "Axolotl", "LLaMA-Factory"
_SIGNS = {
    AXOLOTL: {"base_model", "datasets", "pretraining_dataset", "sequence_len"},
    LLAMA_FACTORY: {"model_name_or_path", "stage", "finetuning_type", "cutoff_len", "train_dataset"},
}
_TRANSLATORS = {AXOLOTL: axolotl.translate, LLAMA_FACTORY: llama_factory.translate}


@dataclass(frozen=True)
class Imported:
    manifest: str
    warnings: list[str]  # lines that its comments have too


def tool_of(config: Json) -> str | None:
    counts = {tool: len(signs & config.keys()) for tool, signs in _SIGNS.items()}
    return max(counts, key=counts.__getitem__) if len(set(counts.values())) > 1 else None


def _name(file: Path) -> str:
    return re.sub(r"[^a-z0-9]+", "-", file.stem.lower())[:40].strip("-") or "imported"


def _faults(draft: Draft, manifest: Json) -> Iterator[tuple[str, str]]:
    """What our own rules say of the job, by the key that each field came from."""
    try:
        validate_job(manifest)
    except InvalidManifest as invalid:
        for line in str(invalid).splitlines():
            path = line.partition(": ")[0].removeprefix("spec.")
            related = [field for field in draft.origins if path.startswith(field) or field.startswith(path)]
            yield draft.origins[max(related, key=len)] if related else path, f"it would give {line}"


def translate(file: Path, options: Options) -> Imported:
    """Raises InvalidManifest for a file that is no config, and Refused for one with keys that have no equal."""
    config = read_mapping(file)
    if not (tool := tool_of(config)):
        raise InvalidManifest(
            f"{file}: not a training config. Axolotl's has base_model, and LLaMA-Factory's model_name_or_path."
        )
    draft = Draft(file, options)
    _TRANSLATORS[tool](Keys(config, draft))
    sections = (field.alias or name for name, field in Spec.model_fields.items())
    spec = {section: draft.spec[section] for section in sections if section in draft.spec}
    manifest = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": _name(file)}, "spec": spec}
    faults = dict(_faults(draft, manifest))
    if draft.refusals:  # a field that is then missing is no fault of its own
        faults = {key: fault for key, fault in faults.items() if key in draft.origins.values()}
    if problems := faults | draft.refusals:
        raise Refused(problems)
    warnings = list(draft.warnings())  # without the advice that every job gets
    draft.to_check.append(
        "Run `trainmaster preview` to see what is trained on. On a cluster, paths must become pvc://CLAIM/PATH or a "
        "bucket's, and a gated model needs HF_TOKEN in envFrom."
    )
    comments = [f"Imported from {file.name}, a config of {tool}.", *draft.comments()]
    return Imported(manifest_text(manifest, comments), warnings)
