"""Shows an example as text, in the stretches that are trained on and those that are not."""

import itertools
from functools import partial
from typing import Any

import numpy as np

from trainmaster.api.base import Json
from trainmaster.api.spec import Spec
from trainmaster_trainer.data.examples import CHOSEN, IGNORED, Example
from trainmaster_trainer.models.description import ModelDescription


def show_example(example: Example, spec: Spec, model: ModelDescription) -> Json:
    """A masked model predicts each token in its place, a causal one from the place before."""
    tokenizer, vocabulary = model.require_tokenizer(), model.text_config.vocab_size
    decode = model.shown if model.images else partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    trained = example.targets != IGNORED
    if spec.grpo:  # the model will write what is trained on
        prompt = decode(example.tokens)
        shown = {"text": prompt, "trained": "", "tokens": len(example.tokens)}
        right = {"reference": example.answers[0]} if example.answers else {}
        return shown | right | {"segments": [{"text": prompt, "trained": False}]}
    if not model.writes_text:
        tokens = np.where(trained, example.targets, example.tokens)
    else:
        tokens, trained = np.append(example.tokens, example.targets[-1]), np.append(False, trained)

    def text(ids: Any) -> str:
        runs = ((virtual, list(run)) for virtual, run in itertools.groupby(ids, lambda token: token >= vocabulary))
        return "".join(f"<{len(run)} virtual>" if virtual else decode(run) for virtual, run in runs)

    # Alone, a piece may lose the space before it, so each is told by what it adds to the text so far.
    segments, end, before = [], 0, ""
    for flag, run in itertools.groupby(trained):
        end += len(list(run))
        so_far = text(tokens[:end])
        segments.append({"text": so_far[len(before) :], "trained": bool(flag)})
        before = so_far
    learned = "".join(str(segment["text"]) for segment in segments if segment["trained"])
    shown = {"text": before, "trained": learned, "tokens": len(tokens), "segments": segments}
    if spec.kind.has_classes:
        return shown | {"label": label_of(example, model)}
    if spec.reads_ratings:
        return shown | {"label": example.label == CHOSEN}
    sides = ("anchor", "positive", "negative") if spec.kind.embeds else ("chosen", "rejected")
    return shown | ({"side": sides[example.label or 0]} if spec.kind.examples_per_row == 2 else {})


def label_of(example: Example, model: ModelDescription) -> str | float | list[str]:
    if example.values is None:
        return model.config.id2label[example.label]
    if model.problem_type == "regression":
        return float(example.values[0])
    return [model.config.id2label[each] for each in np.flatnonzero(example.values).tolist()]
