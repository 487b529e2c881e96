"""Assigns a step's examples to ranks and micro-batches. Every rank computes the same answer, so none is sent."""

import heapq
import math
from collections.abc import Sequence


def balance(indices: Sequence[int], lengths: Sequence[int], bins: int) -> list[list[int]]:
    """Longest first, each into the emptiest bin."""
    contents: list[list[int]] = [[] for _ in range(bins)]
    loads = [(0, number) for number in range(bins)]
    for index in sorted(indices, key=lambda index: -lengths[index]):
        load, number = loads[0]
        contents[number].append(index)
        heapq.heapreplace(loads, (load + lengths[index], number))
    return contents


def assign_packed(lengths: Sequence[int], ranks: int, capacity: int, multiple: int = 1) -> list[list[list[int]]]:
    """For each rank, the same number of packs of at most `capacity` tokens. A pack may be empty.

    Ranks wait for each other at every micro-batch, so packs are made equal rather than full.
    """
    micro_batches = multiple * math.ceil(sum(lengths) / (ranks * capacity * multiple))
    while True:
        packs = balance(range(len(lengths)), lengths, micro_batches * ranks)
        if all(len(pack) < 2 or sum(lengths[index] for index in pack) <= capacity for pack in packs):
            return [packs[rank::ranks] for rank in range(ranks)]
        micro_batches += multiple * max(1, micro_batches // (32 * multiple))


def assign_padded(lengths: Sequence[int], ranks: int, rows: int, multiple: int = 1) -> list[list[list[int]]]:
    """For each rank, the same number of batches of at most `rows` examples, which are of similar length."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    micro_batches = multiple * math.ceil(len(order) / (ranks * rows * multiple))
    return [
        [order[rank::ranks][number * rows : (number + 1) * rows] for number in range(micro_batches)]
        for rank in range(ranks)
    ]
