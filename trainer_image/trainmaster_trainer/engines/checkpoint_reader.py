"""Reads whole tensors from a checkpoint of either engine, in one process, however many ranks wrote it."""

import warnings
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader

from trainmaster_trainer.runtime import liveness
from trainmaster_trainer.storage.paths import StoragePath


class CheckpointReader:
    def __init__(self, folder: StoragePath) -> None:
        self._url = folder.url
        self._entries: dict[str, Any] = FsspecReader(self._url).read_metadata().state_dict_metadata

    def key_among(self, *keys: str) -> str | None:
        return next((key for key in keys if key in self._entries), None)

    def read(self, keys: list[str]) -> dict[str, torch.Tensor]:
        found = {key: torch.empty(self._entries[key].size, dtype=self._entries[key].properties.dtype) for key in keys}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that it loads in a single process
            dcp.load(found, storage_reader=FsspecReader(self._url), no_dist=True)
        liveness.tick()
        return found
