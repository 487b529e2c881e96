"""evaluation.generate. The answers come from a model that is loaded for them, while no engine is in memory.

So they are the source's and the export's own on either engine, and cannot change or cost the training.
"""

import functools
import gc
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from trainmaster.api.recipe import Generate
from trainmaster_trainer.adapters.base import Adapter
from trainmaster_trainer.data.chats.tokenizer import ChatTokenizer
from trainmaster_trainer.data.examples import Dataset
from trainmaster_trainer.engines.fsdp2.generating import greedy_answers, load_for_inference
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.models.weights import FirstWeights
from trainmaster_trainer.output.cache import cached, find_cached
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.output.scores import digest
from trainmaster_trainer.runtime.stopping import StopRequest
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.training.questions import Question, batches_of, longest_answer, questions_of

_ROWS_PER_PART = 256  # what a restart can lose
_WHOLE_SHARE, _BATCH_SHARE = 0.6, 0.2  # of a rank's memory: for a model that is not sharded, and for a batch


class Stopped(Exception):
    """The pod was told to stop."""


@dataclass(frozen=True)
class Weights:
    model: ModelDescription
    files: ModelFiles | None  # None for random ones
    adapter: Callable[[], Adapter | None]


@dataclass
class Answering:
    settings: Generate
    dataset: Dataset
    is_squad: bool
    model: ModelDescription
    seed: int
    dtype: torch.dtype
    memory: float | None  # of a rank
    is_quantized: bool
    output: OutputFolder
    world: World
    stop: StopRequest

    @functools.cached_property
    def _stops(self) -> list[int]:
        return list(dict.fromkeys([*self.model.stop_tokens, *ChatTokenizer(self.model).stop_tokens()]))

    @functools.cached_property
    def most_tokens(self) -> int:
        if "max_new_tokens" in self.settings.model_fields_set:
            return self.settings.max_new_tokens
        return max(self.settings.max_new_tokens, longest_answer(self.dataset) * 3 // 2)

    @functools.cached_property
    def questions(self) -> list[Question]:
        return questions_of(self.dataset, self.model, self._stops, self.most_tokens)

    @property
    def _is_sharded(self) -> bool:
        size = (self.model.shape.parameters if self.model.shape else math.inf) * (
            0.6 if self.is_quantized else self.dtype.itemsize
        )
        return self.world.size > 1 and size > _WHOLE_SHARE * (self.memory or math.inf)

    def _batches(self, numbers: range) -> list[list[int]]:
        shape, rows = self.model.shape, min(64 if self.world.on_gpu else 8, math.ceil(len(numbers) / self.world.size))
        # A token's keys and values, and what a block holds of it while the prompt is read.
        per_token = self.dtype.itemsize * (2 * shape.layers * shape.key_width + 32 * shape.hidden) if shape else 1 << 20
        return batches_of(self.questions, numbers, rows, int(_BATCH_SHARE * (self.memory or 16 << 30) / per_token))

    def _load(self, weights: Weights) -> Any:
        world, files = self.world, self.world.on_each_node(weights.files.fetch_weights) if weights.files else []
        adapter, loaded = weights.adapter(), []

        def load() -> None:
            first = FirstWeights(weights.model, files, self.seed, world.device)
            shards = world.size if self._is_sharded else 1
            loaded.append(load_for_inference(weights.model, first, adapter, self.dtype, world.device, shards))

        world.on_every_rank(load)
        return loaded[0]

    def _answer_part(self, module: Any, numbers: range) -> list[str]:
        batches, world, answers = self._batches(numbers), self.world, dict[int, str]()

        def answer(batch: list[int]) -> dict[int, str]:
            if not (batch or self._is_sharded):
                return {}
            asked = [self.questions[number] for number in batch] or [replace(self.questions[0], most_tokens=1)]
            written = greedy_answers(
                module, [each.prompt for each in asked], asked[0].most_tokens, self._stops, self._is_sharded
            )
            return {
                number: self.model.tokenizer.decode(tokens).strip()
                for number, tokens in zip(batch, written, strict=False)
            }

        for start in range(0, len(batches), world.size):
            if world.any(self.stop.is_made)[0]:
                raise Stopped
            own = batches[start + world.rank] if start + world.rank < len(batches) else []
            for found in world.on_every_rank(functools.partial(answer, own)):
                answers |= found
        return [answers[number] for number in numbers]

    def answers(self, weights: Weights, key: str) -> list[str]:
        """Parts that an earlier launch has finished are taken from the cache. Raises Stopped, or a Failure."""
        module, answers, output = functools.cache(lambda: self._load(weights)), list[str](), self.output

        def part(numbers: range) -> list[str]:
            name = digest(key, numbers.start)
            if found := self.world.on_leader(lambda: find_cached(output, name)):
                return found[1]["answers"]
            written = self._answer_part(module(), numbers)
            self.world.on_leader(lambda: cached(output, name, lambda _: {"answers": written}))
            return written

        free_memory()
        try:
            for start in range(0, len(self.questions), _ROWS_PER_PART):
                answers += part(range(len(self.questions))[start : start + _ROWS_PER_PART])
        finally:
            module.cache_clear()
            free_memory()
        return answers


def free_memory() -> None:
    gc.unfreeze()
    gc.collect()
    torch.cuda.empty_cache()
