"""The TrainingJob's spec."""

import hashlib
import json
from collections.abc import Callable
from typing import ClassVar, Literal

from pydantic import Field

from trainmaster.api.adapters import Lora
from trainmaster.api.base import Json, Rule, Section, at_most_one
from trainmaster.api.grpo import Grpo
from trainmaster.api.inputs import Data, Model
from trainmaster.api.locations import Location
from trainmaster.api.objectives import Distillation, Preference, ReferenceModel
from trainmaster.api.placement import EnvSource, EnvVar, Parallelism, PodTemplate, PreparationPod, Resources, RunPolicy
from trainmaster.api.profiling import Profiling
from trainmaster.api.prompts import PromptLearning
from trainmaster.api.recipe import Checkpoints, Evaluation, Optimizer, Output, Tracking, Training
from trainmaster.api.tasks import TASK_KINDS, TaskKind

POLICY_OF_PODS = ("gracePeriod", "stallTimeout", "restartsInPlace")


def _needs_validation(field: str, condition: str, is_set: Callable[["Spec"], object]) -> Rule:
    tests = [
        f"has(self.{field.partition('.')[0]})",
        f"has(self.{field})",
        *([f"self.{field} {condition}"] if condition else []),
    ]
    return Rule(
        field,
        "there is nothing to validate on; set data.validation or data.validationFraction",
        f"!({' && '.join(tests)}) || has(self.data.validation) || has(self.data.validationFraction)",
        lambda spec: not is_set(spec) or spec.data.validation or spec.data.validation_fraction,
    )


def _drop_former_default(stated: Json, path: tuple[str, ...], default: object) -> None:
    """Stored digests were made without it, and a job whose digest changes runs again."""
    for key in path[:-1]:
        stated = stated.get(key, {})
    if stated.get(path[-1]) == default:
        del stated[path[-1]]


class Spec(Section):
    task: Literal["sft", "pretrain", "prompt-learning", "preference", "distill", "classify", "grpo"] = Field(
        "sft",
        description="Supervised fine-tuning, pre-training on plain text, learning prompts for a frozen model, tuning "
        "on chosen and rejected answers, learning from a teacher, labelling texts, or reinforcement learning.",
    )
    model: Model = Field(description="The model to train.")
    lora: Lora | None = Field(None, description="Freeze the model, and train low-rank adapters on it.")
    prompt_learning: PromptLearning | None = Field(None, description="The settings of task: prompt-learning.")
    preference: Preference | None = Field(None, description="The settings of task: preference.")
    distillation: Distillation | None = Field(None, description="The settings of task: distill.")
    grpo: Grpo | None = Field(None, description="The settings of task: grpo.")
    data: Data = Field(description="The data to train and validate on.")
    resources: Resources = Field(default_factory=Resources, description="Nodes, GPUs, CPU and memory.")
    parallelism: Parallelism = Field(default_factory=Parallelism, description="How the work is split over ranks.")
    training: Training = Field(default_factory=Training, description="Length of the run, batch sizes and precision.")
    optimizer: Optimizer = Field(default_factory=Optimizer, description="The optimizer and its schedule.")
    evaluation: Evaluation = Field(default_factory=Evaluation, description="When to validate, and on how much.")
    checkpoints: Checkpoints = Field(default_factory=Checkpoints, description="When to save, and what to keep.")
    output: Output = Field(description="Where the results go.")
    profiling: Profiling | None = Field(None, description="Record a few steps in the output's profiles/ folder.")
    tracking: Tracking = Field(default_factory=Tracking, description="Where metrics go besides TensorBoard.")
    run_policy: RunPolicy = Field(default_factory=RunPolicy, description="Launcher, retries and time limits.")
    image: str | None = Field(None, min_length=1, description="The trainer image. Default: the operator's setting.")
    env: list[EnvVar] = Field([], max_length=256, description="Environment variables of the trainer.")
    env_from: list[EnvSource] = Field([], max_length=64, description="Secrets and ConfigMaps to take variables from.")
    pod_template: PodTemplate = Field(default_factory=PodTemplate, description="Merged into each training pod.")
    preparation: PreparationPod = Field(
        default_factory=PreparationPod, description="The pod without GPUs that checks and tokenizes first."
    )

    POD_FIELDS: ClassVar[tuple[str, ...]] = ("image", "env", "env_from", "pod_template", "preparation")
    rules = (
        Rule(
            "promptLearning",
            "task: prompt-learning and promptLearning go together",
            "has(self.promptLearning) == (has(self.task) && self.task == 'prompt-learning')",
            lambda spec: (spec.prompt_learning is not None) == (spec.task == "prompt-learning"),
        ),
        Rule(
            "preference",
            "it needs task: preference",
            "!has(self.preference) || (has(self.task) && self.task == 'preference')",
            lambda spec: spec.preference is None or spec.task == "preference",
        ),
        Rule(
            "distillation",
            "task: distill and distillation go together",
            "has(self.distillation) == (has(self.task) && self.task == 'distill')",
            lambda spec: (spec.distillation is not None) == (spec.task == "distill"),
        ),
        Rule(
            "grpo",
            "task: grpo and grpo go together",
            "has(self.grpo) == (has(self.task) && self.task == 'grpo')",
            lambda spec: (spec.grpo is not None) == (spec.task == "grpo"),
        ),
        at_most_one("prompt_learning", "lora"),
        Rule(
            "data.mock",
            "mock data needs task: pretrain and training.maxSteps",
            "!has(self.data.mock) || !self.data.mock"
            " || (has(self.task) && self.task == 'pretrain' && has(self.training) && has(self.training.maxSteps))",
            lambda spec: not spec.data.mock or (spec.task == "pretrain" and spec.training.max_steps),
        ),
        Rule(
            "training.precision",
            "a t4 has no bf16; use fp16-mixed",
            "!(has(self.resources) && has(self.resources.gpu) && has(self.resources.gpu.type)"
            " && self.resources.gpu.type == 't4' && has(self.training) && has(self.training.precision)"
            " && self.training.precision == 'bf16-mixed')",
            lambda spec: (
                not (spec.resources.gpu and spec.resources.gpu.type == "t4" and spec.training.precision == "bf16-mixed")
            ),
        ),
        _needs_validation("evaluation.everySteps", "", lambda spec: spec.evaluation.every_steps),
        _needs_validation("evaluation.earlyStopping", "", lambda spec: spec.evaluation.early_stopping),
        _needs_validation("evaluation.generate", "", lambda spec: spec.evaluation.generate),
        _needs_validation("checkpoints.keepBest", "> 0", lambda spec: spec.checkpoints.keep_best),
        _needs_validation("output.export", "== 'best'", lambda spec: spec.output.export == "best"),
        Rule(
            "output.export",
            "the best weights are read from a checkpoint, so checkpoints must be enabled",
            "!has(self.output.export) || self.output.export != 'best' || !has(self.checkpoints)"
            " || !has(self.checkpoints.enabled) || self.checkpoints.enabled",
            lambda spec: spec.output.export != "best" or spec.checkpoints.enabled,
        ),
    )

    def model_post_init(self, _: object) -> None:
        if self.grpo and self.grpo.uses_vllm:
            self.resources.set_aside(self.grpo.rollouts.gpus)

    @property
    def kind(self) -> TaskKind:
        return TASK_KINDS[self.task]

    @property
    def freezes_model(self) -> bool:
        return self.lora is not None or self.prompt_learning is not None

    @property
    def writes_whole_model(self) -> bool:
        """A classifier's labels are in its config, which an adapter does not have, so by default it is merged."""
        if self.lora and self.kind.classifies and "merge" not in self.lora.model_fields_set:
            return True
        return self.lora.merge if self.lora else not self.freezes_model

    @property
    def reference_model(self) -> tuple[str, ReferenceModel] | None:
        """The teacher, the stated reference or the reward model, with its field's path."""
        for number, reward in enumerate(self.grpo.rewards if self.grpo else ()):
            if reward.model:
                return f"grpo.rewards[{number}].model", reward.model
        if self.distillation:
            return "distillation.teacher", self.distillation.teacher
        if self.preference and self.preference.reference and self.preference.uses_reference:
            return "preference.reference", self.preference.reference
        return None

    @property
    def resident_model(self) -> ReferenceModel | None:
        """That one, if it stays in memory during training."""
        return self.reference_model[1] if self.reference_model and not self.preference else None

    @property
    def functions(self) -> dict[str, str]:
        """The user's own code, by the paths of the fields that name it."""
        rewards = enumerate(self.grpo.rewards if self.grpo else ())
        return {f"grpo.rewards[{number}].function": each.function for number, each in rewards if each.function}

    @property
    def new_tokens(self) -> int:
        """The most that training adds to a row."""
        return self.grpo.max_new_tokens if self.grpo else 0

    @property
    def compiles(self) -> bool:
        return self.resources.gpu is not None if self.training.compile is None else self.training.compile

    def inputs(self) -> list[Location]:
        sources = [entry.source for entry in (*(self.data.train or ()), *(self.data.validation or ()))]
        sources += [self.reference_model[1].source] if self.reference_model else []
        sources += filter(None, [self.data.template_location, *self.functions.values()])
        prompts = self.prompt_learning.restore_from if self.prompt_learning else None
        sources += filter(None, [self.lora and self.lora.start])
        return [Location.parse(text) for text in (self.model.source, self.model.tokenizer, prompts, *sources) if text]

    def claims(self) -> list[str]:
        locations = (Location.parse(self.output.location), *self.inputs())
        return list(dict.fromkeys(location.root for location in locations if location.scheme == "pvc"))

    def for_trainer(self) -> Json:
        """What the trainer is told. Pod settings stay out: they may hold secrets, and this lands in run.json."""
        told = self.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=set(self.POD_FIELDS))
        return told | {"runPolicy": {key: self.run_policy.to_json()[key] for key in POLICY_OF_PODS}}

    def pod_digest(self) -> str:
        """Changes exactly when running pods are out of date. New optional fields leave it as it is."""
        stated = self.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude={"preparation"})
        _drop_former_default(stated, ("data", "overlong"), "truncate")
        _drop_former_default(stated, ("evaluation", "generate", "maxNewTokens"), 128)
        policy = stated.pop("runPolicy", {})
        stated |= {key: policy[key] for key in POLICY_OF_PODS if key in policy}
        return hashlib.sha256(json.dumps(stated, sort_keys=True).encode()).hexdigest()[:16]
