"""What the names in `lora.targetModules` and `lora.alsoTrain` select. The planner and the trainer agree by this."""

from collections.abc import Iterable

ALL_LINEAR = "all-linear"
# Experts hold as one tensor what other layers, and their own older files, have under these names.
_OF_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}


def selects(endings: Iterable[str], name: str) -> bool:
    return f".{name}".endswith(tuple(f".{ending}" for ending in endings))


def selects_experts(endings: Iterable[str], parameter: str) -> bool:
    module, _, own = parameter.rpartition(".")
    names = (module, parameter, *(f"{module}.{other}" for other in _OF_EXPERTS.get(own, ())))
    return any(selects(endings, name) for name in names)
