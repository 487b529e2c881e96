"""Tells a rank that hangs from one that is slow."""

import time

from trainmaster.api.reasons import Reason
from trainmaster.api.report import Outcome
from trainmaster.api.units import format_duration
from trainmaster_trainer.supervisor.ranks import Rank

_SLOW_FACTOR = 6
# A frozen rank stalls all the others too. It is the one to name, so they wait a little longer.
_FROZEN_SECONDS = 3


def find_stall(ranks: set[Rank], timeout: int, peer_silence: float) -> Outcome | None:
    """`peer_silence`: for how long some other node's supervisor has not been heard."""
    if not timeout:
        return None
    now = time.monotonic()
    advice = "The pod's log has each rank's stack. If it was only slow, raise runPolicy.stallTimeout."
    for rank in sorted(ranks, key=lambda rank: rank.seen_at):
        limit = timeout * (1 if rank.activity == "stepping" else _SLOW_FACTOR)
        frozen = now - rank.seen_at > _FROZEN_SECONDS
        if not rank.said and now - rank.moved_at > limit + (0 if frozen else _FROZEN_SECONDS):
            symptom = "was frozen" if frozen else "made no progress"
            return Outcome.of(
                Reason.STALLED,
                f"Rank {rank.number} {symptom} for {format_duration(limit)} during {rank.report.stage}. {advice}",
            )
    if peer_silence > timeout + _FROZEN_SECONDS:
        return Outcome.of(
            Reason.STALLED, f"Another node has not answered for {format_duration(timeout)}. Check the network."
        )
    return None
