"""For each value of `spec.task`, what reads its rows and what gives its loss."""

from collections.abc import Callable
from typing import NamedTuple

from trainmaster.api.objectives import Preference
from trainmaster.api.spec import Spec
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.objectives.base import Objective
from trainmaster_trainer.objectives.classification import ClassificationLoss
from trainmaster_trainer.objectives.distillation import DistillationLoss
from trainmaster_trainer.objectives.grpo import GrpoLoss
from trainmaster_trainer.objectives.masked_lm import MaskedWithSentenceOrder
from trainmaster_trainer.objectives.next_token import NextToken
from trainmaster_trainer.objectives.preference import PreferenceLoss
from trainmaster_trainer.tasks.base import Task
from trainmaster_trainer.tasks.classification import Classification
from trainmaster_trainer.tasks.preference import PreferencePairs
from trainmaster_trainer.tasks.pretraining import Pretraining
from trainmaster_trainer.tasks.prompt_learning import PromptTasks
from trainmaster_trainer.tasks.prompts import Prompts
from trainmaster_trainer.tasks.sft import FineTuning


class TaskParts(NamedTuple):
    rows: Callable[[Spec, ModelDescription], Task]
    objective: Callable[[Spec, ModelDescription], Objective]


def _token_loss(spec: Spec, model: ModelDescription) -> Objective:
    return MaskedWithSentenceOrder() if model.family.has_sentence_head else NextToken()


def _distillation(spec: Spec, model: ModelDescription) -> Objective:
    assert spec.distillation
    return DistillationLoss(spec.distillation)


def _grpo(spec: Spec, model: ModelDescription) -> Objective:
    assert spec.grpo
    return GrpoLoss(spec.grpo)


TASKS = {
    "sft": TaskParts(FineTuning, _token_loss),
    "pretrain": TaskParts(Pretraining, _token_loss),
    "prompt-learning": TaskParts(PromptTasks, _token_loss),
    "preference": TaskParts(PreferencePairs, lambda spec, _: PreferenceLoss(spec.preference or Preference())),
    "grpo": TaskParts(Prompts, _grpo),
    "distill": TaskParts(FineTuning, _distillation),
    "classify": TaskParts(Classification, lambda _, model: ClassificationLoss(model.config.num_labels)),
}
