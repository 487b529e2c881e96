"""`trainmaster preview`. It takes the path that training takes, so what it shows is what is trained on."""

import itertools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster.planning.layout import check_model
from trainmaster.planning.templates import check_prompt_learning
from trainmaster_trainer.data.examples import IGNORED, Example
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.startup.identity import find_identity
from trainmaster_trainer.startup.tasks import TASKS


def preview(spec: Spec, volumes: dict[str, str], count: int) -> Json:
    if spec.data.mock:
        raise Failure(Reason.INVALID_SPEC, "spec.data.mock: random tokens have no text to show.")
    identity = find_identity(spec, volumes, {})
    model = identity.describe(spec)
    check_prompt_learning(spec, model.sequence_length)
    check_model(spec, model.shape)
    task = TASKS[spec.task].rows(spec, model)
    found: Json = {"examples": [], "kept": 0, "truncated": 0, "dropped": 0}
    for item in (item for item in identity.inputs if item.role == "train"):
        with tempfile.TemporaryDirectory(prefix="trainmaster-") as folder:
            counts = task.prepare(item.entry, item.source, Path(folder))
            if not counts.kept + counts.dropped:
                raise Failure(Reason.BAD_DATA, f"{item.field}: {item.entry.source}: it holds no rows.")
            found |= {name: found[name] + number for name, number in counts.model_dump().items()}
            if counts.kept:
                dataset = task.open(item.entry, item.source, Path(folder))
                examples = (each for index in range(min(count, len(dataset))) for each in dataset.group(index, 0))
                found["examples"] += [_shown(each, model) | {"source": item.entry.source} for each in examples]
    return found


def _shown(example: Example, model: ModelDescription) -> Json:
    """A masked model predicts each token in its place, a causal one from the place before."""
    tokenizer, vocabulary = model.require_tokenizer(), model.text_config.vocab_size
    trained = example.targets != IGNORED
    if model.is_encoder:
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
    return {"text": before, "trained": learned, "tokens": len(tokens), "segments": segments}
