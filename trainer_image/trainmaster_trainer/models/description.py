"""Everything about a model but its weights."""

import copy
import difflib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster.planning.plan import DEFAULT_SEQUENCE_LENGTH
from trainmaster.planning.presets import PRESETS
from trainmaster.planning.shapes import Shape, check_limits, expected_shape
from trainmaster_trainer.models.families import Family, family_of
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.models.tokenizer import load_tokenizer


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

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def shape(self) -> Shape | None:
        return Shape.of(self.text_config.to_dict())

    @property
    def family(self) -> Family:
        return family_of(self.config)

    @property
    def is_encoder(self) -> bool:
        return self.family.is_encoder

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
        return not (self.is_encoder or self.classifies)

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

    def skeleton(self) -> Any:
        """The Hugging Face model on the meta device: names and shapes, without memory."""
        auto = getattr(
            transformers, "AutoModelForSequenceClassification" if self.classifies else self.family.auto_class
        )
        with torch.device("meta"):
            return auto.from_config(copy.deepcopy(self.config), dtype=torch.float32)

    def check_builds(self, overrides: Json) -> None:
        try:
            self.skeleton()
        except Exception as error:  # a config class checks few of its values
            name, reason = ("config", Reason.INVALID_SPEC) if overrides else ("source", Reason.UNSUPPORTED_MODEL)
            cause = f"{type(error).__name__}: {error}"[:400]
            raise Failure(
                reason, f"spec.model.{name}: transformers cannot build this model ({cause}). Check its config."
            ) from error


def describe_model(spec: Spec, model_folder: Path | None, tokenizer_files: ModelFiles | None) -> ModelDescription:
    config = load_config(spec, model_folder)
    tokenizer = load_tokenizer(tokenizer_files) if tokenizer_files else None
    if spec.data.chat_template and not spec.data.template_location and tokenizer is not None:
        tokenizer.chat_template = spec.data.chat_template
    if model_folder is None and tokenizer is not None:
        config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    has_generation = model_folder and (model_folder / "generation_config.json").exists()
    generation = transformers.GenerationConfig.from_pretrained(model_folder) if has_generation else None
    model = ModelDescription(
        config, tokenizer, generation, _sequence_length(spec, config.get_text_config()), spec.kind.classifies
    )
    model = replace(
        model, template_options=spec.data.format_options, reads_control_tokens=spec.data.special_tokens == "control"
    )
    if spec.model.preset and spec.model.source and model.shape != expected_shape(spec.model):
        raise Failure(
            Reason.INVALID_SPEC,
            f"spec.model.preset: {spec.model.source} is not a {spec.model.preset}, but {model.shape}. "
            f"Leave the preset out.",
        )
    model.check_builds(spec.model.config)
    return model


def load_config(spec: Spec, folder: Path | None) -> Any:
    stored = _stored_config(spec, folder)
    check_limits(spec.model.config)
    check_limits(stored, "source: config.json's ")
    config = _with_overrides(transformers.CONFIG_MAPPING[stored["model_type"]], stored, spec.model.config)
    _check_kind(spec, config)
    return config


def _stored_config(spec: Spec, folder: Path | None) -> Json:
    if folder is None:
        assert spec.model.preset
        return PRESETS[spec.model.preset].config
    subject = f"spec.model.source: {spec.model.source}"
    if not (folder / "config.json").exists():
        raise Failure(
            Reason.MODEL_NOT_FOUND, f"{subject} has no config.json. Name the folder that save_pretrained wrote."
        )
    try:
        stored = dict(json.loads((folder / "config.json").read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise Failure(Reason.UNSUPPORTED_MODEL, f"{subject}: config.json is not JSON ({error}).") from error
    if (kind := str(stored.get("model_type"))[:100]) not in transformers.CONFIG_MAPPING:
        raise Failure(
            Reason.UNSUPPORTED_MODEL,
            f"{subject} is of type {kind}, which transformers {transformers.__version__} does not know. "
            "Code that comes with a model is never run.",
        )
    if "quantization_config" in stored:
        raise Failure(Reason.UNSUPPORTED_MODEL, f"{subject} is quantized. Train from the unquantized model.")
    return stored


def _check_kind(spec: Spec, config: Any) -> None:
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not (
        is_encoder or config.is_encoder_decoder
    )
    if not is_causal and not family_of(config).is_encoder:
        raise Failure(
            Reason.UNSUPPORTED_MODEL,
            f"spec.model.source: {spec.model.source} is a {config.model_type} model. "
            f"Use a causal language model, a BERT or a RoBERTa.",
        )


def _with_overrides(config_class: Any, stored: Json, overrides: Json) -> Any:
    try:
        defaults = config_class.from_dict(copy.deepcopy(stored)).to_dict()
        # Older files spell these as keys of their own, and transformers still reads them.
        known = {*stored, *defaults, *(("rope_theta", "rope_scaling") if "rope_parameters" in defaults else ())}
        merged = copy.deepcopy(stored)
        for key, value in overrides.items():
            key = key if key in known else config_class.attribute_map.get(key, key)
            if key not in known:
                close = " or ".join(difflib.get_close_matches(key, known, n=2, cutoff=0))
                raise Failure(
                    Reason.INVALID_SPEC, f"spec.model.config.{key}: this model has no such key. Is it {close}?"
                )
            # YAML does not tell 1.0 from 1, and transformers checks types.
            value = float(value) if type(value) is int and isinstance(defaults.get(key), float) else value
            if key == "rope_theta" and merged.get("rope_parameters"):
                merged["rope_parameters"][key] = value
            else:
                merged[key] = value
        return config_class.from_dict(merged)
    except Failure:
        raise
    except Exception as error:  # each config class raises what it likes
        name, reason = ("config", Reason.INVALID_SPEC) if overrides else ("source", Reason.UNSUPPORTED_MODEL)
        raise Failure(reason, f"spec.model.{name}: transformers refuses this config. {error}") from error


def _sequence_length(spec: Spec, config: Any) -> int:
    limit, stated = getattr(config, "max_position_embeddings", None), spec.training.sequence_length
    limit = limit and limit - family_of(config).first_position(config)
    if stated and limit and stated > limit:
        raise Failure(
            Reason.INVALID_SPEC,
            f"spec.training.sequenceLength: the model has {limit} positions, not {stated}. "
            "Lower it, or raise the model's limit in model.config.",
        )
    return stated or min(DEFAULT_SEQUENCE_LENGTH, limit or DEFAULT_SEQUENCE_LENGTH)
