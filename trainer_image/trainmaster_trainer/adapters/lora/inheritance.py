"""What belongs to the adapter of `lora.from` besides its weights: its base, chat template, tokens and labels."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.models.tokenizer import load_tokenizer
from trainmaster_trainer.storage.markers import read_marker
from trainmaster_trainer.storage.paths import StoragePath

_SAYS_NOTHING = re.compile(r"model|final|merged|best|base|out(put)?|checkpoint.*")  # as a folder's name


def _refusal(problem: str) -> Failure:
    return Failure(Reason.INVALID_SPEC, f"spec.lora.from: {problem}")


def inherit(model: ModelDescription, adapter: ModelFiles, has_stated_template: bool) -> ModelDescription:
    folder = adapter.fetch_description()
    if model.tokenizer is not None and (folder / "tokenizer.json").exists():
        theirs, known = load_tokenizer(adapter), model.tokenizer.get_vocab()
        if lacking := [text for text, token in theirs.get_added_vocab().items() if known.get(text) != token]:
            raise _refusal(
                f"it was trained with tokens that this model lacks. Set model.addTokens: {json.dumps(lacking[:40])}."
            )
        if theirs.chat_template and not has_stated_template:
            model.tokenizer.chat_template = theirs.chat_template
    if model.classifies and (folder / "labels.json").exists():
        model.config.id2label = dict(enumerate(json.loads((folder / "labels.json").read_bytes())))
        return replace(model, has_adapters_head=True, has_new_head=True)
    return model


def _short_name(name: str) -> str:
    """The same for a hub model, its folder in the hub's cache, and a copy that is named after it."""
    cached = re.search(r"models--[^/]+?--([^/]+)", name)
    return (cached[1] if cached else Path(name).name).lower()


def check_base(adapter: ModelFiles, base: ModelFiles, identity_in_format: Callable[[int], str]) -> None:
    """By content where Trainmaster trained the adapter on a folder, and otherwise by name."""
    folder = StoragePath(str(adapter.fetch_description()), adapter.location)
    named = str(((folder / "adapter_config.json").read_json() or {}).get("base_model_name_or_path") or "").rstrip("/")
    run = (read_marker(folder) or {}).get("run") or {}
    then = run.get("fingerprint", {}).get("model.source", "hf://")
    if not (then.startswith("hf://") or base.location.startswith("hf://")):
        is_same = then == identity_in_format(run.get("beganInFormat", 2))
    else:
        name = _short_name(named)
        is_same = named in ("", base.public_name) or (
            name == _short_name(base.public_name) and not _SAYS_NOTHING.fullmatch(name)
        )
    if not is_same:
        raise _refusal(
            f"it was trained on {named[:200]}, and model.source, {base.location}, is another model or has changed. "
            "Name its base there. If this is a copy of its base, set lora.allowOtherBase: true."
        )
