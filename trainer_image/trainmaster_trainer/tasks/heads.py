"""What the tasks share that train a sequence classifier's head."""

import copy
from dataclasses import replace
from pathlib import Path

from trainmaster.api.inputs import ProblemType
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.examples import Example, Group, GroupSize, Size
from trainmaster_trainer.data.store import StoredExamples
from trainmaster_trainer.models.description import PROBLEM_TYPES, ModelDescription


def check_head(model: ModelDescription) -> None:
    """Also gives the tokenizer a padding token, which whoever uses the result in batches needs."""
    if model.require_tokenizer().pad_token is None:
        model.tokenizer.pad_token = model.require_eos().eos_token
    if not hasattr(model.skeleton(), model.family.class_head[-1]):
        raise Failure(
            Reason.UNSUPPORTED_MODEL, "spec.model.source: its classifier has no plain linear head. Use another."
        )


def has_stored_head(model: ModelDescription) -> bool:
    names = model.config.architectures or ()
    return model.has_adapters_head or any(name.endswith("ForSequenceClassification") for name in names)


def with_head(model: ModelDescription, names: list[str], problem: ProblemType | None, is_new: bool) -> ModelDescription:
    check_head(model)
    config = copy.deepcopy(model.config)
    config.id2label = dict(enumerate(names))
    config.label2id = {name: number for number, name in config.id2label.items()}
    config.problem_type = PROBLEM_TYPES[problem] if problem else None
    if not model.is_encoder:
        config.get_text_config().pad_token_id = model.tokenizer.pad_token_id
    return replace(model, config=config, has_new_head=is_new)


class ScoredTexts(StoredExamples):
    """Whole texts without targets. In the store, the marks are the token types."""

    def __init__(self, folder: Path, model: ModelDescription) -> None:
        super().__init__(folder)
        self._padding = None if model.is_encoder else model.tokenizer.pad_token_id

    def size(self, index: int, epoch: int) -> GroupSize:
        return tuple(Size(len(tokens), 0, label) for tokens, _, label in self.sequences(index))

    def group(self, index: int, epoch: int) -> Group:
        row = self.row(index)
        return tuple(
            replace(Example.pooled(tokens, label or 0, self._padding), token_types=types.astype("int64"), row=row)
            for tokens, types, label in self.sequences(index)
        )
