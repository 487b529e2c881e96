"""Finds a model's tensors among the stored ones, by the renamings and conversions that `from_pretrained` applies."""

import copy
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.models.anatomy import text_only_naming
from trainmaster_trainer.models.stored import Computed, Stored


def missing_weight(name: str) -> Failure:
    return Failure(
        Reason.UNSUPPORTED_MODEL,
        f"spec.model.source: the weights hold no {name} of the shape that the config asks for. "
        "Check that the folder is whole, and that model.config changes no size.",
    )


def by_model_names(model: Any, tensors: dict[str, Stored]) -> tuple[dict[str, Stored], list[str]]:
    """Also gives the stored names for which the model has no place."""
    state, mapping, prefix = model.state_dict(), get_model_conversion_mapping(model), model.base_model_prefix
    renamings, converters = (
        [each for each in mapping if isinstance(each, kind)] for kind in (WeightRenaming, WeightConverter)
    )
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    text_only = text_only_naming(model)
    as_they_are = {text_only(name): name for name in state} | {name: name for name in state}
    found, unused, parts = {}, [], defaultdict(list)
    for key in sorted(tensors, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, state)
        if name in state and pattern:
            parts[name].append((key, pattern, tensors[key]))
        elif name := name if name in state else as_they_are.get(key):
            found[name] = tensors[key]
        else:
            unused.append(key)
    for first, sources in parts.items():
        converter = by_pattern[sources[0][1]]
        for name in {first.replace(converter.target_patterns[0], each) for each in converter.target_patterns} & {
            *state
        }:
            shape = state[name].shape
            found[name] = Computed(shape, partial(_converted, model, converter, first, sources, name, shape))
    return found, unused


def _converted(
    model: Any, converter: Any, first: str, sources: list[tuple[str, str, Stored]], name: str, shape: torch.Size
) -> torch.Tensor:
    converter = copy.deepcopy(converter)
    for key, pattern, stored in sources:
        converter.add_tensor(first, key, pattern, partial(stored.__getitem__, ...))
    try:
        value = converter.convert(first, model=model, config=model.config)[name]
    except (RuntimeError, LookupError, ValueError) as error:  # parts that do not fit together
        raise missing_weight(name) from error
    if (value := value[0] if isinstance(value, list) else value).shape != shape:
        raise missing_weight(name)
    return value
