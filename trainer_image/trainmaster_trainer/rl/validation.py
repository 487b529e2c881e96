"""The reward of greedy answers to held-out rows. Its negative stands for the validation loss."""

from dataclasses import dataclass

import numpy as np

from trainmaster_trainer.data.corpus import Corpus
from trainmaster_trainer.data.examples import Dataset, draws_of
from trainmaster_trainer.data.order import set_names
from trainmaster_trainer.engines.base import Engine
from trainmaster_trainer.evaluation.intervals import Measurement, by_set, jackknife
from trainmaster_trainer.output.scores import digest
from trainmaster_trainer.rl.batches import request_for
from trainmaster_trainer.rl.rewards import Rewards
from trainmaster_trainer.rl.rollouts import RolloutEngine
from trainmaster_trainer.runtime.stopping import Stopped
from trainmaster_trainer.sampling.base import GiveUp


@dataclass(frozen=True)
class RewardValidation:
    corpus: Corpus
    rollouts: RolloutEngine
    rewards: Rewards

    def in_parts(
        self, engine: Engine, give_up: GiveUp, rows: Dataset | None = None
    ) -> tuple[dict[str, float], Measurement] | None:
        dataset, settings = rows or self.corpus.validation, self.rewards.settings
        assert dataset
        examples = [draw.group()[0] for draw in draws_of(dataset)]
        requests = [request_for(each, self.rewards, (0,)) for each in examples]
        try:
            answers = self.rollouts.start(requests, 0)().answers
        except Stopped:
            return None
        # Always as at the last step, so that a reward which changes with the step measures all models alike.
        last = max(1, self.corpus.max_steps)
        scored = self.rewards.score(examples, answers, {"global_step": last, "max_steps": last, "epoch": 0.0})
        values = np.hstack([scored.totals, scored.parts[:, 0]])
        names = ["reward", *(f"rewards/{name}" for name in settings.reward_names)]

        def means(total: np.ndarray) -> dict[str, float]:
            return {name: float(points / count) for name, points, count in zip(names, *total, strict=True) if count}

        key = digest(
            [each.prompt for each in requests],
            [each.digest for each in self.rewards.sources],
            [each.to_json() for each in settings.rewards],
            settings.max_new_tokens,
        )
        table = np.stack([np.nan_to_num(values), ~np.isnan(values)], axis=1)

        def measure(chosen: np.ndarray) -> Measurement:
            return jackknife(table[chosen], means, len(chosen), key).model_copy(update={"of_users": names})

        measured = by_set(set_names(dataset), measure)
        length = float(np.mean([len(each.tokens) for (each,) in answers]))
        return {"loss": -measured.scores.get("reward", 0.0), **measured.scores, "completionLength": length}, measured

    def metrics(self, engine: Engine, give_up: GiveUp, rows: Dataset | None = None) -> dict[str, float] | None:
        return found[0] if (found := self.in_parts(engine, give_up, rows)) else None

    def baseline(self, engine: Engine, give_up: GiveUp) -> Measurement | None:
        return found[1] if (found := self.in_parts(engine, give_up)) else None
