"""`trainmaster preview`. It takes the path that training takes, so what it shows is what is trained on."""

import itertools
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster.planning.ineffective import ineffective_fields
from trainmaster.planning.layout import check_model
from trainmaster.planning.templates import check_prompt_learning
from trainmaster_trainer.data.examples import IGNORED, Dataset, Example
from trainmaster_trainer.data.order import Joined
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.startup.identity import find_identity
from trainmaster_trainer.startup.tasks import TASKS
from trainmaster_trainer.tasks.blocks import prepare_here
from trainmaster_trainer.tools.data_statistics import length_statistics, overlap_warnings, sharing


def preview(spec: Spec, volumes: dict[str, str], count: int) -> Json:
    if spec.data.mock:
        raise Failure(Reason.INVALID_SPEC, "spec.data.mock: random tokens have no text to show.")
    identity = find_identity(spec, volumes, {})
    model = identity.describe(spec)
    check_prompt_learning(spec, model.sequence_length)
    check_model(spec, model.shape)
    task = TASKS[spec.task].rows(spec, model)
    identity.describe_second(spec, model)
    found: Json = {
        "examples": [],
        "kept": 0,
        "truncated": 0,
        "dropped": 0,
        "dropReasons": Counter(),
        "unusedColumns": [],
    }
    found |= {"leftOut": {}, "warnings": ineffective_fields(spec)}
    with tempfile.TemporaryDirectory(prefix="trainmaster-") as scratch:
        opened: dict[str, list[tuple[str, Dataset]]] = {"train": [], "validation": []}
        for number, item in enumerate(identity.inputs):
            (folder := Path(scratch, str(number))).mkdir()
            tally = prepare_here(task, item.entry, item.source, folder)
            if not (tally.kept or tally.drops):
                raise Failure(Reason.BAD_DATA, f"{item.field}: {item.entry.source}: it holds no rows.")
            opened[item.role] += [(item.entry.source, task.open(item.entry, item.source, folder))] if tally.kept else []
            found["warnings"] += item.warnings(tally, identity.inputs)
            if item.role == "train":
                found |= {name: found[name] + value for name, value in tally.counts.model_dump().items()}
                found["dropReasons"].update({reason: each.count for reason, each in tally.drops.items()})
                found["unusedColumns"] = list(dict.fromkeys(found["unusedColumns"] + tally.unused_columns))
                found["leftOut"] |= item.left_out
        train, validation = ([dataset for _, dataset in opened[role]] for role in ("train", "validation"))
        model = task.model_for(model, train, validation) if train else model
        for source, dataset in opened["train"]:
            examples = (each for index in range(min(count, len(dataset))) for each in dataset.group(index, 0))
            found["examples"] += [_shown(each, spec, model) | {"source": source} for each in examples]
        found |= length_statistics(Joined(train), model.writes_text) | sharing(spec, model, Joined(train))
        if not spec.kind.reads_documents:
            found["warnings"] += overlap_warnings(spec, Joined(train), Joined(validation))
    return found


def _shown(example: Example, spec: Spec, model: ModelDescription) -> Json:
    """A masked model predicts each token in its place, a causal one from the place before."""
    tokenizer, vocabulary = model.require_tokenizer(), model.text_config.vocab_size
    trained = example.targets != IGNORED
    if not model.writes_text:
        tokens = np.where(trained, example.targets, example.tokens)
    else:
        tokens, trained = np.append(example.tokens, example.targets[-1]), np.append(False, trained)

    def text(ids: Any) -> str:
        runs = ((virtual, list(run)) for virtual, run in itertools.groupby(ids, lambda token: token >= vocabulary))
        return "".join(
            f"<{len(run)} virtual>" if virtual else tokenizer.decode(run, clean_up_tokenization_spaces=False)
            for virtual, run in runs
        )

    # Alone, a piece may lose the space before it, so each is told by what it adds to the text so far.
    segments, end, before = [], 0, ""
    for flag, run in itertools.groupby(trained):
        end += len(list(run))
        so_far = text(tokens[:end])
        segments.append({"text": so_far[len(before) :], "trained": bool(flag)})
        before = so_far
    learned = "".join(str(segment["text"]) for segment in segments if segment["trained"])
    shown = {"text": before, "trained": learned, "tokens": len(tokens), "segments": segments}
    if model.classifies:
        return shown | {"label": model.config.id2label[example.label]}
    return shown | ({"side": ("chosen", "rejected")[example.label or 0]} if spec.kind.examples_per_row == 2 else {})
