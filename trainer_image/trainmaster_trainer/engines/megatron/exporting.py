"""Hugging Face's tensors from a Megatron checkpoint, without Megatron."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from trainmaster_trainer.engines.checkpoint_reader import CheckpointReader
from trainmaster_trainer.engines.megatron.families import megatron_family
from trainmaster_trainer.engines.megatron.naming import FUSED_NORMS, WeightMap

_LAYER = re.compile(r"(?<=\.layers)\.(\d+)")


def megatron_weights(reader: CheckpointReader, skeleton: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """A checkpoint has each tensor as one tensor rank would, and those of all layers stacked."""
    present, stacks = dict(skeleton.named_parameters()), defaultdict[str, list[WeightMap]](list)
    for mapping in megatron_family(skeleton.config).weight_maps(skeleton.config, 1):
        if mapping.stored[0] in present:
            name = _LAYER.sub("", mapping.name)
            key = reader.key_among(name, *(name.replace(plain, fused) for fused, plain in FUSED_NORMS.items()))
            stacks[key or name].append(mapping)
    for key, mappings in stacks.items():
        stack = reader.read([key])[key]
        for mapping in mappings:
            like, layer = [present[stored] for stored in mapping.stored], _LAYER.search(mapping.name)
            whole = (stack[int(layer[1])] if layer else stack)[: len(mapping.join(like))]  # a vocabulary is padded
            yield from zip(mapping.stored, mapping.separate(whole, like), strict=True)
