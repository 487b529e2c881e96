"""A teacher or a reference, which must read the same tokens as the model that is trained; or a reward model."""

from dataclasses import replace

from trainmaster.api.inputs import Model
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster_trainer.models.description import ModelDescription, describe_model
from trainmaster_trainer.models.files import ModelFiles

_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")


def _described(spec: Spec, files: ModelFiles, length: int | None) -> ModelDescription:
    folder = files.fetch_description()
    training = spec.training.model_copy(update={"sequence_length": length})
    own_spec = spec.model_copy(update={"model": Model(source=files.location), "training": training})
    try:
        return describe_model(
            own_spec, folder, files if any((folder / name).exists() for name in _TOKENIZER_FILES) else None
        )
    except Failure as failure:
        raise Failure(
            failure.reason, f"{files.field}: {failure.message.removeprefix('spec.model.source: ')}"
        ) from failure


def as_classifying(spec: Spec) -> Spec:
    """What a reward model is loaded by. It keeps its own chat template."""
    data = spec.data.model_copy(update={"chat_template": None})
    return spec.model_copy(update={"task": "classify", "lora": None, "grpo": None, "data": data})


def _describe_reward_model(spec: Spec, model: ModelDescription, files: ModelFiles) -> ModelDescription:
    scorer = _described(as_classifying(spec), files, None)
    has_head = any(name.endswith("ForSequenceClassification") for name in scorer.config.architectures or ())
    if not (has_head and scorer.config.num_labels == 1 and scorer.tokenizer):
        problem = "has no tokenizer" if not scorer.tokenizer else f"has {scorer.config.num_labels} outputs"
        raise Failure(
            Reason.UNSUPPORTED_MODEL,
            f"{files.field}: {files.location} {problem if has_head else 'has no head for scores'}. A reward model is "
            "a sequence classifier with one output.",
        )
    # Its own tokenizer may need more tokens for the same text.
    return replace(scorer, sequence_length=min(2 * model.sequence_length, scorer.length_limit))


def describe_reference(spec: Spec, model: ModelDescription, files: ModelFiles) -> ModelDescription:
    if spec.grpo:
        return _describe_reward_model(spec, model, files)
    reference = _described(spec, files, model.sequence_length)
    if not reference.writes_text:
        raise Failure(Reason.UNSUPPORTED_MODEL, f"{files.field}: {files.location} writes no text. Use a causal model.")
    if difference := _vocabulary_difference(model, reference):
        raise Failure(
            Reason.INVALID_SPEC,
            f"{files.field}: {files.location} has another vocabulary than the model: {difference}. "
            "Use a model with the same tokenizer.",
        )
    if model.images and getattr(reference.config, "vision_config", None) != model.config.vision_config:
        raise Failure(
            Reason.INVALID_SPEC,
            f"{files.field}: the rows have images, and {files.location} has another vision tower than the model. "
            "Use a model with the same one.",
        )
    return replace(reference, tokenizer=model.tokenizer, images=model.images)


def _vocabulary_difference(model: ModelDescription, reference: ModelDescription) -> str | None:
    """Models of one family pad their embeddings to different sizes, which is no difference."""
    size, other_size = model.text_config.vocab_size, reference.text_config.vocab_size
    if reference.tokenizer is None:
        return f"{other_size} tokens against {size}" if size != other_size else None
    ours, theirs = model.require_tokenizer().get_vocab(), reference.tokenizer.get_vocab()
    if different := sorted(ours.items() ^ theirs.items(), key=lambda item: (item[1], item[0])):
        return f"{len(theirs)} tokens against {len(ours)}, and they first differ at id {different[0][1]}"
    return f"{other_size} embeddings for {len(ours)} tokens" if other_size < min(size, len(ours)) else None
