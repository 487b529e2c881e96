"""Writes the model or the adapter of any kept checkpoint, in one process, without a GPU or the run's data."""

import contextlib
import json
from dataclasses import replace

import torch

from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster_trainer.data.chats.exporting import exported_template
from trainmaster_trainer.engines.saved_weights import saved_weights
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.output.checkpoint_files import whole_checkpoint
from trainmaster_trainer.output.export import write_adapter, write_model
from trainmaster_trainer.output.record import FromRows, RunRecord
from trainmaster_trainer.output.replacing import file_digests
from trainmaster_trainer.run.identity import Identity
from trainmaster_trainer.run.locating import find_identity
from trainmaster_trainer.runtime.world import Alone
from trainmaster_trainer.storage.digests import Digests, SampledDigests
from trainmaster_trainer.storage.markers import FORMAT_VERSION, commit
from trainmaster_trainer.storage.paths import StoragePath
from trainmaster_trainer.tasks.heads import with_head
from trainmaster_trainer.tasks.reward import as_reward_model


def _only_its_model(run: RunRecord) -> Spec:
    spec = Spec.model_validate(run.spec)
    others = dict.fromkeys(("preference", "distillation", "grpo")) | {"evaluation": type(spec.evaluation)()}
    return spec.model_copy(update=others | {"data": spec.data.model_copy(update={"train": None, "validation": None})})


def _find_base(spec: Spec, run: RunRecord, root: StoragePath, volumes: dict[str, str]) -> Identity:
    for claim in (each.root for each in spec.inputs() if each.scheme == "pvc" and each.root not in volumes):
        raise Failure(
            Reason.MODEL_NOT_FOUND,
            f"The model that {root.location} was trained from is on claim {claim}, and its config is needed. Run "
            f"`trainmaster export` with --volume {claim}=DIR; a job can then start from what that writes.",
        )
    is_earlier = run.began_in_format < FORMAT_VERSION
    identity = find_identity(
        spec, volumes, run.pins, (SampledDigests if is_earlier else Digests).kept_in(root), is_earlier
    )
    for field in (field for field, now in identity.contents.items() if run.fingerprint.get(field, now) != now):
        raise Failure(
            Reason.OUTPUT_CONFLICT,
            f"{field} of the run in {root.location} has changed since it was trained. Restore it.",
        )
    return identity


def _as_trained(spec: Spec, model: ModelDescription, run: RunRecord, root: StoragePath) -> ModelDescription:
    decided = run.from_rows or FromRows()
    model = replace(model, cuts_inputs=decided.cuts_inputs, sequence_length=run.fingerprint["training.sequenceLength"])
    if "chat" in run.formats:
        model = replace(model, exported_template=exported_template(model, decided.turns_thinking_on))
    if not model.classifies:
        return model
    if not spec.kind.has_classes:
        return as_reward_model(model, run.formats, has_new_head=True)
    # An earlier release has the labels only in its result.
    files = (file for name in ("model", "adapter") if (file := root / name / "labels.json").exists())
    if not (labels := decided.labels or next((json.loads(file.fetch().read_bytes()) for file in files), None)):
        raise Failure(Reason.MODEL_NOT_FOUND, f"{root.location} does not say which labels it has. Resume it first.")
    return with_head(model, labels, decided.problem_type or "singleLabel", is_new=True)


@torch.no_grad()
def export_checkpoint(folder: StoragePath, target: StoragePath, volumes: dict[str, str], kind: str | None) -> str:
    """`kind`: model or adapter; without it, what the job itself leaves. Returns which it is. `target` must be empty."""
    saved, run = whole_checkpoint(folder)
    spec, root, step = _only_its_model(run), folder.parent.parent, saved.state.step
    kind = kind or ("adapter" if spec.lora and not spec.writes_whole_model else "model")
    if kind == "adapter" and not spec.lora:
        raise Failure(Reason.INVALID_SPEC, f"{folder.location} holds a whole model. Name it in model.source.")
    identity = _find_base(spec, run, root, volumes)
    model = _as_trained(spec, identity.describe(spec), run, root)
    adapter, is_whole = identity.adapter(spec, model), kind == "model" and not spec.prompt_learning
    source = identity.model if spec.model.pretrained else None
    weights = saved_weights(folder, run.plan, spec, model, adapter, source, is_whole, bool(run.needs_source))
    try:
        if is_whole:
            write_model(target, weights.weights(), model, weights.dtype, Alone())
        elif adapter:
            write_adapter(target, kind, adapter, weights.adapter_weights(), model)
        target.publish()
        marker = saved.state.to_json() | {"export": "last", "weightsStep": step, "run": run.to_json()}
        commit(target, marker | {"digests": file_digests(target)})
    except BaseException:
        with contextlib.suppress(OSError):
            target.remove_files(".*")
        raise
    return kind
