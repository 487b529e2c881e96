"""Writes the trained model as `from_pretrained` expects it."""

import copy
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import transformers

from trainmaster_trainer.data.chats.tokenizer import ChatTokenizer
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.models.weights import write_tensors
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.storage.paths import StoragePath

_SHARD_BYTES = 4_000_000_000


def write_model(
    folder: StoragePath,
    weights: Iterator[tuple[str, torch.Tensor]],
    model: ModelDescription,
    dtype: torch.dtype,
    world: World,
    tag: str = "",
) -> None:
    """Every rank takes part in gathering each tensor. Rank 0 writes, and holds one file's worth at most.

    `tag` sets the shards' names apart from those of the model that this one replaces.
    """
    files: dict[str, str] = {}
    total_bytes = 0
    for number, (shard, size, is_last) in enumerate(_shards(weights, dtype, keep=world.is_leader), start=1):
        name = "model.safetensors" if is_last and number == 1 else f"model-{number:05d}{tag}.safetensors"
        # The others wait here, where waiting has no time limit, and not in the next gather.
        world.on_leader(partial(_write_shard, shard, folder, name))
        files |= dict.fromkeys(shard, name)
        total_bytes += size

    def describe() -> None:
        local = folder.staging()
        if "model.safetensors" not in files.values():
            index = {"metadata": {"total_size": total_bytes}, "weight_map": files}
            (local / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        config = copy.deepcopy(model.config)
        config.dtype, config.architectures = dtype, [type(model.skeleton()).__name__]
        config.save_pretrained(local)
        write_text_settings(local, model)

    world.on_leader(describe)


def _shards(
    weights: Iterator[tuple[str, torch.Tensor]], dtype: torch.dtype, keep: bool
) -> Iterator[tuple[dict[str, torch.Tensor], int, bool]]:
    shard: dict[str, torch.Tensor] = {}
    size = 0
    for name, tensor in weights:
        kind = dtype if tensor.is_floating_point() else tensor.dtype
        if size and size + tensor.numel() * kind.itemsize > _SHARD_BYTES:
            yield shard, size, False
            shard.clear()
            size = 0
        if keep:
            shard[name] = tensor.to("cpu", kind, copy=True, memory_format=torch.contiguous_format)
        size += tensor.numel() * kind.itemsize
    yield shard, size, True


def _write_shard(shard: dict[str, torch.Tensor], folder: StoragePath, name: str) -> None:
    write_tensors(shard, folder.staging() / name)
    folder.publish()


def write_text_settings(folder: Path, model: ModelDescription) -> None:
    """The tokenizer, and generation settings that stop where training taught the model to."""
    if model.tokenizer is not None:
        model.tokenizer.save_pretrained(folder)
    if model.classifies:  # for an adapter, which has no config.json
        (folder / "labels.json").write_text(json.dumps(list(model.config.id2label.values())))
    if not model.writes_text:
        return
    generation = copy.deepcopy(model.generation) or transformers.GenerationConfig.from_model_config(model.config)
    stops = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    taught = [] if model.tokenizer is None else [model.tokenizer.eos_token_id, *ChatTokenizer(model).stop_tokens()]
    if new := [token for token in taught if token not in (None, *stops)]:
        generation.eos_token_id = [token for token in dict.fromkeys([*stops, *new]) if token is not None]
    # save_pretrained refuses settings that some published models have, which would cost the whole export.
    generation.to_json_file(folder / "generation_config.json")
