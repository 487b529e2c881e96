"""The TrainingJob's spec."""

import hashlib
import json
from typing import ClassVar, Literal

from pydantic import Field

from trainmaster.api.adapters import Lora
from trainmaster.api.base import Json, Section
from trainmaster.api.evaluation import Evaluation
from trainmaster.api.grpo import Grpo
from trainmaster.api.inputs import Data, Model
from trainmaster.api.locations import Location
from trainmaster.api.objectives import Distillation, Preference, ReferenceModel
from trainmaster.api.placement import EnvSource, EnvVar, Parallelism, PodTemplate, PreparationPod, Resources, RunPolicy
from trainmaster.api.profiling import Profiling
from trainmaster.api.prompts import PromptLearning
from trainmaster.api.recipe import Checkpoints, Optimizer, Output, Tracking, Training
from trainmaster.api.spec_rules import SPEC_RULES
from trainmaster.api.sweep import Sweep
from trainmaster.api.tasks import SCORING_KINDS, TASK_KINDS, TaskKind

POLICY_OF_PODS = ("gracePeriod", "stallTimeout", "restartsInPlace")


def _drop_former_default(stated: Json, path: tuple[str, ...], default: object) -> None:
    """Stored digests were made without it, and a job whose digest changes runs again."""
    for key in path[:-1]:
        stated = stated.get(key, {})
    if stated.get(path[-1]) == default:
        del stated[path[-1]]


class Spec(Section):
    task: Literal[
        "sft", "pretrain", "prompt-learning", "preference", "distill", "classify", "reward", "embed", "grpo", "evaluate"
    ] = Field(
        "sft",
        description="Supervised fine-tuning, pre-training on plain text, learning prompts for a frozen model, "
        "tuning on preferences, learning from a teacher, labelling texts, a reward model, an embedding model, "
        "reinforcement learning, or scoring a model without training it.",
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
    evaluation: Evaluation = Field(
        default_factory=Evaluation, description="What to score, when, and what it must reach."
    )
    sweep: Sweep | None = Field(None, description="Train with several settings, and keep the best result.")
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
    rules = SPEC_RULES

    def model_post_init(self, _: object) -> None:
        if self.grpo and self.grpo.uses_vllm:
            self.resources.set_aside(self.grpo.rollouts.gpus)

    @property
    def kind(self) -> TaskKind:
        return SCORING_KINDS[self.evaluation.task] if self.task == "evaluate" else TASK_KINDS[self.task]

    @property
    def is_untold(self) -> bool:
        """Whether the trainer has yet to tell how the rows are scored."""
        return self.task == "evaluate" and not self.evaluation.task

    @property
    def scored_task(self) -> str:
        """Whose rows and metrics it uses."""
        return (self.evaluation.task or "sft") if self.task == "evaluate" else self.task

    @property
    def reads_ratings(self) -> bool:
        """Whether a row is one answer, marked good or bad, and no pair."""
        return bool(self.preference and self.preference.loss == "kto" and self.scored_task == "preference")

    @property
    def freezes_model(self) -> bool:
        return self.lora is not None or self.prompt_learning is not None or not self.kind.trains

    @property
    def writes_whole_model(self) -> bool:
        """Labels and pooling are settings of a whole model, so by default such an adapter is merged."""
        if not self.kind.trains:
            return False
        if self.lora and self.kind.pools and "merge" not in self.lora.model_fields_set:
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
    def reward_functions(self) -> dict[str, str]:
        rewards = enumerate(self.grpo.rewards if self.grpo else ())
        return {f"grpo.rewards[{number}].function": each.function for number, each in rewards if each.function}

    @property
    def scoring_functions(self) -> dict[str, str]:
        stated = self.evaluation.generate.functions if self.evaluation.generate and self.kind.has_answers else None
        return {f"evaluation.generate.functions[{number}]": each for number, each in enumerate(stated or ())}

    @property
    def functions(self) -> dict[str, str]:
        """All of the user's own code, by the paths of the fields that name it."""
        return self.reward_functions | self.scoring_functions

    @property
    def sources_for_functions(self) -> set[str]:
        """Those of which scoring functions may be given a row."""
        return {each.source for each in self.data.validation or self.data.train or () if self.scoring_functions}

    @property
    def new_tokens(self) -> int:
        """The most that training adds to a row."""
        return self.grpo.max_new_tokens if self.grpo else 0

    @property
    def compiles(self) -> bool:
        pays = self.resources.gpu is not None and self.kind.trains
        return pays if self.training.compile is None else self.training.compile

    def on_nodes(self, nodes: int) -> "Spec":
        """As it runs on one of the sizes that resources.minNodes allows."""
        if self.resources.min_nodes is None:
            return self
        spec = self.model_copy(
            update={"resources": self.resources.model_copy(update={"nodes": nodes, "min_nodes": nodes})}
        )
        if self.grpo and (aside := self.grpo.rollouts.gpus):
            rollouts = self.grpo.rollouts.model_copy(update={"gpus": max(1, aside * nodes // self.resources.nodes)})
            spec = spec.model_copy(update={"grpo": self.grpo.model_copy(update={"rollouts": rollouts})})
        spec.model_post_init(None)
        return spec

    def inputs(self) -> list[Location]:
        other = self.reference_model[1] if self.reference_model else None
        sources = (
            self.model.source,
            self.model.tokenizer,
            self.prompt_learning.restore_from if self.prompt_learning else None,
            *self.data.locations,
            *((other.source, other.adapter) if other else ()),
            self.data.template_location,
            *self.functions.values(),
            self.lora.start if self.lora else None,
        )
        return [Location.parse(text) for text in sources if text]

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
