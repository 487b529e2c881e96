"""The spec's ways to train on top of a frozen model."""

from typing import Literal

from pydantic import Field

from trainmaster.api.base import Section
from trainmaster.api.inputs import Name
from trainmaster.api.locations import ModelLocation


class Lora(Section):
    rank: int = Field(16, ge=1, le=4096, description="Inner size of each pair of matrices.")
    alpha: float | None = Field(
        None, gt=0, description="The update is scaled by alpha / rank. Default: twice the rank."
    )
    dropout: float = Field(0.0, ge=0, lt=1, description="Dropout on the adapters' inputs.")
    target_modules: list[Name] | None = Field(
        None,
        min_length=1,
        max_length=1024,
        description="Ends of the names of the layers to adapt, such as q_proj. Default: "
        "all-linear, which is the text model's linear layers but the head. Experts are adapted only if named: experts.",
    )
    also_train: list[Name] | None = Field(
        None, min_length=1, max_length=1024, description="Ends of the names of modules to train whole, such as lm_head."
    )
    variant: Literal["dora", "rslora"] | None = Field(
        None,
        description="dora also learns each output's magnitude. rslora scales the update by alpha / sqrt(rank).",
    )
    quantize: Literal["nf4"] | None = Field(None, description="Hold the frozen blocks' matrices in 4 bits: QLoRA.")
    start: ModelLocation | None = Field(
        None,
        alias="from",
        description="An adapter to go on training, or the job or checkpoint that has it. "
        "Its rank, alpha and layers are kept.",
    )
    allow_other_base: bool = Field(
        False, description="Take that adapter even if it seems to have been trained on another model."
    )
    merge: bool = Field(
        False,
        description="Also write the whole model, with the adapter in it, to model/. On for classify, reward and embed.",
    )

    @property
    def scaled_alpha(self) -> float:
        return self.alpha or 2.0 * self.rank
