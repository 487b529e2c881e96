"""evaluation.require. A score that could not be measured does not pass."""

from collections.abc import Iterator

from trainmaster.api.base import Json
from trainmaster.api.evaluation import Requirement
from trainmaster.api.scores import score_name
from trainmaster_trainer.output.scores import direction, interval_text


def shortfalls(required: dict[str, Requirement], scores: Json) -> Iterator[str]:
    """`scores`: evaluation.json."""
    for stated, wanted in required.items():
        name = score_name(stated)
        score, change = scores.get("after", {}).get(name), scores.get("change", {}).get(name)
        if score is None:
            yield f"{name} could not be measured"
        elif wanted.at_least is not None and score < wanted.at_least:
            yield f"{name} is {score:.6g}, and must be at least {wanted.at_least:g}"
        elif wanted.at_most is not None and score > wanted.at_most:
            yield f"{name} is {score:.6g}, and must be at most {wanted.at_most:g}"
        elif wanted.better and direction(name, change) <= 0:
            found = f"its change is {interval_text(change)}" if change else "there is no score from before"
            yield f"{name} is not surely better than before training ({found})"
