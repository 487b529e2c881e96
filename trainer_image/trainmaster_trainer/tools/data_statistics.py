"""What `trainmaster preview` says of the data as a whole."""

from dataclasses import replace

import numpy as np

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure
from trainmaster.api.spec import Spec
from trainmaster.planning.plan import Planner
from trainmaster_trainer.data.examples import Dataset
from trainmaster_trainer.data.order import Shuffled
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.run.counting import shared_tokens

_MOST_SIZED = 100_000
_STEPS = 8


def length_statistics(dataset: Dataset, is_shifted: bool) -> Json:
    """Of an even sample, if there are very many. `is_shifted`: an example's last token is a target only."""
    indices = range(0, len(dataset), len(dataset) // _MOST_SIZED + 1)
    sizes = [size for index in indices for size in dataset.size(index, 0)]
    if not sizes:
        return {}
    lengths = np.array([size.tokens + is_shifted for size in sizes])
    marks = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}
    return {
        "lengths": {name: int(np.percentile(lengths, mark, method="nearest")) for name, mark in marks.items()},
        "trainedShare": round(sum(size.targets for size in sizes) / int(lengths.sum()), 4),
    }


def prompt_statistics(dataset: Dataset) -> Json:
    """Where the answers are yet to be written."""
    return {key: value for key, value in length_statistics(dataset, False).items() if key == "lengths"}


def sharing(spec: Spec, model: ModelDescription, train: Dataset) -> Json:
    """Over a few shuffled steps, batched as the spec alone would plan them."""
    try:
        training = spec.training.model_copy(update={"sequence_length": model.sequence_length})
        plan = replace(Planner.of(spec.model_copy(update={"training": training})), shape=model.shape).verdict().plan
    except Failure:
        return {}  # `trainmaster plan` says why
    if not (plan.share_prefixes and len(train)):
        return {"whyNotShared": plan.why_not_shared} if plan.why_not_shared else {}
    draw, size = Shuffled(train, spec.training.seed).draw, min(spec.training.global_batch_size, len(train))
    return {"sharedTokens": round(shared_tokens(spec, model, plan, draw, size, _STEPS), 3)}


def class_counts(spec: Spec, model: ModelDescription, train: Dataset) -> Json:
    """The rows of each class, or of good and bad answers."""
    if not (spec.reads_ratings or (spec.kind.has_classes and model.problem_type in ("singleLabel", "multiLabel"))):
        return {}
    names = ["true", "false"] if spec.reads_ratings else list(model.config.id2label.values())
    counts = np.zeros(len(names), np.int64)
    for index in range(len(train)):
        if model.problem_type == "multiLabel":
            counts += np.asarray(train.group(index, 0)[0].values, np.int64)
        else:
            counts[train.size(index, 0)[0].label] += 1
    return {"classes": dict(zip(names, counts.tolist(), strict=True))}
