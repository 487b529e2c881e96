"""A step's batch: answers to its prompts, each with its advantage."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure
from trainmaster.api.spec import Spec
from trainmaster_trainer.data.batching import NoBatch, RankBatch
from trainmaster_trainer.data.corpus import Corpus
from trainmaster_trainer.data.examples import Example, InMemory, draws_of
from trainmaster_trainer.engines.base import PolicyEngine
from trainmaster_trainer.objectives.grpo import ADVANTAGES, REFERENCE, SAMPLED, advantages_of
from trainmaster_trainer.output.checkpoints import TrainerState
from trainmaster_trainer.rl import signal
from trainmaster_trainer.rl.rewards import Rewards, Scored
from trainmaster_trainer.rl.rollouts import RolloutEngine, Rollouts
from trainmaster_trainer.runtime.seeds import derive_seed
from trainmaster_trainer.runtime.stopping import Stopped
from trainmaster_trainer.sampling.base import Answer, Request

_SAMPLED_STEPS, _SAMPLE_CHARACTERS = 20, 1000


def request_for(row: Example, rewards: Rewards, seeds: tuple[int, ...]) -> Request:
    room = rewards.model.sequence_length - len(row.tokens)
    return Request(row.tokens.tolist(), min(rewards.settings.max_new_tokens, room), seeds)


def _mean(values: np.ndarray) -> float | None:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else None


@dataclass
class RolloutBatches:
    spec: Spec
    corpus: Corpus
    engine: PolicyEngine
    rollouts: RolloutEngine
    rewards: Rewards
    _started: dict[int, tuple[list[Example], Callable[[], Rollouts]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._settings = self.rewards.settings

    def _start(self, step: int) -> None:
        rows, seed = [draw.group()[0] for draw in self.corpus.step_draws(step)], self.spec.training.seed
        generations = range(self._settings.generations)
        requests = [
            request_for(
                row, self.rewards, tuple(derive_seed(seed, "answer", step, place, each) for each in generations)
            )
            for place, row in enumerate(rows)
        ]
        self._started[step] = rows, self.rollouts.start(requests, self._settings.temperature)

    def batch_for(self, step: int, state: TrainerState) -> RankBatch:
        try:
            return self._batch_for(step, state)
        except Stopped:
            raise NoBatch(None) from None
        except Failure as failure:
            raise NoBatch(failure) from None

    def _batch_for(self, step: int, state: TrainerState) -> RankBatch:
        began, corpus = time.perf_counter(), self.corpus
        for each in range(step, min(step + self.rollouts.lag, corpus.max_steps) + 1):
            if each not in self._started:
                self._start(each)
        rows, wait = self._started.pop(step)
        rollouts, epoch = wait(), corpus.examples_after(step - 1) / corpus.train.epoch_size
        answers, lag = rollouts.answers, self.engine.version - rollouts.version
        scored = self.rewards.score(
            rows, answers, {"global_step": step - 1, "max_steps": corpus.max_steps, "epoch": epoch}
        )
        groups = [self._group(*each) for each in zip(rows, answers, scored.totals, strict=True)]
        useful = [tuple(each for each in group if each.per_target[ADVANTAGES][0]) for group in groups]
        metrics = self._metrics(answers, scored) | {"groupsWithSignal": sum(map(bool, useful)) / len(useful)}
        metrics |= {} if self.rollouts.is_trainers_own else {"rolloutVersion": step - 1 - lag, "rolloutLag": lag}
        if step in (1, corpus.max_steps) or step % math.ceil(corpus.max_steps / _SAMPLED_STEPS) == 0:
            metrics["samples"] = self._samples(rows[0], answers[0], scored)
        history = signal.after_step(state.rewards, metrics.get("reward", 0.0), any(useful))
        signal.check_signal(history, self.spec, step == corpus.max_steps, metrics["cutFraction"])
        state.rewards = history
        # An answer without an advantage adds nothing to the policy gradient, but still counts in its denominator.
        has_other_terms = self._settings.beta or self.rewards.model.balancing_weight
        batch = self.engine.batching.rank_batch(
            draws_of(InMemory(list(filter(None, groups if has_other_terms else useful))))
        )
        sizes = [tuple(each.size for each in group) for group in groups]
        metrics["rolloutSeconds"] = time.perf_counter() - began
        return replace(self._with_reference(batch) if self._settings.beta else batch, sizes=sizes, metrics=metrics)

    def _group(self, row: Example, answers: Sequence[Answer], rewards: np.ndarray) -> tuple[Example, ...]:
        """An answer that was cut off has no stop token, so it never teaches the model to stop there."""
        examples = []
        for answer, advantage in zip(answers, advantages_of(rewards), strict=True):
            if not (answer.is_cut and self._settings.mask_truncated):
                tokens = np.concatenate([row.tokens, answer.tokens])
                given = {ADVANTAGES: np.full(len(answer.tokens), advantage, np.float32)}
                given |= {} if self.rollouts.is_trainers_own else {SAMPLED: answer.log_probs}
                examples.append(
                    replace(Example.next_token(tokens, np.arange(len(tokens)) >= len(row.tokens)), per_target=given)
                )
        return tuple(examples)

    def _with_reference(self, batch: RankBatch) -> RankBatch:
        pairs = zip(batch.micro_batches, self.engine.initial_log_probs(batch), strict=True)
        return replace(
            batch, micro_batches=[replace(each, per_target={**each.per_target, REFERENCE: own}) for each, own in pairs]
        )

    def _metrics(self, answers: list[list[Answer]], scored: Scored) -> Json:
        every, known = [each for own in answers for each in own], scored.totals[~np.isnan(scored.totals)]
        tokens = sum(len(each.tokens) for each in every)
        found = {
            "reward": _mean(scored.totals),
            "rewardStd": float(known.std(ddof=1)) if len(known) > 1 else 0.0,
            "completionLength": tokens / len(every),
            "entropy": sum(each.entropy for each in every) / tokens,
            "cutFraction": sum(each.is_cut for each in every) / len(every),
        }
        found |= {
            f"rewards/{name}": _mean(scored.parts[..., number])
            for number, name in enumerate(self._settings.reward_names)
        }
        return {
            name: value for name, value in found.items() if value is not None and math.isfinite(value)
        } | scored.logged

    def _samples(self, row: Example, answers: Sequence[Answer], scored: Scored) -> list[Json]:
        """The first row's best and worst answer."""
        rewards, texts = scored.totals[0], self.rewards.texts(answers)
        prompt, order = (
            self.rewards.model.shown(row.tokens)[-_SAMPLE_CHARACTERS:],
            np.argsort(np.nan_to_num(rewards)),
        )
        images = {"images": library.thumbnails(row.tokens)[:1]} if (library := self.rewards.model.images) else {}
        return [
            images
            | {"prompt": prompt, "answer": texts[each][:_SAMPLE_CHARACTERS], "reward": _mean(rewards[each : each + 1])}
            | {"extras": {name: values[each] for name, values in scored.extras[0].items() if len(values) == len(texts)}}
            for each in (order[-1], order[0])
        ]

    def close(self) -> None:
        self.rollouts.close()
        self.rewards.close()
