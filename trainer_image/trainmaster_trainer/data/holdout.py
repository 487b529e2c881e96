"""Holds rows out of training. A row that is trained on, or a copy of one, is never scored."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster_trainer.data.examples import Dataset
from trainmaster_trainer.data.order import Joined, Picked, Subset
from trainmaster_trainer.runtime.seeds import derive_seed

Picks = dict[str, np.ndarray]  # lists of rows, by name. Empty where no row repeats another
ROLES = ("test", "validation")


@dataclass(frozen=True)
class Splits:
    train: list[Dataset]
    held_out: dict[str, Dataset]  # by role, if it has rows
    seen: dict[str, int]  # rows that are not scored, because training has them too


def _split(dataset: Any, spec: Spec) -> tuple[Dataset, dict[str, Subset]]:
    held, data = {}, spec.data
    # Both fractions are of the whole, though the test part is gone when the validation part is taken.
    shares = (data.test_fraction, (data.validation_fraction or 0) / (1 - (data.test_fraction or 0)))
    for role, share in ((role, share) for role, share in zip(ROLES, shares, strict=True) if share):
        # Neighbouring sequences share documents, so pre-training holds out the end of a source, not a random part.
        seed = None if spec.kind.reads_documents else derive_seed(spec.training.seed, role)
        if (kept := len(dataset) - max(1, round(share * len(dataset)))) < 1:
            raise Failure(
                Reason.BAD_DATA,
                f"spec.data.{role}Fraction: of {len(dataset)} different examples none is left to train on. Lower it.",
            )
        dataset, held[role] = Subset(dataset, 0, kept, seed), Subset(dataset, kept, len(dataset), seed)
    return dataset, held


def _origin(dataset: Any, index: int) -> int:
    return _origin(dataset.dataset, dataset.original(index)) if isinstance(dataset, Subset) else index


def pick_rows(parts: list[np.ndarray], validation: list[np.ndarray], spec: Spec) -> Picks:
    """From the keys of the rows. The fractions are taken of distinct rows, and copies follow their first."""
    picks: Picks = {}
    trained, held = [], {"test": [], "validation": list(validation)}
    for number, keys in enumerate(parts):
        firsts = np.sort(np.unique(keys, return_index=True)[1])
        is_trained = np.ones(len(keys), bool)
        for role, subset in _split(range(len(firsts)), spec)[1].items():
            held[role].append(keys[firsts[[_origin(subset, index) for index in range(len(subset))]]])
            is_trained &= ~np.isin(keys, held[role][-1])
        trained.append(keys[is_trained])
        if len(firsts) < len(keys) and not is_trained.all():
            is_trained[firsts] = False
            picks |= {f"firsts{number}": firsts, f"copies{number}": np.flatnonzero(is_trained)}
    for role, each in ((role, each) for role, each in held.items() if each):
        if (is_seen := np.isin(np.concatenate(each), np.concatenate(trained))).any():
            picks[role] = np.flatnonzero(~is_seen)
    return picks


def hold_out(parts: list[Dataset], validation: list[Dataset], spec: Spec, picks: Picks) -> Splits:
    train, held = list[Dataset](), {"test": [], "validation": list(validation)}
    for number, part in enumerate(parts):
        has_copies = f"firsts{number}" in picks
        kept, own = _split(Picked(part, picks[f"firsts{number}"]) if has_copies else part, spec)
        train.append(Joined([kept, Picked(part, picks[f"copies{number}"])]) if has_copies else kept)
        for role, subset in own.items():
            held[role].append(subset)
    whole: dict[str, Dataset] = {role: Joined(each) for role, each in held.items() if each}
    unseen = {role: Picked(dataset, picks[role]) for role, dataset in whole.items() if role in picks}
    for role in (role for role, dataset in unseen.items() if not len(dataset)):
        raise Failure(
            Reason.BAD_DATA,
            f"spec.data: all {len(whole[role])} {role} rows are also in data.train, so their scores would say nothing. "
            "Name other rows, or use data.validationFraction. To see whether the model can memorize them, set "
            "data.allowOverlap: true.",
        )
    return Splits(train, whole | unseen, {role: len(whole[role]) - len(each) for role, each in unseen.items()})
