"""The spec's `evaluation`."""

from typing import Literal

from pydantic import Field

from trainmaster.api.base import Rule, Section
from trainmaster.api.locations import FunctionLocation
from trainmaster.api.recipe import Steps
from trainmaster.api.units import Duration

AnswerMetric = Literal["exactMatch", "f1", "rougeL", "toolCall", "validJson", "math", "choice"]


def function_name(location: str) -> str:
    """What its scores are called."""
    return location.rpartition(":")[2][:40]


class EarlyStopping(Section):
    patience_evaluations: int = Field(3, ge=1, description="Stop after this many validations without improvement.")
    min_delta: float = Field(0.0, ge=0, description="A smaller fall of the validation loss is no improvement.")


class Generate(Section):
    metrics: list[AnswerMetric] = Field(
        ["exactMatch", "f1"],
        max_length=7,
        description="What to score the answers by, each from 0 to 100.",
    )
    functions: list[FunctionLocation] | None = Field(
        None,
        min_length=1,
        max_length=8,
        description="Your own scorers, as LOCATION/file.py:name, in the form of a reward function. Each one's score is "
        "the mean of what it returns.",
    )
    function_timeout: Duration = Field("5m", description="The most time that a function may take for one answer.")
    max_examples: int = Field(200, ge=1, le=20_000, description="The most held-out rows to answer, of each named set.")
    max_new_tokens: int | None = Field(
        None,
        ge=1,
        le=65_536,
        description="The most tokens of an answer. Default: 1.5 times the longest expected one, and at least 128.",
    )

    rules = (
        Rule(
            "metrics",
            "name a metric, or set functions",
            "!has(self.metrics) || self.metrics.size() > 0 || has(self.functions)",
            lambda generate: generate.metrics or generate.functions,
        ),
    )

    @property
    def function_names(self) -> list[str]:
        return list(map(function_name, self.functions or ()))


class Requirement(Section):
    at_least: float | None = Field(None, description="The lowest score that passes.")
    at_most: float | None = Field(None, description="The highest score that passes.")
    better: bool = Field(False, description="It must surely be better than before training, by its 95% interval.")

    rules = (
        Rule(
            "atLeast",
            "set atLeast, atMost or better: true",
            "has(self.atLeast) || has(self.atMost) || (has(self.better) && self.better)",
            lambda each: each.at_least is not None or each.at_most is not None or each.better,
        ),
        Rule(
            "atMost",
            "it is below atLeast, so no score could pass",
            "!has(self.atLeast) || !has(self.atMost) || self.atLeast <= self.atMost",
            lambda each: None in (each.at_least, each.at_most) or each.at_least <= each.at_most,
        ),
    )


class Evaluation(Section):
    task: Literal["sft", "pretrain", "preference", "distill", "classify", "reward", "embed", "grpo"] | None = Field(
        None,
        description="For task: evaluate, whose rows and metrics to use. Default: told from the model and the rows.",
    )
    every_steps: Steps | None = Field(
        None, description="Steps between validations. Default: each epoch's end. The last step is always validated."
    )
    early_stopping: EarlyStopping | None = Field(None, description="Finish once the validation loss stops falling.")
    max_examples: int | None = Field(
        None, ge=1, description="Validate, and test, on this many examples only. Default: all."
    )
    generate: Generate | None = Field(
        None, description="Answer held-out rows before and after training, and score that."
    )
    require: dict[str, Requirement] | None = Field(
        None,
        min_length=1,
        max_length=32,
        description="For each score, what it must reach. A model that misses one is kept, but the job fails, and "
        "nothing is published.",
    )
