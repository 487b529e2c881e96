"""Writes the trained model as `from_pretrained` expects it."""

import json
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import torch

from trainmaster_trainer.adapters.base import Adapter, Tensors
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.models.weights import write_tensors
from trainmaster_trainer.output.source_files import write_config, write_text_settings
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
    on_each_node: bool = False,
) -> None:
    """Every rank takes part in gathering each tensor. Rank 0 writes, and holds one file's worth at most.

    `tag` sets the shards' names apart from those of the model that this one replaces.
    """
    files: dict[str, str] = {}
    on_writers, is_writer = (
        (world.on_each_node, not world.local_rank) if on_each_node else (world.on_leader, world.is_leader)
    )
    total_bytes, exact = 0, model.skeleton()._keep_in_fp32_modules_strict or ()
    for number, (shard, size, is_last) in enumerate(_shards(weights, dtype, exact, keep=is_writer), start=1):
        name = "model.safetensors" if is_last and number == 1 else f"model-{number:05d}{tag}.safetensors"
        # The others wait here, where waiting has no time limit, and not in the next gather.
        on_writers(partial(_write_shard, shard, folder, name))
        files |= dict.fromkeys(shard, name)
        total_bytes += size

    def describe() -> None:
        local = folder.staging()
        if "model.safetensors" not in files.values():
            index = {"metadata": {"total_size": total_bytes}, "weight_map": files}
            (local / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        write_description(local, model, dtype)

    on_writers(describe)


def write_description(folder: Path, model: ModelDescription, dtype: torch.dtype) -> None:
    write_config(folder, model, dtype)
    write_text_settings(folder, model)


def write_adapter(folder: StoragePath, name: str, adapter: Adapter, trained: Tensors, model: ModelDescription) -> None:
    adapter.write(name, folder.staging(), trained)
    if adapter.needs_text_settings:
        write_text_settings(folder.staging(), model)


def _shards(
    weights: Iterator[tuple[str, torch.Tensor]], dtype: torch.dtype, exact: Iterable[str], keep: bool
) -> Iterator[tuple[dict[str, torch.Tensor], int, bool]]:
    shard: dict[str, torch.Tensor] = {}
    size = 0
    for name, tensor in weights:
        kind = dtype if tensor.is_floating_point() and not any(part in name for part in exact) else tensor.dtype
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
