"""Reads a model's config.json, and applies the spec's overrides in the spelling that the file has."""

import copy
import difflib
import json
from pathlib import Path
from typing import Any

import transformers

from trainmaster.api.base import Json
from trainmaster.api.inputs import Model
from trainmaster.api.reasons import Failure, Reason
from trainmaster.planning.presets import PRESETS
from trainmaster.planning.shapes import check_limits
from trainmaster_trainer.models.families import family_of
from trainmaster_trainer.models.stored import can_dequantize

_ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters")


def load_config(model: Model, folder: Path | None) -> tuple[Any, Json]:
    """The config, and the JSON that it was made from."""
    stored = _stored_config(model, folder)
    check_limits(model.config)
    check_limits(stored, "source: config.json's ")
    try:
        merged = _with_overrides(as_config(stored), stored, model.config, "spec.model.config")
        config = as_config(merged)
    except Failure:
        raise
    except Exception as error:  # each config class raises what it likes
        name, reason = ("config", Reason.INVALID_SPEC) if model.config else ("source", Reason.UNSUPPORTED_MODEL)
        raise Failure(reason, f"spec.model.{name}: transformers refuses this config. {error}") from error
    _check_kind(model, config)
    return config, merged


def as_config(content: Json) -> Any:
    plain = {key: value for key, value in content.items() if key != "quantization_config"}
    config_class = transformers.CONFIG_MAPPING[content["model_type"]]
    return config_class.from_dict(config_class._decode_special_floats(copy.deepcopy(plain)))


def _stored_config(model: Model, folder: Path | None) -> Json:
    if folder is None:
        assert model.preset
        return PRESETS[model.preset].config
    subject = f"spec.model.source: {model.source}"
    if not (folder / "config.json").exists():
        if (folder / "adapter_config.json").exists():
            advice = "Name it in lora.from, and here the model that its adapter_config.json names."
            raise Failure(Reason.MODEL_NOT_FOUND, f"{subject} is an adapter, not a model. {advice}")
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
    if (quantization := stored.get("quantization_config")) and not can_dequantize(quantization):
        raise Failure(
            Reason.UNSUPPORTED_MODEL,
            f"{subject} is quantized, and not to FP8 or MXFP4. Name the unquantized model; "
            "lora.quantize: nf4 then holds it in 4 bits.",
        )
    return stored


def _check_kind(model: Model, config: Any) -> None:
    family = family_of(config)
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    has_class = type(config) in getattr(transformers, family.auto_class)._model_mapping
    if not family.is_encoder and (is_encoder or config.is_encoder_decoder or not has_class):
        raise Failure(
            Reason.UNSUPPORTED_MODEL,
            f"spec.model.source: {model.source} is a {config.model_type} model. "
            f"Use a causal language model, a BERT, a RoBERTa or an MPNet.",
        )


def _with_overrides(config: Any, stored: Json, overrides: Json, field: str) -> Json:
    """In a multimodal config, a key that only the text model has is the text model's."""
    defaults, merged, text = config.to_dict(), copy.deepcopy(stored), config.get_text_config()
    known = {*stored, *defaults, *(_ROPE_KEYS if "rope_parameters" in defaults else ())}
    known |= {"output_router_logits"} if any("experts" in key for key in defaults) else set()
    for key, value in overrides.items():
        key = key if key in known else config.attribute_map.get(key, key)
        if "text_config" in defaults and (key not in known or (key == "text_config" and isinstance(value, dict))):
            inner = value if key == "text_config" else {key: value}
            merged["text_config"] = _with_overrides(text, merged.get("text_config") or {}, inner, field)
        elif key not in known:
            close = " or ".join(difflib.get_close_matches(key, known, n=2, cutoff=0))
            raise Failure(Reason.INVALID_SPEC, f"{field}.{key}: this model has no such key. Is it {close}?")
        elif key in _ROPE_KEYS and "rope_parameters" in defaults:
            _override_rope(merged, key, value)
        else:  # YAML does not tell 1.0 from 1, and transformers checks types
            merged[key] = float(value) if type(value) is int and isinstance(defaults.get(key), float) else value
    return merged


def _override_rope(content: Json, key: str, value: Any) -> None:
    """Files have one of two spellings. Given both, transformers takes one, and its default for what that lacks."""
    rope = content.get("rope_parameters")
    if key == "rope_parameters" and value and all(isinstance(each, dict) for each in value.values()):
        content.pop("rope_scaling", None)
        content[key] = (rope or {}) | value  # one for each type of layer
    elif rope:
        rope = rope.get("full_attention", rope)
        if key != "rope_theta":
            kept = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
            rope.clear()
            rope |= kept | {"rope_type": (value or {}).get("type", "default")}
        rope |= {key: float(value)} if key == "rope_theta" else value or {}
    elif key == "rope_theta":
        content[key] = float(value)
    else:
        scaling = dict(value or {})
        content |= {"rope_theta": float(scaling.pop("rope_theta"))} if "rope_theta" in scaling else {}
        content["rope_scaling"] = scaling or None
