"""Moves weights between Hugging Face's tensors and this rank's slices of Megatron's, one parameter at a time."""

import re
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from trainmaster_trainer.engines.megatron.families import megatron_family
from trainmaster_trainer.engines.megatron.naming import FUSED_NORMS, WeightMap
from trainmaster_trainer.models.weights import InitialWeights

_EMBEDDING = "embedding.word_embeddings.weight"


def _parameters(stages: list[Any]) -> dict[str, torch.nn.Parameter]:
    found = {}
    for stage in stages:
        for name, parameter in stage.named_parameters():
            if layer := re.match(r"(\w+\.layers)\.\d+", name):
                name = f"{layer[1]}.{stage.get_submodule(layer[0]).layer_number - 1}{name[layer.end() :]}"
            for fused, plain in FUSED_NORMS.items():
                name = name.replace(fused, plain)
            found[name] = parameter
    return found


class Converter:
    def __init__(self, stages: list[Any], skeleton: Any) -> None:
        self._skeleton = skeleton
        self._tensor_group = parallel_state.get_tensor_model_parallel_group()
        # A tied head is not among the skeleton's parameters: it is the embedding.
        present = dict(skeleton.named_parameters())
        listed = megatron_family(skeleton.config).weight_maps(skeleton.config, self._tensor_group.size())
        self._weight_maps = {mapping.name: mapping for mapping in listed if mapping.stored[0] in present}
        self._parameters = _parameters(stages)
        # Megatron's initializers, which are skipped, would say this. Unmarked, a slice is left out of the
        # gradient's norm.
        for name, parameter in self._parameters.items():
            mapping = self._mapping(name)
            vars(parameter).update(tensor_model_parallel=bool(mapping.split), partition_dim=_dimension(mapping))

    def _mapping(self, name: str) -> WeightMap:
        """The last stage of a pipeline has its own copy of a tied embedding."""
        return self._weight_maps[
            _EMBEDDING if name == "output_layer.weight" and name not in self._weight_maps else name
        ]

    @torch.no_grad()
    def load(self, weights: InitialWeights) -> None:
        rank = self._tensor_group.rank()
        for name, parameter in self._parameters.items():
            mapping = self._mapping(name)
            whole = mapping.join([weights.whole(stored) for stored in mapping.stored])
            if mapping.split == "vocabulary":
                own = whole[rank * len(parameter) : (rank + 1) * len(parameter)]
                parameter.zero_()[: len(own)] = own
            else:
                parameter.copy_(
                    whole.chunk(self._tensor_group.size(), _dimension(mapping))[rank] if mapping.split else whole
                )

    @torch.no_grad()
    def export(self) -> Iterator[tuple[str, torch.Tensor]]:
        pipeline, some = parallel_state.get_pipeline_model_parallel_group(), next(iter(self._parameters.values()))
        held: list[Any] = [None] * pipeline.size()
        dist.all_gather_object(held, set(self._parameters), group=pipeline)
        for name, mapping in self._weight_maps.items():
            like = [self._skeleton.get_parameter(stored) for stored in mapping.stored]
            shape = mapping.join(like).shape
            whole = (
                self._gather(mapping)[: shape[0]].contiguous() if name in self._parameters else some.new_empty(shape)
            )
            owner = next(stage for stage, names in enumerate(held) if name in names)
            dist.broadcast(whole, group=pipeline, group_src=owner)
            yield from zip(mapping.stored, mapping.separate(whole, like), strict=True)

    def _gather(self, mapping: WeightMap) -> torch.Tensor:
        own = self._parameters[mapping.name].detach()
        if not mapping.split:
            return own
        slices = [torch.empty_like(own) for _ in range(self._tensor_group.size())]
        dist.all_gather(slices, own, group=self._tensor_group)
        return torch.cat(slices, _dimension(mapping))


def _dimension(mapping: WeightMap) -> int:
    return 1 if mapping.split == "columns" else 0
