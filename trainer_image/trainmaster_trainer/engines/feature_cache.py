"""What a frozen tower has made of each image, on the node's disk, for all its ranks and for restarts within the pod."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from trainmaster_trainer.storage.buckets import scratch


class FeatureCache:
    """It takes images until it is full, and then keeps those: in a shuffled epoch, no later one is needed sooner."""

    def __init__(self, tower: Iterable[torch.Tensor], most_bytes: float, writers: int) -> None:
        # A reference, or an export with a tuned tower, must not get another tower's features.
        sums = torch.stack([each.detach().sum(dtype=torch.float64) + each.element_size() for each in tower]).cpu()
        self._top = scratch() / "image-features"
        self._folder = self._top / xxhash.xxh3_64_hexdigest(sums.numpy().tobytes())
        self._folder.mkdir(parents=True, exist_ok=True)
        used = sum(file.stat().st_size for file in self._top.glob("*/*.safetensors"))
        self._room, self._pending = (most_bytes - used) / writers, dict[int, torch.Tensor]()
        self._writer = ThreadPoolExecutor(1, "image-features")

    def get(self, key: int) -> torch.Tensor | None:
        if (found := self._pending.get(key)) is not None:
            return found
        file = self._folder / f"{-key:x}.safetensors"
        return load_file(file)["features"] if file.exists() else None

    def put(self, key: int, features: torch.Tensor) -> None:
        if features.nbytes <= self._room:
            self._room, self._pending[key] = self._room - features.nbytes, features
            self._writer.submit(self._write, key)

    def _write(self, key: int) -> None:
        """On a thread, since it waits for the GPU."""
        partial = self._folder / f"{-key:x}.{os.getpid()}"
        try:
            save_file({"features": self._pending[key].cpu()}, partial)
            partial.rename(partial.with_suffix(".safetensors"))
        except (OSError, SafetensorError):  # a full disk only costs time
            self._room = 0
            partial.unlink(missing_ok=True)
        finally:
            del self._pending[key]
