"""The objective's metrics on held-out rows."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash

from trainmaster.api.objectives import Preference
from trainmaster.api.spec import Spec
from trainmaster_trainer.data.batches import collate
from trainmaster_trainer.data.corpus import Corpus
from trainmaster_trainer.data.examples import IGNORED, Dataset, Example, Group, GroupSize, SampleRef, draws_of
from trainmaster_trainer.data.order import NamedSets, set_names
from trainmaster_trainer.engines.base import Engine
from trainmaster_trainer.evaluation.intervals import Measurement, by_set, jackknife
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.objectives.base import Counts, Objective
from trainmaster_trainer.output.scores import digest

GiveUp = Callable[[], bool]  # all ranks call it before each batch
# An interval needs separate sums, and each costs a micro-batch. More rows than this are grouped into this many parts.
MOST_PARTS = 64
_LABELS_COUNTED = 10_000


def _sums(engine: Engine, draws: Sequence[SampleRef], batch_size: int, give_up: GiveUp) -> np.ndarray | None:
    sums = np.zeros(engine.objective.width)
    for start in range(0, len(draws), batch_size):
        if give_up():
            return None
        sums += engine.evaluate(engine.batching.rank_batch(draws[start : start + batch_size]))
    return sums


def _evaluate(engine: Engine, dataset: Dataset, batch_size: int, give_up: GiveUp) -> dict[str, float] | None:
    """None if it gave up."""
    if (sums := _sums(engine, draws := draws_of(dataset), batch_size, give_up)) is None:
        return None
    return engine.objective.metrics(sums.tolist(), engine.objective.total_counts(draw.size() for draw in draws))


class _Part(NamedTuple):
    set_name: str
    draws: list[SampleRef]


def _parts(dataset: Dataset, names: list[str], most: int = MOST_PARTS) -> list[_Part]:
    """`names`: the set of each row. No part has rows of two."""
    parts = []
    for name, group in itertools.groupby(draws_of(dataset), key=lambda draw: names[draw.index]):
        count = min(len(draws := list(group)), most)
        edges = itertools.pairwise(len(draws) * each // count for each in range(count + 1))
        parts += [_Part(name, draws[start:end]) for start, end in edges]
    return parts


def _measurement(objective: Objective, parts: list[_Part], sums: list[np.ndarray], key: str) -> Measurement:
    counts = [Counter[str]() for _ in parts]
    for own, part in zip(counts, parts, strict=True):
        for draw in part.draws:
            own.update(objective.counts(draw.size()))

    def metrics(total: np.ndarray) -> dict[str, float]:
        divisors: Counts = {
            name: max(1, round(value)) for name, value in zip(counts[0], total[objective.width :], strict=True)
        }
        return objective.metrics(total[: objective.width].tolist(), divisors)

    table = np.hstack([sums, [[own[name] for name in counts[0]] for own in counts]])
    return by_set(
        [part.set_name for part in parts],
        lambda chosen: jackknife(table[chosen], metrics, sum(len(parts[each].draws) for each in chosen), key),
    )


@dataclass(frozen=True)
class _WithoutVirtualTokens:
    dataset: Dataset
    vocabulary: int

    def __len__(self) -> int:
        return len(self.dataset)

    def size(self, index: int, epoch: int) -> GroupSize:
        return tuple(each.size for each in self.group(index, epoch))

    def group(self, index: int, epoch: int) -> Group:
        (example,) = self.dataset.group(index, epoch)
        tokens, trained = np.append(example.tokens, example.targets[-1]), np.append(False, example.targets != IGNORED)
        return (Example.next_token(tokens[tokens < self.vocabulary], trained[tokens < self.vocabulary]),)


class Validation(Protocol):
    """Each gives None if it gave up. `rows`: others than the validation rows."""

    @property
    def corpus(self) -> Corpus: ...

    def metrics(self, engine: Engine, give_up: GiveUp, rows: Dataset | None = None) -> dict[str, float] | None:
        """With `loss` among them, in the quickest way."""

    def in_parts(self, engine: Engine, give_up: GiveUp) -> tuple[dict[str, float], Measurement] | None:
        """The same, and what an interval needs."""

    def baseline(self, engine: Engine, give_up: GiveUp) -> Measurement | None:
        """What a user would have without this job."""


@dataclass(frozen=True)
class LossValidation:
    spec: Spec
    model: ModelDescription
    corpus: Corpus
    contents: dict[str, str]  # digests of the run's models, by their fields

    @cached_property
    def rows_key(self) -> str:
        """Of all that decides what the scores mean. A label's do not depend on how its text is tokenized."""
        spec, tokens = self.spec, xxhash.xxh3_64()
        for example in (each for draw in draws_of(self._rows) if not spec.kind.classifies for each in draw.group()):
            tokens.update(example.tokens.tobytes() + example.targets.tobytes())
        objective = spec.distillation or (spec.preference or Preference() if spec.scored_task == "preference" else None)
        against = (
            [spec.reference_model[0]] if spec.reference_model else ["model.source", "lora.from"] if objective else []
        )
        against += [f"{field}.adapter" for field in against if f"{field}.adapter" in self.contents]
        rows = self.corpus.held_out_key if spec.kind.classifies else tokens.hexdigest()
        return digest(rows, objective and objective.to_json(), [self.contents.get(field) for field in against])

    @cached_property
    def _rows(self) -> Dataset:
        assert self.corpus.validation
        return self.corpus.validation

    def metrics(self, engine: Engine, give_up: GiveUp, rows: Dataset | None = None) -> dict[str, float] | None:
        if rows is None and isinstance(self._rows, NamedSets):
            return found[0] if (found := self.in_parts(engine, give_up, most=1)) else None
        return _evaluate(engine, rows or self._rows, self.corpus.batch_size, give_up)

    def in_parts(
        self, engine: Engine, give_up: GiveUp, rows: Dataset | None = None, most: int = MOST_PARTS
    ) -> tuple[dict[str, float], Measurement] | None:
        """`rows`: the validation rows in another form."""
        parts, sums, objective = _parts(rows or self._rows, set_names(self._rows), most), [], engine.objective
        for part in parts:
            if (own := _sums(engine, part.draws, self.corpus.batch_size, give_up)) is None:
                return None
            sums.append(own)
        counts = objective.total_counts(draw.size() for part in parts for draw in part.draws)
        measured = _measurement(objective, parts, sums, self.rows_key)
        of_sets = {name: value for name, value in measured.scores.items() if "/" in name}
        return objective.metrics(np.sum(sums, axis=0).tolist(), counts) | of_sets, measured

    def baseline(self, engine: Engine, give_up: GiveUp) -> Measurement | None:
        """Random weights that the job adds would be too easy to beat."""
        spec, model = self.spec, self.model
        if model.classifies and not model.has_adapters_head and (model.has_new_head or not spec.model.pretrained):
            return self._of_guessing(engine.objective.unwrapped)
        plain = _WithoutVirtualTokens(self._rows, model.text_config.vocab_size) if spec.prompt_learning else None
        if (found := self.in_parts(engine, give_up, plain or self._rows)) is None:
            return None
        measured = found[1]
        is_own_reference = not (
            model.classifies or spec.reference_model or (spec.preference and not spec.preference.uses_reference)
        )
        for name in (name for name in measured.scores if name.endswith("rewardAccuracy") and is_own_reference):
            # Every pair is a tie, however 16 bits round it.
            measured.scores[name], measured.values[name] = 0.5, [0.5] * len(measured.values[name])
        return measured

    def _of_guessing(self, objective: Objective) -> Measurement:
        """The same answer to every row, such as the commonest class of the training rows."""
        train, parts, sums = self.corpus.train, _parts(self._rows, set_names(self._rows)), []
        guess = objective.guess([train.draw(each).group() for each in range(min(train.epoch_size, _LABELS_COUNTED))])
        for part in parts:
            batch, factors = (
                collate([draw.group() for draw in part.draws], True),
                dict.fromkeys(objective.counts(part.draws[0].size()), 1.0),
            )
            outputs: Any = SimpleNamespace(pooled=partial(guess.repeat, len(batch.labels), 1))
            sums.append(objective.loss(outputs, batch, factors)[1].numpy())
        return _measurement(objective, parts, sums, self.rows_key)
