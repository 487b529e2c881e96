"""The spec's `grpo`."""

from typing import Literal

from pydantic import Field

from trainmaster.api.base import Rule, Section
from trainmaster.api.evaluation import AnswerMetric, function_name
from trainmaster.api.inputs import Name, hub_only
from trainmaster.api.locations import FunctionLocation, ModelLocation
from trainmaster.api.objectives import ReferenceModel
from trainmaster.api.units import Duration


class RewardModel(ReferenceModel):
    source: ModelLocation = Field(
        description="A sequence classifier with one output, on the hub, in a folder or from a job."
    )
    revision: Name | None = Field(None, description="Branch, tag or commit of a hub model. Default: main.")

    rules = (hub_only("revision"),)


class Reward(Section):
    metric: AnswerMetric | None = Field(None, description="A metric of evaluation.generate, scaled to 0..1.")
    function: FunctionLocation | None = Field(
        None, description="A Python function, as LOCATION/file.py:name. It is called as TRL calls it."
    )
    model: RewardModel | None = Field(None, description="A reward model.")
    weight: float = Field(1.0, description="Its factor in the sum of the rewards.")

    rules = (
        Rule(
            "metric",
            "set one of metric, function and model",
            "(has(self.metric) ? 1 : 0) + (has(self.function) ? 1 : 0) + (has(self.model) ? 1 : 0) == 1",
            lambda reward: [reward.metric, reward.function, reward.model].count(None) == 2,
        ),
    )

    @property
    def name(self) -> str:
        return self.metric or (function_name(self.function) if self.function else "model")


class Rollouts(Section):
    engine: Literal["builtin", "vllm"] = Field(
        "builtin", description="What writes the answers: the trainer with its own weights, or vLLM beside it."
    )
    gpus: int | None = Field(
        None, ge=1, le=65_536, description="Of the job's GPUs, how many run vLLM, evenly over the nodes. Default: half."
    )
    max_lag: int = Field(1, ge=0, le=16, description="Steps by which vLLM's weights may trail, so that both can work.")
    image: str | None = Field(None, min_length=1, description="vLLM's image. Default: the operator's setting.")


class Grpo(Section):
    rewards: list[Reward] = Field(min_length=1, max_length=8, description="An answer's reward is their weighted sum.")
    generations: int = Field(8, ge=2, le=1024, description="Answers to each prompt, which are compared.")
    max_new_tokens: int = Field(512, ge=1, le=131_072, description="The most tokens of an answer.")
    temperature: float = Field(1.0, gt=0, le=100, description="Of sampling, and of the probabilities that are trained.")
    beta: float = Field(0.0, ge=0, description="The weight of the KL divergence from the model as it started.")
    clip: float = Field(0.2, gt=0, lt=1, description="How far from 1 the importance ratio of a token may count.")
    mask_truncated: bool = Field(False, description="Leave answers that were cut off out of the loss.")
    patience_steps: int | None = Field(
        None,
        ge=1,
        description="Stop after this many steps in a row in which no answers to a prompt differed in reward. "
        "Default: 20, or enough for 128 rows.",
    )
    reward_timeout: Duration = Field("5m", description="The most time that a function may take for one row's answers.")
    rollouts: Rollouts = Field(default_factory=Rollouts, description="Where the answers are written.")

    rules = (
        Rule(
            "rewards",
            "at most one may be a model",
            "self.rewards.filter(r, has(r.model)).size() <= 1",
            lambda grpo: sum(each.model is not None for each in grpo.rewards) <= 1,
        ),
    )

    @property
    def uses_vllm(self) -> bool:
        return self.rollouts.engine == "vllm"

    @property
    def reward_names(self) -> list[str]:
        """A name that recurs gets its reward's number."""
        names = [each.name for each in self.rewards]
        return [name if names.count(name) == 1 else f"{name}-{number}" for number, name in enumerate(names)]
