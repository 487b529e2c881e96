"""The key-value cache. A prompt's keys are there once, and all of its answers attend to them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AttentionInterface

from trainmaster_trainer.engines.attention import Pack, attend

CACHED_ATTENTION = "trainmaster_cached"


@dataclass
class KeyValueCache:
    """Answers lie in a grid, with a row for each prompt. Prompts end at the same place, so that windows are alike."""

    prompt_lengths: torch.Tensor
    longest: int
    width: int  # of the grid
    capacity: int = 0  # tokens of each answer
    prompts: dict[object, list[torch.Tensor]] = field(default_factory=dict)  # by layer: (rows, heads, tokens, size)
    answers: dict[object, list[torch.Tensor]] = field(default_factory=dict)  # (rows x width, heads, tokens, size)

    @property
    def rows(self) -> int:
        return len(self.prompt_lengths)

    def grow(self, capacity: int) -> None:
        for layer, of_prompts in self.prompts.items():
            empty = [each.new_zeros(self.rows * self.width, each.shape[1], 0, each.shape[3]) for each in of_prompts]
            self.answers[layer] = [
                F.pad(each, (0, 0, 0, capacity - self.capacity)) for each in self.answers.get(layer, empty)
            ]
        self.capacity = capacity

    def keep(self, rows: torch.Tensor, slots: torch.Tensor) -> None:
        """`slots`: for each place of the new grid, the place that it had."""
        for layer in self.prompts:
            if len(rows) < self.rows:
                self.prompts[layer] = [each[rows] for each in self.prompts[layer]]
            if layer in self.answers:
                self.answers[layer] = [each[slots] for each in self.answers[layer]]
        self.prompt_lengths, self.width = self.prompt_lengths[rows], len(slots) // len(rows)


@dataclass(frozen=True)
class ReadingPrompts:
    """Attention within a forest of prompts, which leaves their keys in the cache."""

    cache: KeyValueCache
    pack: Pack
    rows: slice
    places: torch.Tensor  # for each of those rows, of its tokens in the forest

    def attend(
        self, layer: object, query: torch.Tensor, new: Sequence[torch.Tensor], window: int | None, scale: float
    ) -> torch.Tensor:
        cache = self.cache
        if layer not in cache.prompts:
            cache.prompts[layer] = [
                each.new_zeros(cache.rows, each.shape[1], cache.longest, each.shape[3]) for each in new
            ]
        for kept, each in zip(cache.prompts[layer], new, strict=True):
            kept[self.rows, :, -self.places.shape[1] :] = each[0][:, self.places].transpose(0, 1)
        return attend(query, new[0], new[1], self.pack, True, window, 0.0, scale)


@dataclass(frozen=True)
class NextTokens:
    """Attention of one new token for each unfinished answer. It never waits for the GPU."""

    cache: KeyValueCache
    slots: torch.Tensor  # of those answers in the grid
    place: torch.Tensor  # of the new token in its answer
    masks: dict[int | None, torch.Tensor] = field(default_factory=dict)

    def _hidden(self, window: int | None) -> torch.Tensor:
        if window not in self.masks:
            cache = self.cache
            places = torch.arange(-cache.longest, cache.capacity, device=self.place.device)
            hidden = (places < -cache.prompt_lengths[:, None]) | (places > self.place)
            self.masks[window] = (hidden | (places <= self.place - window) if window else hidden)[:, None, None, None]
        return self.masks[window]

    def _on_grid(self, tensor: torch.Tensor) -> torch.Tensor:
        """From (1, heads, answers, size)."""
        flat, size = tensor[0].transpose(0, 1), self.cache.rows * self.cache.width
        return flat if len(flat) == size else flat.new_zeros(size, *flat.shape[1:]).index_copy_(0, self.slots, flat)

    def attend(
        self, layer: object, query: torch.Tensor, new: Sequence[torch.Tensor], window: int | None, scale: float
    ) -> torch.Tensor:
        cache, rows, width = self.cache, self.cache.rows, self.cache.width
        (prompt_keys, prompt_values), (keys, values) = cache.prompts[layer], cache.answers[layer]
        for kept, each in zip((keys, values), new, strict=True):
            kept.index_copy_(2, self.place[None], self._on_grid(each)[:, :, None].to(kept.dtype))
        heads = keys.shape[1]

        def by_prompt(tensor: torch.Tensor, shared: torch.Tensor) -> torch.Tensor:
            """All of a prompt's answers in one product, which reads its part of the cache once."""
            product = tensor.transpose(1, 2).flatten(2, 3) @ shared
            return product.unflatten(2, (width, -1)).transpose(1, 2)

        queries = (self._on_grid(query) * scale).to(keys.dtype).reshape(rows, width, heads, -1, query.shape[-1])
        scores = [by_prompt(queries, prompt_keys.mT), queries @ keys.unflatten(0, (rows, width)).mT]
        weights = torch.cat(scores, dim=-1).masked_fill_(self._hidden(window), -torch.inf).softmax(dim=-1)
        of_prompt, of_answer = weights.split([cache.longest, cache.capacity], dim=-1)
        output = by_prompt(of_prompt, prompt_values) + of_answer @ values.unflatten(0, (rows, width))
        flat = output.reshape(rows * width, query.shape[1], -1)
        return (flat if len(self.slots) == len(flat) else flat[self.slots])[None]


def _cached_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return options["step"].attend(module, query, (key, value), sliding_window, scale).contiguous(), None


AttentionInterface.register(CACHED_ATTENTION, _cached_attention)
