"""Gives each answer its rewards."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from trainmaster.api.base import Json
from trainmaster.api.grpo import Grpo
from trainmaster.api.units import seconds
from trainmaster_trainer.data.examples import Example
from trainmaster_trainer.functions import metrics
from trainmaster_trainer.functions.pool import FunctionPool, Result, call_for
from trainmaster_trainer.functions.source import FunctionSource
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.rl.reward_model import RewardModel
from trainmaster_trainer.runtime import liveness
from trainmaster_trainer.runtime.seeds import derive_seed
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.sampling.base import Answer

_MOST_WORKERS, _MOST_LOGGED = 8, 8
_LIMIT_FIELD = "grpo.rewardTimeout"


@dataclass(frozen=True)
class Scored:
    parts: np.ndarray  # (rows, answers, rewards); NaN where a function returned None
    totals: np.ndarray  # (rows, answers); NaN where all did
    logged: dict[str, float]  # by the functions
    extras: list[dict[str, list[str]]]  # for each row, what they logged of each answer


def try_functions(settings: Grpo, sources: Sequence[FunctionSource], example: Example, columns: list[str]) -> None:
    """Calls each once, so that one which cannot work takes no GPU."""
    texts = [next(iter(example.answers), "An answer.")] * settings.generations
    state = {"global_step": 0, "max_steps": 1, "epoch": 0.0}
    for source in sources:
        pool = FunctionPool(source, 1, seconds(settings.reward_timeout), _LIMIT_FIELD)
        try:
            pool.map(
                [call_for(example.row or {}, texts, [example.tokens[-3:].tolist()] * len(texts), columns, state=state)]
            )
        finally:
            pool.close()


@dataclass
class Rewards:
    settings: Grpo
    sources: Sequence[FunctionSource]  # in the order of their rewards
    reward_model: RewardModel | None
    model: ModelDescription
    columns: list[str]
    is_squad: bool
    world: World
    _pools: dict[int, FunctionPool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Many functions wait for a service or a sandbox, so there are more workers than cores.
        size = min(_MOST_WORKERS, 2 * max(1, self.world.node_cores * self.world.nodes // self.world.size))
        numbers = [number for number, each in enumerate(self.settings.rewards) if each.function]
        for number, source in zip(numbers, self.sources, strict=True):
            self._pools[number] = FunctionPool(source, size, seconds(self.settings.reward_timeout), _LIMIT_FIELD)

    def texts(self, answers: Sequence[Answer]) -> list[str]:
        return [self.model.tokenizer.decode(each.tokens, skip_special_tokens=True) for each in answers]

    def score(self, rows: Sequence[Example], answers: Sequence[Sequence[Answer]], state: Json) -> Scored:
        """All ranks call it with the same, and each scores a share. `state`: the functions' `trainer_state`."""
        world, own = self.world, range(self.world.rank, len(rows), self.world.size)
        shares = world.on_every_rank(
            lambda: self._score_share({each: (rows[each], answers[each]) for each in own}, state)
        )
        results = [shares[number % world.size][number] for number in range(len(rows))]
        parts = np.full((len(rows), len(answers[0]), len(self.settings.rewards)), np.nan)
        logged: dict[str, list[float]] = {}
        for row, found in zip(parts, results, strict=True):
            for number, result in found.items():
                row[:, number] = np.array(result.values, float)
                for name, value in result.metrics.items():
                    logged.setdefault(f"logged/{name[:40]}", []).append(value)
        for number in (number for number, each in enumerate(self.settings.rewards) if each.model):
            assert self.reward_model
            parts[:, :, number], cut = self.reward_model.score(rows, list(map(self.texts, answers)))
            logged["rewardInputsCut"] = [cut]
        totals = np.nansum(parts * [each.weight for each in self.settings.rewards], axis=2)
        return Scored(
            parts,
            np.where(np.isnan(parts).all(axis=2), np.nan, totals),
            {name: float(np.mean(values)) for name, values in sorted(logged.items())[:_MOST_LOGGED]},
            [{name: values for each in found.values() for name, values in each.extras.items()} for found in results],
        )

    def _score_share(
        self, share: dict[int, tuple[Example, Sequence[Answer]]], state: Json
    ) -> dict[int, dict[int, Result]]:
        """By row, and by reward."""
        found: dict[int, dict[int, Result]] = {place: {} for place in share}
        calls = [
            call_for(
                row.row or {},
                self.texts(own),
                [each.tokens for each in own],
                self.columns,
                state=state,
                seed=derive_seed(state["global_step"], place),
            )
            for place, (row, own) in (share.items() if self._pools else ())
        ]
        for number, reward in enumerate(self.settings.rewards):
            if reward.metric:
                results = [self._by_metric(reward.metric, *each) for each in share.values()]
            else:
                results = self._pools[number].map(calls) if reward.function else []
            for place, result in zip(share, results, strict=False):
                found[place][number] = result
        return found

    def _by_metric(self, metric: str, row: Example, answers: Sequence[Answer]) -> Result:
        """Special tokens stay, since some mark reasoning or a call. A prompt may have opened the reasoning."""
        liveness.tick()
        decode = self.model.tokenizer.decode
        opening = "<think>" * decode(row.tokens[-6:]).rstrip().endswith("<think>")
        texts = [opening + decode(each.text_tokens) for each in answers]
        known = {text: metrics.score(metric, text, row.answers, self.is_squad) / 100 for text in set(texts)}
        return Result([known[text] for text in texts], {}, {})

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()
