"""The spec's `sweep`."""

from typing import Annotated, Any

from pydantic import Field, WithJsonSchema

from trainmaster.api.base import Section

MAX_TRIALS = 64
_Value = Annotated[Any, WithJsonSchema({"x-kubernetes-preserve-unknown-fields": True})]


class Sweep(Section):
    parameters: dict[str, Annotated[list[_Value], Field(min_length=1)]] = Field(
        min_length=1,
        max_length=16,
        description="For each field's path, its values, as in {optimizer.learningRate: [1e-4, 1e-3]}. Each combination "
        f"is a trial, up to {MAX_TRIALS}.",
    )
    metric: str | None = Field(
        None,
        min_length=1,
        max_length=128,
        description="The score that decides. Default: the validation loss; reward for grpo; rewardAccuracy or hardLoss "
        "where the trials' losses differ in kind.",
    )
    stop_early: bool = Field(
        True, description="Successive halving: at up to three points of the run, only the better half goes on."
    )
