"""evaluation.generate. The answers come from a model that is loaded for them, while no engine is in memory.

So they are the source's and the export's own on either engine, and cannot change or cost the training.
"""

import functools
import gc
import math
from dataclasses import dataclass, replace

import torch

from trainmaster.api.evaluation import Generate
from trainmaster_trainer.engines.base import COMPUTE_DTYPES
from trainmaster_trainer.engines.images import ImageInputs
from trainmaster_trainer.evaluation.base import Weights
from trainmaster_trainer.evaluation.questions import Questions, batches_of
from trainmaster_trainer.output.cache import cached, find_cached
from trainmaster_trainer.output.results import Results
from trainmaster_trainer.output.scores import digest
from trainmaster_trainer.runtime.stopping import Stopped, StopRequest
from trainmaster_trainer.sampling.base import Request
from trainmaster_trainer.sampling.plain import greedy_settings
from trainmaster_trainer.sampling.sampler import Sampler

_ROWS_PER_PART = 256  # what a restart can lose
_WHOLE_SHARE, _BATCH_SHARE = 0.6, 0.2  # of a rank's memory: for a model that is not sharded, and for a batch


Answer = tuple[str, bool]  # its text, and whether it was cut before the model had ended it


@dataclass
class Generation:
    results: Results
    questions: Questions
    memory: float | None  # of a rank
    stop: StopRequest

    def __post_init__(self) -> None:
        results, spec = self.results, self.results.spec
        self.settings = spec.evaluation.generate or Generate()
        self.model, self.output, self.world = results.model, results.output, results.world
        self.dtype, self.is_quantized = COMPUTE_DTYPES[results.plan.precision], bool(spec.lora and spec.lora.quantize)

    @property
    def is_sharded(self) -> bool:
        size = (self.model.shape.parameters if self.model.shape else math.inf) * (
            0.6 if self.is_quantized else self.dtype.itemsize
        )
        return self.world.size > 1 and size > _WHOLE_SHARE * (self.memory or math.inf)

    def _batches(self, numbers: range) -> list[list[int]]:
        shape, rows = self.model.shape, min(64 if self.world.on_gpu else 8, math.ceil(len(numbers) / self.world.size))
        # A token's keys and values, and what a block holds of it while the prompt is read.
        per_token = self.dtype.itemsize * (2 * shape.layers * shape.key_width + 32 * shape.hidden) if shape else 1 << 20
        return batches_of(
            self.questions.asked, numbers, rows, int(_BATCH_SHARE * (self.memory or 16 << 30) / per_token)
        )

    def _answer_part(self, sampler: Sampler, numbers: range) -> list[Answer]:
        batches, world, answers = self._batches(numbers), self.world, dict[int, Answer]()
        questions, decode = self.questions.asked, self.model.tokenizer.decode

        def answer(batch: list[int]) -> dict[int, Answer]:
            if not (batch or self.is_sharded):
                return {}
            asked = [questions[number] for number in batch] or [replace(questions[0], most_tokens=1)]
            requests = [Request(each.prompt, each.most_tokens) for each in asked]
            written = sampler.answers(requests, 0, lambda: self.stop.is_made)
            return {
                number: (decode(each.text_tokens).strip(), each.is_cut)
                for number, (each,) in zip(batch, written, strict=False)
            }

        for start in range(0, len(batches), world.size):
            own = batches[start + world.rank] if start + world.rank < len(batches) else []
            for found in world.on_every_rank(functools.partial(answer, own)):
                answers |= found
            if world.any(self.stop.is_made)[0]:  # and so these answers may have been given up
                raise Stopped
        return [answers[number] for number in numbers]

    def answers(self, weights: Weights, key: str) -> list[Answer]:
        """Parts that an earlier launch has finished are taken from the cache. Raises Stopped, or a Failure."""
        settings, stops, is_sharded = greedy_settings(self.model.generation), self.questions.stops, self.is_sharded
        answers, output = list[Answer](), self.output

        @functools.cache
        def sampler() -> Sampler:
            self.results.make_room()
            free_memory()
            module = weights.load(self.results, is_sharded)
            images = ImageInputs(module, self.model, self.results.spec) if self.model.images else None
            if images and not is_sharded:
                images.keep_features()
            return Sampler(module, stops, settings, is_sharded, images)

        def part(numbers: range) -> list[Answer]:
            name = digest(key, numbers.start, "with cuts")
            if found := self.world.on_leader(lambda: find_cached(output, name)):
                return found[1]["answers"]
            written = self._answer_part(sampler(), numbers)
            self.world.on_leader(lambda: cached(output, name, lambda _: {"answers": written}))
            return written

        try:
            for start in range(0, len(self.questions.asked), _ROWS_PER_PART):
                answers += part(range(len(self.questions.asked))[start : start + _ROWS_PER_PART])
        finally:
            if sampler.cache_info().misses:
                sampler.cache_clear()
                free_memory()
        return answers


def free_memory() -> None:
    gc.unfreeze()
    gc.collect()
    torch.cuda.empty_cache()
