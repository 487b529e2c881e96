"""For each value of `spec.task`, what reads its rows and what gives its loss."""

from collections.abc import Callable
from typing import NamedTuple

from trainmaster.api.objectives import Preference
from trainmaster.api.spec import Spec
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.objectives.base import Objective
from trainmaster_trainer.objectives.bradley_terry import BradleyTerry
from trainmaster_trainer.objectives.classification import ClassificationLoss, MultiLabelLoss, RegressionLoss
from trainmaster_trainer.objectives.contrastive import ContrastiveLoss
from trainmaster_trainer.objectives.distillation import DistillationLoss
from trainmaster_trainer.objectives.grpo import GrpoLoss
from trainmaster_trainer.objectives.kto import KtoLoss
from trainmaster_trainer.objectives.masked_lm import MaskedWithSentenceOrder
from trainmaster_trainer.objectives.next_token import NextToken
from trainmaster_trainer.objectives.preference import PreferenceLoss
from trainmaster_trainer.tasks.base import Task
from trainmaster_trainer.tasks.classification import Classification
from trainmaster_trainer.tasks.embedding import EmbeddingRows
from trainmaster_trainer.tasks.preference import PreferencePairs
from trainmaster_trainer.tasks.pretraining import Pretraining
from trainmaster_trainer.tasks.prompt_learning import PromptTasks
from trainmaster_trainer.tasks.prompts import Prompts
from trainmaster_trainer.tasks.ratings import RatedAnswers
from trainmaster_trainer.tasks.reward import RewardPairs
from trainmaster_trainer.tasks.sft import FineTuning


class TaskParts(NamedTuple):
    rows: Callable[[Spec, ModelDescription], Task]
    objective: Callable[[Spec, ModelDescription], Objective]


def _token_loss(spec: Spec, model: ModelDescription) -> Objective:
    return MaskedWithSentenceOrder() if model.family.has_sentence_head else NextToken()


def _distillation(spec: Spec, model: ModelDescription) -> Objective:
    assert spec.distillation
    return DistillationLoss(spec.distillation)


def _preference_rows(spec: Spec, model: ModelDescription) -> Task:
    return (RatedAnswers if spec.reads_ratings else PreferencePairs)(spec, model)


def _preference(spec: Spec, model: ModelDescription) -> Objective:
    return (KtoLoss if spec.reads_ratings else PreferenceLoss)(spec.preference or Preference())


def _classification(spec: Spec, model: ModelDescription) -> Objective:
    if model.problem_type == "regression":
        return RegressionLoss()
    return (MultiLabelLoss if model.problem_type == "multiLabel" else ClassificationLoss)(model.config.num_labels)


def _contrastive(spec: Spec, model: ModelDescription) -> Objective:
    assert model.pooling
    return ContrastiveLoss(model.pooling.by_cosine)


def _grpo(spec: Spec, model: ModelDescription) -> Objective:
    assert spec.grpo
    return GrpoLoss(spec.grpo)


TASKS = {
    "sft": TaskParts(FineTuning, _token_loss),
    "pretrain": TaskParts(Pretraining, _token_loss),
    "prompt-learning": TaskParts(PromptTasks, _token_loss),
    "preference": TaskParts(_preference_rows, _preference),
    "grpo": TaskParts(Prompts, _grpo),
    "distill": TaskParts(FineTuning, _distillation),
    "classify": TaskParts(Classification, _classification),
    "reward": TaskParts(RewardPairs, lambda *_: BradleyTerry()),
    "embed": TaskParts(EmbeddingRows, _contrastive),
}
