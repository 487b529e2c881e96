"""Everything about a model but its weights."""

import copy
import itertools
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers import masking_utils

from trainmaster.api.base import Json
from trainmaster.api.inputs import ProblemType
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster.planning.known_models import expected_shape
from trainmaster.planning.measured import MeasuredShape
from trainmaster.planning.plan import DEFAULT_SEQUENCE_LENGTH
from trainmaster.planning.shapes import Shape
from trainmaster_trainer.models.anatomy import expert_modules
from trainmaster_trainer.models.chat_template import read_template_file
from trainmaster_trainer.models.config import load_config
from trainmaster_trainer.models.experts import GROUPED_EXPERTS
from trainmaster_trainer.models.families import Family, family_of
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.models.images.library import ImageLibrary
from trainmaster_trainer.models.images.processor import ImageProcessor
from trainmaster_trainer.models.measuring import measure
from trainmaster_trainer.models.pooling import Pooling
from trainmaster_trainer.models.tokenizer import add_tokens, load_tokenizer
from trainmaster_trainer.storage.paths import StoragePath

_WITHOUT_A_LIMIT = 1 << 20  # tokens, for a model whose config names none
PROBLEM_TYPES: dict[ProblemType, str] = {  # as config.json has them
    "singleLabel": "single_label_classification",
    "multiLabel": "multi_label_classification",
    "regression": "regression",
}

# transformers would wait for the GPU in each forward pass to look for packs, which its attention is never given here.
masking_utils.find_packed_sequence_indices = lambda _: None


@dataclass(frozen=True)
class Origin:
    """What an export is made from, so that it differs from the source only in what training changed."""

    folder: Path | None = None
    config: Json = field(default_factory=dict)  # with the spec's overrides
    tokenizer_folder: Path | None = None
    chat_template: Any = None


@dataclass(frozen=True)
class ModelDescription:
    config: Any
    tokenizer: Any  # None for a preset that is trained on tokens and names no tokenizer
    generation: Any  # the source's generation settings, if it has any
    sequence_length: int
    classifies: bool = False
    has_new_head: bool = False  # a stored head, if there is one, is for other labels
    template_options: Json = field(default_factory=dict)
    reads_control_tokens: bool = False  # where they are typed inside a message
    origin: Origin = field(default_factory=Origin)
    adds_tokens: bool = False
    new_tokens: tuple[int, ...] = ()  # those of them that the vocabulary lacked
    length_limit: int = 0  # the most tokens that a row may have: the stated sequence length, or the model's limit
    cuts_inputs: bool = False  # rows were cut to that limit, so a classifier's tokenizer must cut too
    has_adapters_head: bool = False  # `lora.from` brings a classifier's head, and the config has its labels
    balancing_weight: float = 0.0  # of the experts' balancing loss
    turns_thinking_on: bool = False  # most of the rows do
    exported_template: Any = None  # the chat template, if it must be changed to prompt as training does
    image_processor: ImageProcessor | None = None  # if this job may have images
    images: ImageLibrary | None = None  # if its rows have some
    tunes_towers: bool = False
    pooling: Pooling | None = None  # of an embedding model

    @property
    def problem_type(self) -> ProblemType | None:
        return next((ours for ours, theirs in PROBLEM_TYPES.items() if theirs == self.config.problem_type), None)

    @property
    def auto_class(self) -> str:
        return (
            "AutoModelForSequenceClassification"
            if self.classifies
            else "AutoModel"
            if self.pooling
            else self.family.auto_class
        )

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @cached_property
    def shape(self) -> Shape | None:
        content = self.text_config.to_dict()
        if (shape := Shape.of(content)) and shape.understood and self.text_config is self.config:
            return shape
        measurement = measure(self.skeleton(torch.bfloat16))
        return (
            MeasuredShape.from_measurement(content | {"model_type": self.config.model_type}, measurement)
            if measurement
            else shape
        )

    @property
    def family(self) -> Family:
        return family_of(self.config)

    @property
    def is_encoder(self) -> bool:
        return self.family.is_encoder

    @property
    def drops_attention(self) -> bool:
        """Whether attention may have dropout. Some models have one rate for all their layers."""
        rates = self.text_config.to_dict().items()
        return any(re.search("att.*drop|^dropout", key) and isinstance(rate, float) and rate for key, rate in rates)

    @property
    def stop_tokens(self) -> list[int]:
        """Where the source's generation stops."""
        stated = getattr(self.generation or self.text_config, "eos_token_id", None)
        own = [self.tokenizer.eos_token_id] if self.tokenizer else []
        return [
            token
            for token in dict.fromkeys([*own, *(stated if isinstance(stated, list) else [stated])])
            if token is not None
        ]

    @property
    def writes_text(self) -> bool:
        return not (self.is_encoder or self.classifies or self.pooling)

    def shown(self, tokens: Any) -> str:
        """As text, with one image token for each stretch of an image's."""
        if not self.images:
            return self.tokenizer.decode(tokens)
        runs = itertools.groupby(np.asarray(tokens).tolist(), lambda token: min(token, 0))
        own = [each for key, run in runs for each in ([self.config.image_token_id] if key else run)]
        return self.tokenizer.decode(own, clean_up_tokenization_spaces=False)

    def require_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise Failure(Reason.INVALID_SPEC, "spec.model.tokenizer: text cannot be read without one. Name one.")
        return self.tokenizer

    def require_eos(self) -> Any:
        """The tokenizer, for a task that teaches the model where to stop."""
        if self.require_tokenizer().eos_token_id is None:
            raise Failure(
                Reason.UNSUPPORTED_MODEL,
                "spec.model: the tokenizer has no EOS token, so the model could not learn to stop. "
                "Name one that has in model.tokenizer.",
            )
        return self.tokenizer

    def skeleton(self, dtype: torch.dtype = torch.float32) -> Any:
        """The Hugging Face model on the meta device: names and shapes, without memory."""
        auto = getattr(transformers, self.auto_class)
        config = copy.deepcopy(self.config)
        if getattr(config.get_text_config(), "output_router_logits", False):
            config.get_text_config().output_router_logits = False  # the balancing loss is the trainer's to take
        with torch.device("meta"):
            model = auto.from_config(config, dtype=dtype)
        if expert_modules(model):
            model.set_experts_implementation(GROUPED_EXPERTS)
        return model

    def check_builds(self, overrides: Json) -> None:
        try:
            scalars = [name for name, value in self.skeleton().named_parameters() if not value.ndim]
        except Exception as error:  # a config class checks few of its values
            name, reason = ("config", Reason.INVALID_SPEC) if overrides else ("source", Reason.UNSUPPORTED_MODEL)
            cause = f"{type(error).__name__}: {error}"[:400]
            raise Failure(
                reason, f"spec.model.{name}: transformers cannot build this model ({cause}). Check its config."
            ) from error
        if scalars:
            raise Failure(
                Reason.UNSUPPORTED_MODEL, f"spec.model.source: {scalars[0]} is a scalar, which cannot be sharded."
            )


def describe_model(
    spec: Spec, model_folder: Path | None, tokenizer_files: ModelFiles | None, chat_template: str | None = None
) -> ModelDescription:
    """`chat_template`: the one that the spec names by its location."""
    config, content = load_config(spec.model, model_folder)
    tokenizer = load_tokenizer(tokenizer_files) if tokenizer_files else None
    origin = Origin(model_folder, content)
    if tokenizer_files and tokenizer is not None:
        origin = Origin(model_folder, content, tokenizer_files.fetch_description(), tokenizer.chat_template)
        stated = None if spec.data.template_location else spec.data.chat_template
        tokenizer.chat_template = chat_template or stated or tokenizer.chat_template
    if model_folder is None and tokenizer is not None:
        config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    has_generation = model_folder and (model_folder / "generation_config.json").exists()
    generation = transformers.GenerationConfig.from_pretrained(model_folder) if has_generation else None
    model = ModelDescription(
        config, tokenizer, generation, _sequence_length(spec, config.get_text_config()), spec.kind.classifies
    )
    model = replace(
        model,
        origin=origin,
        template_options=spec.data.format_options,
        reads_control_tokens=spec.data.special_tokens == "control",
        length_limit=spec.training.sequence_length or position_limit(config.get_text_config()),
        balancing_weight=balancing_weight(config.get_text_config()),
    )
    if spec.model.preset and spec.model.source and model.shape != expected_shape(spec.model):
        raise Failure(
            Reason.INVALID_SPEC,
            f"spec.model.preset: {spec.model.source} is not a {spec.model.preset}, but {model.shape}. "
            f"Leave the preset out.",
        )
    if spec.model.add_tokens:
        model = replace(
            model, adds_tokens=True, new_tokens=add_tokens(model.require_tokenizer(), config, spec.model.add_tokens)
        )
    model.check_builds(spec.model.config)
    return model


def with_image_processor(spec: Spec, model: ModelDescription) -> ModelDescription:
    """Such a model is prompted through its processor, whose chat template may not be the tokenizer's."""
    if not (model.family.sees_images and spec.kind.takes_images and (folder := model.origin.folder)):
        return model
    origin, file = model.origin, folder / "chat_template.json"
    if file.exists() and not spec.data.chat_template and origin.tokenizer_folder == folder:
        model.tokenizer.chat_template = read_template_file(StoragePath(str(file), spec.model.source or ""))
        origin = replace(origin, chat_template=model.tokenizer.chat_template)
    return replace(
        model, origin=origin, image_processor=ImageProcessor(folder, model.config, spec.model.image_processor)
    )


def with_pooling(spec: Spec, model: ModelDescription, pooling: Pooling | None) -> ModelDescription:
    """`pooling`: the source's own, if it is an embedding model already."""
    if not spec.kind.embeds:
        return model
    pooling = pooling or Pooling(("mean" if model.is_encoder else "lasttoken",))
    if spec.training.sequence_length:
        return replace(model, pooling=pooling)
    limit = min(model.length_limit, pooling.most_tokens or model.require_tokenizer().model_max_length)
    return replace(model, pooling=pooling, length_limit=limit, sequence_length=min(limit, model.sequence_length))


def balancing_weight(config: Any) -> float:
    """As in transformers, the loss is on where the config asks for the routers' logits."""
    return bool(getattr(config, "output_router_logits", False)) * (getattr(config, "router_aux_loss_coef", None) or 0)


def position_limit(config: Any) -> int:
    limit = getattr(config, "max_position_embeddings", None)
    return limit - family_of(config).first_position(config) if limit and limit > 0 else _WITHOUT_A_LIMIT


def _sequence_length(spec: Spec, config: Any) -> int:
    """Unless it is stated, it is set anew once the rows have been read."""
    limit, stated = position_limit(config), spec.training.sequence_length
    if stated and stated > limit != _WITHOUT_A_LIMIT:
        raise Failure(
            Reason.INVALID_SPEC,
            f"spec.training.sequenceLength: the model has {limit} positions, not {stated}. "
            "Lower it, or raise the model's limit in model.config.",
        )
    return stated or min(DEFAULT_SEQUENCE_LENGTH + spec.new_tokens, limit)
