"""Where the images lie in a micro-batch."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from trainmaster_trainer.models.families.vision import Vision
from trainmaster_trainer.models.images.library import ImageLibrary, runs_of


@dataclass(frozen=True)
class BatchImages:
    inputs: dict[int, Any]  # by key: its features if they were kept, else its pixels. They stay on the host until used
    places: torch.Tensor  # of the images' tokens among the flattened ones
    sources: torch.Tensor  # for each, its row among the features of all `inputs`
    positions: torch.Tensor | None = None  # (3, rows, width), where they follow an image's grid
    # Where an image's tokens see all of it: each one's tokens are a stretch of `places`, and see these keys.
    lengths: tuple[int, ...] = ()
    key_places: torch.Tensor | None = None
    key_lengths: tuple[int, ...] = ()

    def changed(self, change: Callable[[torch.Tensor], Any]) -> "BatchImages":
        return replace(self, **{name: change(value) for name, value in vars(self).items() if torch.is_tensor(value)})


def grid_positions(tokens: np.ndarray, library: ImageLibrary) -> np.ndarray:
    """Time, row and column. Text advances all three, and goes on after the largest of an image."""
    positions, end_before, following = np.empty((3, len(tokens)), np.int64), 0, 0
    for start, end in (*runs_of(tokens), (len(tokens), len(tokens))):
        positions[:, end_before:start] = following + np.arange(start - end_before)
        following += start - end_before
        if start < end:
            rows, columns = np.divmod(np.arange(end - start), library.entry(tokens[start])["columns"])
            positions[:, start:end] = following + np.stack([0 * rows, rows, columns])
            following = positions[:, start:end].max() + 1
        end_before = end
    return positions


def lay_out(tokens: np.ndarray, paths: Sequence[np.ndarray], library: ImageLibrary, family: Vision) -> BatchImages:
    """`paths`: for each example, the indices of its tokens among the flattened ones. It loads no inputs."""
    flat, first_rows, rows = tokens.reshape(-1), dict[int, int](), 0
    stretches: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}  # a shared one is there once
    positions = np.zeros((3, len(flat)), np.int64)
    for path in paths:
        own, seen = flat[path], Counter[int]()
        for start, end in runs_of(own):
            key = int(own[start])
            count = int(library.entry(key)["tokens"])
            if key not in first_rows:
                first_rows[key], rows = rows, rows + count
            sources = first_rows[key] + (seen[key] + np.arange(end - start)) % count
            # One example may have an image twice in a row where another has it once.
            if end - start > len(stretches.get(path[start], [()])[0]):
                stretches[path[start]] = path[start:end], sources, path[:end]
            seen[key] += end - start
        if family.has_grid_positions:
            positions[:, path] = grid_positions(own, library)
    places, sources, keys = zip(*stretches.values(), strict=True)
    joined = [torch.from_numpy(np.concatenate(each)) for each in (places, sources)]
    found = BatchImages(dict.fromkeys(first_rows), joined[0], joined[1])
    if family.attends_within_images:
        lengths, key_lengths = tuple(map(len, places)), tuple(map(len, keys))
        return replace(
            found, lengths=lengths, key_places=torch.from_numpy(np.concatenate(keys)), key_lengths=key_lengths
        )
    return (
        replace(found, positions=torch.from_numpy(positions).view(3, *tokens.shape))
        if family.has_grid_positions
        else found
    )
