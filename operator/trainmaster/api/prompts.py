"""The spec's `promptLearning`."""

from typing import Annotated, Literal

from pydantic import Field

from trainmaster.api.base import Rule, Section
from trainmaster.api.inputs import Name
from trainmaster.api.locations import ResultLocation


class PromptEncoder(Section):
    type: Literal["mlp", "lstm"] = Field("mlp", description="An MLP, or a bidirectional LSTM followed by one.")
    hidden_size: int | None = Field(None, ge=2, le=65_536, description="Its width. Default: the model's.")


class PromptTask(Section):
    name: str = Field(min_length=1, max_length=64, description="What rows call it in their taskname column.")
    template: str = Field(
        min_length=1, max_length=16_384, description="Text with {field} placeholders and <|VIRTUAL_PROMPT_n|> markers."
    )
    virtual_token_splits: list[Annotated[int, Field(ge=1, le=4096)]] = Field(
        min_length=1, max_length=64, description="The number of virtual tokens that each marker stands for."
    )
    answer_field: Name | None = Field(None, description="The field that the model must write. It ends the template.")
    answer_only_loss: bool | None = Field(
        None, description="Train on the answer alone, not on the whole text. Default: on if there is an answerField."
    )
    truncate_field: Name | None = Field(
        None, description="The field that loses its tail when a row is too long. Without one, such rows are dropped."
    )
    init_text: str | None = Field(
        None, min_length=1, max_length=4096, description="prompt-tuning starts from this text. Default: random values."
    )

    @property
    def virtual_tokens(self) -> int:
        return sum(self.virtual_token_splits)


class PromptLearning(Section):
    method: Literal["p-tuning", "prompt-tuning"] = Field(
        "p-tuning", description="Learn the virtual tokens through an encoder, or directly."
    )
    encoder: PromptEncoder | None = Field(None, description="p-tuning's encoder. It is dropped after training.")
    restore_from: ResultLocation | None = Field(
        None, description="An earlier job, or its model folder. Its tasks are carried over unchanged."
    )
    tasks: list[PromptTask] = Field(min_length=1, max_length=64, description="The tasks to learn.")

    rules = (
        Rule(
            "encoder",
            "only p-tuning has an encoder",
            "!has(self.encoder) || !has(self.method) || self.method == 'p-tuning'",
            lambda learning: not learning.encoder or learning.method == "p-tuning",
        ),
        Rule(
            "tasks",
            "initText needs method: prompt-tuning",
            "(has(self.method) && self.method == 'prompt-tuning') || self.tasks.all(t, !has(t.initText))",
            lambda learning: learning.method == "prompt-tuning" or not any(task.init_text for task in learning.tasks),
        ),
    )
