"""Loads what a run has left: a whole model, or a base with its adapter."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster_trainer.adapters.choice import adapter_for
from trainmaster_trainer.engines.base import COMPUTE_DTYPES
from trainmaster_trainer.models.description import describe_model
from trainmaster_trainer.models.families import family_of
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.models.pooling import Pooling
from trainmaster_trainer.models.weights import InitialWeights
from trainmaster_trainer.output.record import RunRecord, find_run, run_in
from trainmaster_trainer.output.replacing import read_export
from trainmaster_trainer.run.locating import find_model
from trainmaster_trainer.sampling.loading import load_for_inference
from trainmaster_trainer.storage.layout import EXPORTS
from trainmaster_trainer.storage.paths import StoragePath


def find_result(given: StoragePath) -> tuple[RunRecord, StoragePath] | None:
    """In an output, or in the folder of one export."""
    if run := run_in(read_export(given) or {}):
        return run, given
    root = given.parent if given.name in EXPORTS and not (given / "run.json").exists() else given
    committed = {name: record for name in EXPORTS if (record := read_export(root / name))}
    if committed and (run := find_run(root)):
        return run, root / max(committed, key=lambda name: committed[name]["step"])
    return None


def load_model(folder: Any, kind: str | None = None) -> Any:
    on_gpu = torch.cuda.is_available()
    auto = getattr(transformers, kind or family_of(transformers.AutoConfig.from_pretrained(folder)).auto_class)
    return auto.from_pretrained(folder, dtype="auto" if on_gpu else torch.float32).to("cuda" if on_gpu else "cpu")


def load_base(
    spec: Spec,
    run: RunRecord,
    volumes: dict[str, str],
    adapter_folder: Path | None = None,
    labels: int = 0,
    pooling: Pooling | None = None,
) -> Any:
    """As it was trained on: quantized if it was, and with any added tokens."""
    files = find_model(spec, volumes, run.pins)
    if files is None or not spec.model.pretrained:
        raise Failure(
            Reason.MODEL_NOT_FOUND, "The frozen model had random weights, which are stored nowhere. Set lora.merge."
        )
    tokenizer = replace(files, location=spec.model.tokenizer, revision=None) if spec.model.tokenizer else files
    described = describe_model(spec, files.fetch_description(), tokenizer if spec.model.add_tokens else None)
    described = replace(described, pooling=pooling)
    if labels:
        described.config.num_labels = labels
        described = replace(described, has_new_head=True)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = COMPUTE_DTYPES[run.plan["precision"]] if device.type == "cuda" else torch.float32
    weights = InitialWeights(described, files.fetch_weights(), 0, device)
    trained = ModelFiles("OUTPUT", str(adapter_folder), {})
    adapter = adapter_for(spec, described, files, None, trained) if adapter_folder else None
    return load_for_inference(described, weights, adapter, dtype, device)
