"""The variables that make the null GPU one of the planner's cards."""

import os

from trainmaster.planning.gpus import CARDS

_ARCHITECTURES = {"t4": 75, "a100": 80, "a10g": 86, "l4": 89, "l40s": 89, "b200": 100, "gb200": 100}
_ARCHITECTURES |= {"rtx-4090": 89, "rtx-5090": 120, "rtx-a6000": 86, "rtx-6000-ada": 89, "rtx-pro-6000": 120}


def is_active():
    return "NULL_COUNT" in os.environ


def card(kind, count):
    return {
        "NULL_COUNT": str(count),
        "NULL_SM": str(_ARCHITECTURES.get(kind) or _ARCHITECTURES.get(kind.partition("-")[0], 90)),
        "NULL_MIB": str(CARDS[kind].mebibytes),
        "NULL_NAME": CARDS[kind].products[0].replace("-", " "),
    }
