"""Greedy answers from a Hugging Face model with a key-value cache, whole on each rank or sharded over all."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from trainmaster_trainer.adapters.base import Adapter
from trainmaster_trainer.engines.fsdp2.loading import build_buffers, materialize
from trainmaster_trainer.models.anatomy import find_blocks
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.models.weights import FirstWeights
from trainmaster_trainer.runtime import liveness


def load_for_inference(
    model: ModelDescription,
    weights: FirstWeights,
    adapter: Adapter | None,
    dtype: torch.dtype,
    device: torch.device,
    shards: int = 1,
) -> Any:
    module = model.skeleton(dtype).requires_grad_(False)
    build_buffers(module, device)
    if adapter:
        adapter.attach(module)
    for parameter in module.parameters():
        if parameter.is_floating_point():  # and not quantized
            parameter.data = parameter.data.to(dtype)
    if shards > 1:
        mesh = init_device_mesh(device.type, (shards,))
        for part in (*find_blocks(module), module):
            fully_shard(part, mesh=mesh)
    materialize(module, weights, adapter, device)
    return module.eval()


class _Alive(transformers.LogitsProcessor):
    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        liveness.tick()
        return scores


@torch.no_grad()
def greedy_answers(
    module: Any, prompts: Sequence[list[int]], most: int, stops: list[int], in_step: bool
) -> list[list[int]]:
    """Without their stop tokens. `in_step`: all ranks call it together, and none stops before the last."""
    width = max(map(len, prompts))
    tokens = torch.tensor([[stops[0]] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.arange(width) >= torch.tensor([width - len(prompt) for prompt in prompts])[:, None]
    module.generation_config = transformers.GenerationConfig(
        max_new_tokens=most,
        do_sample=False,
        use_cache=True,
        eos_token_id=stops,
        pad_token_id=stops[0],
        disable_compile=True,
    )
    device = module.get_input_embeddings().weight.device
    inputs = {"input_ids": tokens.to(device), "attention_mask": mask.long().to(device)}
    written = module.generate(**inputs, logits_processor=[_Alive()], synced_gpus=in_step)[:, width:].tolist()
    return [row[: next((place for place, token in enumerate(row) if token in stops), None)] for row in written]
