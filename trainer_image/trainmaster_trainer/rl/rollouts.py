"""Has answers written by the weights that are being trained."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from trainmaster_trainer.data.balancing import balance
from trainmaster_trainer.engines.base import PolicyEngine
from trainmaster_trainer.engines.images import ImageInputs
from trainmaster_trainer.models.weights import assign, tied_groups
from trainmaster_trainer.runtime.stopping import Stopped, StopRequest
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.sampling.base import Answer, Request
from trainmaster_trainer.sampling.sampler import Sampler


@dataclass(frozen=True)
class Rollouts:
    answers: list[list[Answer]]  # for each request
    version: int  # of the weights that wrote them


class RolloutEngine(Protocol):
    lag: int  # how many steps ahead it may be asked
    is_trainers_own: bool  # whether its probabilities are the trainer's, so that no ratio must correct for them

    def start(self, requests: Sequence[Request], temperature: float) -> Callable[[], Rollouts]:
        """With the present weights. All ranks call it, and then what it returns, which may raise Stopped."""

    def close(self) -> None: ...


def share_of(requests: Sequence[Request], number: int, count: int) -> list[int]:
    """The requests of one of several writers, longest first."""
    costs = [len(each.prompt) + len(each.seeds) * each.most_tokens for each in requests]
    return balance(range(len(requests)), costs, count)[number]


def in_order(shares: Sequence[dict[int, list[Answer]] | None]) -> list[list[Answer]]:
    found = {number: answers for share in shares for number, answers in (share or {}).items()}
    return [found[number] for number in range(len(found))]


@dataclass
class BuiltinRollouts:
    """Each rank answers its share with a second module, which borrows the engine's weights.

    That module has none of FSDP's hooks and no compiled code, so ranks need not keep step with each other.
    """

    engine: PolicyEngine
    module: Any  # without weights
    stops: list[int]
    most_tokens: int  # in the cache
    most_answers: int
    world: World
    stop: StopRequest
    say: Callable[[str], None]
    is_trainers_own: bool
    images: ImageInputs | None = None
    has_frozen_tower: bool = True

    lag = 0

    def __post_init__(self) -> None:
        with self._with_weights():
            self.sampler = Sampler(self.module, self.stops, images=self.images)
            if self.images and self.has_frozen_tower:
                self.images.keep_features()
        if self.sampler.why_plain:
            self.say(f"Answers are written by transformers' generate, which is slower: {self.sampler.why_plain}.")

    @contextlib.contextmanager
    def _with_weights(self) -> Iterator[None]:
        tensors, module = self.engine.whole_tensors(), self.module
        empty = {name: module.get_parameter(name) for names in tied_groups(module) for name in names}
        for names in (names for names in tied_groups(module) if names[0] in tensors):
            parameter = torch.nn.Parameter(tensors[names[0]], requires_grad=False)
            for name in names:
                assign(module, name, parameter)
        for name in tensors.keys() - empty.keys():
            assign(module, name, tensors[name])
        yield
        for name, parameter in empty.items():
            assign(module, name, parameter)

    def _batches(self, requests: Sequence[Request]) -> Iterator[list[int]]:
        batch: list[int] = []
        for number in share_of(requests, self.world.rank, self.world.size):
            joined, width = [requests[each] for each in (*batch, number)], len(requests[number].seeds)
            per_row = max(len(each.prompt) for each in joined) + width * max(each.most_tokens for each in joined)
            if batch and (len(joined) * per_row > self.most_tokens or len(joined) * width > self.most_answers):
                yield batch
                batch = []
            batch.append(number)
        yield from filter(None, [batch])

    def start(self, requests: Sequence[Request], temperature: float) -> Callable[[], Rollouts]:
        own: dict[int, list[Answer]] = {}
        with self._with_weights():
            for batch in (each for each in self._batches(requests) if not self.stop.is_made):
                written = self.sampler.answers(
                    [requests[each] for each in batch], temperature, lambda: self.stop.is_made
                )
                own |= zip(batch, written, strict=True)
        shares = self.world.on_every_rank(lambda: None if self.stop.is_made else own)
        if any(share is None for share in shares):
            raise Stopped
        rollouts = Rollouts(in_order(shares), self.engine.version)
        return lambda: rollouts

    def close(self) -> None:
        pass
