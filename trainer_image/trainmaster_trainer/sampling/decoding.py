"""One batch of answers in the making, on our own cache."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from trainmaster.planning.memory import PROMPT_TOKENS_AT_ONCE
from trainmaster_trainer.data.images.layout import grid_positions
from trainmaster_trainer.data.trees import Forest
from trainmaster_trainer.engines.attention import Pack, varlen_kernel
from trainmaster_trainer.engines.images import ImageInputs
from trainmaster_trainer.runtime import liveness
from trainmaster_trainer.sampling.base import Answer, Request
from trainmaster_trainer.sampling.cache import KeyValueCache, NextTokens, ReadingPrompts
from trainmaster_trainer.sampling.choosing import choose

_WORTH_SHRINKING = 0.75  # of the grid


def _stretches(lengths: Sequence[int]) -> Iterator[slice]:
    """Of prompts that are read in one forward pass."""
    start = tokens = 0
    for end, length in enumerate(lengths):
        if end > start and tokens + length > PROMPT_TOKENS_AT_ONCE:
            yield slice(start, end)
            start, tokens = end, 0
        tokens += length
    yield slice(start, len(lengths))


class Decoding:
    """`step` changes tensors in place and reads none, so a CUDA graph can replay it until `drop` or `grow`."""

    def __init__(
        self,
        module: Any,
        requests: Sequence[Request],
        temperature: float,
        stops: Sequence[int],
        images: ImageInputs | None = None,
    ) -> None:
        self._images = images
        self._module, self._requests, self._temperature, self._stops = module, requests, temperature, stops
        self._device, width = module.get_input_embeddings().weight.device, len(requests[0].seeds)
        lengths, self.most_tokens = [len(each.prompt) for each in requests], max(each.most_tokens for each in requests)
        self.cache = KeyValueCache(self._tensor(lengths), max(lengths), width)
        self._grid = list(range(len(requests) * width))  # each unfinished answer's place in it
        # Of each unfinished answer: its number, its seed, its first position, its limit, and its last token.
        starts = list(map(self._first_position, requests))
        facts = [
            (seed, start, each.most_tokens, 0)
            for each, start in zip(requests, starts, strict=True)
            for seed in each.seeds
        ]
        self._unfinished = self._tensor([self._grid, *zip(*facts, strict=True)])
        self._slots, self._stop_tokens = self._tensor(self._grid), self._tensor([*stops, -1])
        self.ended = torch.zeros(len(facts), dtype=torch.bool, device=self._device)
        self._place = torch.zeros((), dtype=torch.int64, device=self._device)  # of the token that is chosen next
        # Tokens, log-probabilities and entropies. fp32 holds any token's number exactly.
        self._written = torch.zeros(len(facts), self.most_tokens, 3, device=self._device)
        first_logits = torch.cat([self._read(rows) for rows in _stretches(lengths)])
        self._write(first_logits[:, None].expand(-1, width, -1).flatten(0, 1))

    def _first_position(self, request: Request) -> int:
        if self._images and self._images.family.has_grid_positions:
            return int(grid_positions(np.array(request.prompt), self._images.library).max()) + 1
        return len(request.prompt)

    def _tensor(self, values: Any) -> torch.Tensor:
        return torch.from_numpy(np.asarray(values, np.int64)).to(self._device, non_blocking=True)

    def _read(self, rows: slice) -> torch.Tensor:
        """Computes the prompts, and what they have in common once. Returns the logits after each."""
        forest = Forest.of([np.array(each.prompt, np.int64) for each in self._requests[rows]])
        longest = max(map(len, forest.paths))
        kernel = varlen_kernel(self._device, self._module.get_input_embeddings().weight.dtype)
        pack = Pack.of(tuple(forest.lengths), longest + 1, self._device, kernel)
        pack = pack.as_forest(tuple(map(len, forest.branches)), self._tensor(np.concatenate(forest.branches)))
        places = self._tensor([np.pad(path, (longest - len(path), 0)) for path in forest.paths])
        liveness.tick()
        tokens = self._tensor(forest.tokens.clip(0))[None]
        images = self._images.load(forest.tokens[None], forest.paths) if self._images else None
        images = images.changed(lambda each: each.to(self._device, non_blocking=True)) if images else None
        with self._images.embedded(tokens, images) if self._images else nullcontext({"input_ids": tokens}) as inputs:
            return self._module(
                **{"position_ids": self._tensor(forest.positions)[None]} | inputs,
                use_cache=False,
                logits_to_keep=places[:, -1],
                step=ReadingPrompts(self.cache, pack.with_images(images), rows, places),
            ).logits[0]

    def _write(self, logits: torch.Tensor) -> None:
        numbers, seeds, _, limits, last = self._unfinished
        tokens, log_probs, entropies = choose(logits, self._temperature, seeds, self._place)
        found = torch.stack([tokens.float(), log_probs, entropies], dim=1)
        self._written.flatten(0, 1).index_copy_(0, numbers * self.most_tokens + self._place, found)
        last.copy_(tokens)
        self._place += 1
        self.ended |= (tokens[:, None] == self._stop_tokens).any(dim=1) | (limits <= self._place)

    def step(self) -> None:
        _, _, starts, limits, last = self._unfinished
        # An answer that has ended stays until it is dropped, and must not run past the model's positions meanwhile.
        positions, attention = (
            starts + limits.minimum(self._place) - 1,
            NextTokens(self.cache, self._slots, self._place - 1),
        )
        self._write(
            self._module(input_ids=last[None], position_ids=positions[None], use_cache=False, step=attention).logits[0]
        )

    def drop(self, ended: list[bool]) -> None:
        """Those answers leave the batch at once, and the cache when that frees enough to pay for the copy."""
        kept = [number for number, has_ended in enumerate(ended) if not has_ended]
        self._grid, cache = [self._grid[number] for number in kept], self.cache
        rows = {row: list(slots) for row, slots in itertools.groupby(self._grid, lambda slot: slot // cache.width)}
        width = max(map(len, rows.values()))
        if len(rows) * width <= _WORTH_SHRINKING * cache.rows * cache.width:
            filled = [slot for slots in rows.values() for slot in slots + slots[:1] * (width - len(slots))]
            cache.keep(self._tensor(list(rows)), self._tensor(filled))
            self._grid = [
                row * width + column for row, slots in enumerate(rows.values()) for column in range(len(slots))
            ]
        self._unfinished, self._slots = self._unfinished[:, self._tensor(kept)], self._tensor(self._grid)
        self.ended = self.ended.new_zeros(len(kept))

    def answers(self) -> list[list[Answer]]:
        written = iter(self._written.cpu().numpy())
        own = ([next(written)[: each.most_tokens].T for _ in each.seeds] for each in self._requests)
        return [[Answer.of(each[0].astype(int).tolist(), each[1], each[2], self._stops) for each in row] for row in own]
