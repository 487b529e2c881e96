"""The reference model's log-probability of each example. It is computed before training, so that model is not kept."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from trainmaster_trainer.data.examples import Example, Group, InMemory, SampleRef, draws_of
from trainmaster_trainer.objectives.base import Setup, examples_of, on_device

_RECORD = np.dtype([("key", "<u8"), ("score", "<f8")])


def _key(example: Example) -> int:
    return int.from_bytes(hashlib.blake2b(example.tokens.tobytes() + example.targets.tobytes(), digest_size=8).digest())


def sum_by(log_probs: torch.Tensor, examples: list[Example], slots: Sequence[int], count: int) -> torch.Tensor:
    """Adds each example's targets into its slot. In fp64, since a reward is a small difference of long sums."""
    owners = np.repeat(np.array(slots, np.int64), [example.size.targets for example in examples])
    return log_probs.new_zeros(count, dtype=torch.float64).index_add(
        0, on_device(owners, log_probs), log_probs.double()
    )


def _with_companions(draw: SampleRef) -> Group:
    return (*(group := draw.group()), *(each.companion for each in group if each.companion))


class ReferenceScores:
    """Found by an example's tokens, so that no order or split of the data matters."""

    def __init__(self, setup: Setup) -> None:
        seen: set[int] = set()

        def is_new(group: Group) -> bool:
            keys = set(map(_key, group))
            new = keys - seen
            seen.update(new)
            return bool(new)

        def compute(batches: Iterator[list[SampleRef]]) -> bytes:
            keys, scores = list[int](), []
            for groups in filter(None, (list(filter(is_new, map(_with_companions, draws))) for draws in batches)):
                for batch, outputs in setup.reference_model().forward_each(draws_of(InMemory(groups))):
                    examples = examples_of(batch)
                    keys += map(_key, examples)
                    scores.append(sum_by(outputs.log_probs(), examples, range(len(examples)), len(examples)))
            return np.array(
                list(zip(keys, torch.cat(scores).tolist() if scores else [], strict=True)), _RECORD
            ).tobytes()

        records = np.frombuffer(setup.once_for_all_rows(compute), _RECORD)
        self._keys, first = np.unique(records["key"], return_index=True)
        self._scores = records["score"][first]

    def of(self, examples: list[Example]) -> np.ndarray:
        keys = np.array(list(map(_key, examples)), np.uint64)
        places = np.searchsorted(self._keys, keys)
        assert np.array_equal(self._keys[places], keys)
        return self._scores[places]
