"""Finds what would hang on real GPUs, in the calls that device/nccl.cpp has logged."""

from collections import defaultdict


def mismatches(logs):
    """A communicator's members must issue the same collectives in the same order, and sends must meet receives."""
    calls = defaultdict(lambda: defaultdict(list))
    sent, received = defaultdict(list), defaultdict(list)
    for log in logs:
        for group, size, rank, call, count, dtype, peer in map(str.split, log.read_text().splitlines()):
            if call == "send":
                sent[group, rank, peer].append((count, dtype))
            elif call == "recv":
                received[group, peer, rank].append((count, dtype))
            else:
                calls[group, int(size)][rank].append((call, count, dtype, peer))
    found = [] if calls else ["no collective was logged"]
    for (group, size), members in calls.items():
        if len(members) != size or len(set(map(tuple, members.values()))) > 1:
            found.append(f"the members of communicator {group} disagree")
    return found + [f"unmatched sends in {route}" for route in {*sent, *received} if sent[route] != received[route]]
