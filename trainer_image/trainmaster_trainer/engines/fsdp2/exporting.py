"""Gives a model's weights the names that Hugging Face stores them by, from an engine or from its checkpoint."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from trainmaster_trainer.adapters.base import Adapter, Tensors, plain_name
from trainmaster_trainer.engines.checkpoint_reader import CheckpointReader
from trainmaster_trainer.engines.fsdp2.loading import build_buffers, first_value
from trainmaster_trainer.models.anatomy import text_only_naming
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.models.weights import InitialWeights, tied_groups

_AFTER_THE_MODULE = re.compile(r"(?:(\.\d+)|\.base_layer|\.lora_\w+)\..*")  # a block, or an adapted layer
_CPU = torch.device("cpu")


def stored_tensors(model: Any) -> Tensors:
    """Parameters and persistent buffers, with a tied tensor under its first name only."""
    aliases = {name for names in tied_groups(model) for name in names[1:]}
    return {name: tensor for name, tensor in model.state_dict().items() if name not in aliases}


def exported_tensors(
    model: Any, whole: Callable[[Tensors], Tensors], adapter: Adapter | None, source: InitialWeights | None
) -> Iterator[tuple[str, torch.Tensor]]:
    """A module at a time, because some models store several of its tensors as one, or one as several."""
    model._weight_conversions = None  # the same names whether or not this launch read the source
    for _, group in itertools.groupby(
        stored_tensors(model).items(), key=lambda item: _AFTER_THE_MODULE.sub(r"\1", item[0])
    ):
        plain = whole(dict(group))
        yield from revert_weight_conversion(model, adapter.merged(plain) if adapter else plain).items()
    yield from source.carried_tensors() if source else ()


@dataclass
class Fsdp2Weights:
    """What an engine would give after loading the checkpoint, without one, and with a block in memory at a time."""

    reader: CheckpointReader
    model: ModelDescription
    adapter: Adapter | None
    source: InitialWeights | None  # for what the checkpoint lacks
    dtype: torch.dtype

    def __post_init__(self) -> None:
        self._module = self.model.skeleton()
        build_buffers(self._module, _CPU)
        if self.adapter:
            for parameter in self._module.parameters():
                parameter.requires_grad_(False).data = parameter.data.to(self.dtype)
            self.adapter.attach(self._module)
        self._former_name = text_only_naming(self._module)

    def _whole(self, group: Tensors) -> Tensors:
        keys = {name: self.reader.key_among(f"model.{name}", f"model.{self._former_name(name)}") for name in group}
        saved = self.reader.read(list(filter(None, keys.values())))
        return {name: saved[key] if key else self._unchanged(name, group[name]) for name, key in keys.items()}

    def _unchanged(self, name: str, like: torch.Tensor) -> torch.Tensor:
        assert self.source, name
        if like.is_meta:
            return first_value(name, like, self.source, self.adapter, _CPU)
        return stored[...].to(like.dtype) if (stored := self.source.stored(plain_name(name))) else like

    def adapter_weights(self) -> Tensors:
        return self._whole({name: value for name, value in self._module.named_parameters() if value.requires_grad})

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return exported_tensors(self._module, self._whole, self.adapter, self.source)
