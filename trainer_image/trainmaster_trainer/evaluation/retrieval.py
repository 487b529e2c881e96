"""An embedding model's validation: each held-out anchor searches all the held-out texts of its set."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from trainmaster_trainer.data.corpus import Corpus
from trainmaster_trainer.data.examples import Dataset, Group, draws_of, text_key
from trainmaster_trainer.data.order import set_names
from trainmaster_trainer.engines.base import Engine
from trainmaster_trainer.evaluation.intervals import Measurement, by_set, jackknife
from trainmaster_trainer.evaluation.pooled import pooled_outputs
from trainmaster_trainer.evaluation.validation import GiveUp
from trainmaster_trainer.objectives.contrastive import ContrastiveLoss, Texts
from trainmaster_trainer.runtime import liveness
from trainmaster_trainer.runtime.world import World

_DEPTH, _MOST_PARTS, _MOST_SCORES = 10, 256, 1 << 24
_DISCOUNTS = 1 / np.log2(np.arange(_DEPTH) + 2)


def _sums(
    objective: ContrastiveLoss, groups: Sequence[Group], texts: Texts, table: torch.Tensor, batch_size: int
) -> np.ndarray:
    """For each distinct anchor: its nDCG and recall, a 1, and the loss and the number of its rows."""
    anchors, positives = (texts.places([group[side] for group in groups]) for side in (0, 1))
    documents = np.unique(texts.places([each for group in groups for each in group[1:]]))
    written = np.array([(group[0].row or {})["query"] for group in groups], np.uint64)
    _, first_rows, owners = np.unique(written, return_index=True, return_inverse=True)
    queries = anchors[first_rows]
    relevant = np.unique(owners * len(texts.keys) + positives)  # each pair as one number
    as_documents = np.array([np.asarray(groups[row][0].values)[-1] for row in first_rows])
    hits, corpus = [], table[documents]
    for own in np.array_split(np.arange(len(queries)), math.ceil(len(queries) * len(documents) / _MOST_SCORES)):
        scores = objective.similarities(table[queries[own]], corpus)
        # Where an anchor is also another row's positive, finding itself is no mistake.
        rows, columns = np.nonzero(as_documents[own, None] == texts.keys[documents])
        is_other = ~np.isin(own[rows] * len(texts.keys) + documents[columns], relevant)
        scores[rows[is_other], columns[is_other]] = -math.inf
        found = documents[scores.topk(min(_DEPTH, len(documents))).indices.numpy()]
        hits.append(np.isin(own[:, None] * len(texts.keys) + found, relevant))
        liveness.tick()
    found, wanted = np.concatenate(hits), np.bincount(relevant // len(texts.keys))
    best = np.cumsum(_DISCOUNTS)[wanted.clip(max=_DEPTH) - 1]
    batches = (groups[start : start + batch_size] for start in range(0, len(groups), batch_size))
    losses = torch.cat([own for batch in batches for own, _ in objective.row_losses(batch, texts, table)]).numpy()
    scored = found @ _DISCOUNTS[: found.shape[1]] / best, found.sum(axis=1) / wanted, np.ones(len(queries))
    return np.stack([*scored, np.bincount(owners, losses), np.bincount(owners)], axis=1)


def _metrics(total: np.ndarray) -> dict[str, float]:
    ndcg, recall, queries, loss, rows = total.tolist()
    return {"loss": loss / rows, "ndcgAt10": ndcg / queries, "recallAt10": recall / queries}


@dataclass(frozen=True)
class RetrievalValidation:
    corpus: Corpus
    world: World

    def _measure(self, engine: Engine, give_up: GiveUp, rows: Dataset | None) -> Measurement | None:
        objective = engine.objective.unwrapped
        assert rows and isinstance(objective, ContrastiveLoss)
        groups, names = [draw.group() for draw in draws_of(rows)], set_names(rows)
        distinct = {text_key(each.tokens): each for group in groups for each in group}
        texts = Texts(np.array(sorted(distinct), np.uint64))
        if (table := pooled_outputs(engine, self.world, [distinct[key] for key in sorted(distinct)], give_up)) is None:
            return None
        parts, sets = [], list[str]()
        for name in dict.fromkeys(names):
            own = [group for group, each in zip(groups, names, strict=True) if each == name]
            sums = _sums(objective, own, texts, table, self.corpus.batch_size)
            parts += [each.sum(axis=0) for each in np.array_split(sums, min(len(sums), _MOST_PARTS))]
            sets += [name] * (len(parts) - len(sets))
        whole, key = np.array(parts), self.corpus.held_out_key
        return by_set(sets, lambda chosen: jackknife(whole[chosen], _metrics, int(whole[chosen, 2].sum()), key))

    def metrics(self, engine: Engine, give_up: GiveUp, rows: Dataset | None = None) -> dict[str, float] | None:
        measured = self._measure(engine, give_up, rows or self.corpus.validation)
        return {"loss": math.nan} | measured.scores if measured else None

    def in_parts(self, engine: Engine, give_up: GiveUp) -> tuple[dict[str, float], Measurement] | None:
        measured = self.baseline(engine, give_up)
        return ({"loss": math.nan} | measured.scores, measured) if measured else None

    def baseline(self, engine: Engine, give_up: GiveUp) -> Measurement | None:
        return self._measure(engine, give_up, self.corpus.validation)
