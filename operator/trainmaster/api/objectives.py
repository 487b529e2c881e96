"""The spec's `preference` and `distillation`."""

from typing import Literal

from pydantic import Field

from trainmaster.api.base import Section
from trainmaster.api.inputs import Name, hub_only
from trainmaster.api.locations import ModelLocation


class ReferenceModel(Section):
    source: ModelLocation = Field(
        description="A causal model with the same vocabulary, on the hub, in a folder or from a job."
    )
    revision: Name | None = Field(None, description="Branch, tag or commit of a hub model. Default: main.")
    adapter: ModelLocation | None = Field(None, description="A LoRA adapter to put on it.")

    rules = (hub_only("revision"),)


class Preference(Section):
    loss: Literal["dpo", "ipo", "simpo", "kto"] = Field(
        "dpo", description="simpo needs no reference model. kto takes single answers, each marked good or bad."
    )
    beta: float | None = Field(None, gt=0, description="Scales the rewards. Default: 0.1, and 2 for simpo.")
    margin: float | None = Field(
        None, ge=0, description="By how much the chosen reward is to lead (dpo, simpo). Default: 0, and 0.5 for simpo."
    )
    sft_weight: float = Field(0.0, ge=0, description="Adds this much cross-entropy on the chosen answers.")
    desirable_weight: float | None = Field(
        None,
        gt=0,
        description="Of a good answer (kto). With neither weight, the rarer kind is weighted up to the other.",
    )
    undesirable_weight: float | None = Field(None, gt=0, description="Of a bad answer (kto). Beside the other: 1.")
    reference: ReferenceModel | None = Field(None, description="What rewards are measured against. Default: the model.")

    @property
    def uses_reference(self) -> bool:
        return self.loss != "simpo"


class Distillation(Section):
    teacher: ReferenceModel = Field(description="The frozen model to learn from.")
    temperature: float = Field(1.0, gt=0, description="Softens both models' probabilities.")
    hard_weight: float = Field(0.5, ge=0, le=1, description="The share of the loss that is plain cross-entropy.")
