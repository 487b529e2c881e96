"""How fast the recent steps went."""

import resource
from collections import deque

import torch

from trainmaster.api.report import Progress
from trainmaster.api.spec import Spec
from trainmaster.api.units import format_duration
from trainmaster.planning.flops import training_flops
from trainmaster.planning.gpus import card_named
from trainmaster.planning.shapes import Shape
from trainmaster_trainer.data.batching import RankBatch
from trainmaster_trainer.runtime.world import World

_STEPS_AVERAGED = 20


class Throughput:
    def __init__(self, spec: Spec, shape: Shape | None, world: World) -> None:
        self._shape = shape if shape and shape.understood else None
        self._frozen, self._on_gpu = spec.freezes_model, world.on_gpu
        card = card_named(torch.cuda.get_device_name()) if world.on_gpu else None
        self._peak_flops = card.teraflops * 1e12 * world.size if card else None
        self._recent: deque[tuple[int, int, float, float, float]] = deque(maxlen=_STEPS_AVERAGED)
        self._steps = 0

    def note(self, rank_batch: RankBatch, seconds: float, data_seconds: float) -> None:
        tokens, (computed, squares) = sum(rank_batch.lengths), rank_batch.computed
        targets = sum(size.targets for group in rank_batch.sizes for size in group)
        flops = training_flops(self._shape, self._frozen, computed, targets, squares) if self._shape else 0.0
        self._steps += 1
        if self._steps == 2:
            self._recent.clear()  # the first step compiles and allocates, and says nothing of the others
        self._recent.append((tokens, computed, flops, seconds, data_seconds))

    def fill_in(self, progress: Progress) -> None:
        if not self._recent:
            return
        tokens, computed, flops, seconds, waited = (
            sum(column) / len(self._recent) for column in zip(*self._recent, strict=True)
        )
        progress.tokens_per_second = round(tokens / seconds)
        progress.shared_tokens = round(1 - computed / tokens, 3) if tokens else None
        progress.step_seconds, progress.data_wait_seconds = round(seconds, 4), round(waited, 4)
        progress.eta = format_duration((progress.max_steps - progress.step) * seconds)
        progress.mfu = round(flops / seconds / self._peak_flops, 3) if flops and self._peak_flops else None
        progress.peak_memory_bytes = (
            torch.cuda.max_memory_allocated()
            if self._on_gpu
            else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        )
